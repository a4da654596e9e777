"""Writes a turn as a Responses API's events, and as its response object."""

import contextlib
import itertools
import json
import time
import uuid
from typing import Any

from tsllm.errors import RequestError
from tsllm.protocols.chat.content import ContentItem, ContentWriter
from tsllm.protocols.chat.turn import Turn
from tsllm.protocols.http.errors import responses_error_event
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.reply import EVENTS, Reply, named_events
from tsllm.protocols.openai.responses.tools import ToolName

# A response repeats these fields of its request.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "metadata")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
}
_IN_PROGRESS: Json = {"status": "in_progress", "output": [], "usage": None}
_TEXT_EVENTS = {"text": "output_text", "thinking": "reasoning_text"}


def failed_stream(model: str, body: Json, error: RequestError) -> Reply:
    """How OpenAI's API refuses a stream that overflows the context. Codex compacts at nothing else."""
    response_id = f"resp_{uuid.uuid4().hex}"
    begun = _head(response_id, model, body) | _IN_PROGRESS
    events = [
        {"type": "response.created", "sequence_number": 0, "response": begun},
        {"type": "response.in_progress", "sequence_number": 1, "response": begun},
        responses_error_event(error, 2),
        {"type": "response.failed", "sequence_number": 3, "response": begun | _failure(error)},
    ]
    reply = Reply([], lambda: named_events(events), EVENTS)
    reply.error = error
    return reply.named(response_id)


def _head(response_id: str, model: str, body: Json) -> Json:
    head = {"id": response_id, "object": "response", "created_at": int(time.time()), "model": model}
    head |= {key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()}
    return head | {"previous_response_id": None, "store": False, "error": None, "incomplete_details": None}


def _failure(error: RequestError) -> Json:
    """Codex retries after any code but the first two."""
    own = "invalid_prompt" if error.status == 400 else "server_error"
    code = error.code if error.code == "context_length_exceeded" else own
    return {"status": "failed", "error": {"code": code, "message": str(error)}}


class ResponseWriter(ContentWriter):
    def __init__(self, turn: Turn, model: str, body: Json, tools: dict[str, ToolName]) -> None:
        super().__init__(turn, "resp")
        self._tools = tools
        self._numbers = itertools.count()
        self._head = _head(self.id, model, body)

    def start(self) -> None:
        for name in ("created", "in_progress"):
            self._emit(name, response=self._head | _IN_PROGRESS)

    def open(self, block: ContentItem) -> None:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            self._emit("output_item.added", output_index=block.index, item=item)
        else:
            self._emit("output_item.added", output_index=block.index, item=item | {"content": []})
            self._emit_within(block, "content_part.added", part=item["content"][0])

    def add(self, block: ContentItem, piece: str) -> None:
        if block.kind != "call":
            self._emit_within(block, f"{_TEXT_EVENTS[block.kind]}.delta", delta=piece)
        elif self._tool(block).kind == "function":
            self._emit_within(block, "function_call_arguments.delta", delta=piece)

    def close(self, block: ContentItem) -> None:
        item = self._item(block)
        if block.kind != "call":
            self._emit_within(block, f"{_TEXT_EVENTS[block.kind]}.done", text=block.text)
            self._emit_within(block, "content_part.done", part=item["content"][0])
        elif "input" in item:
            self._emit_within(block, "custom_tool_call_input.delta", delta=item["input"])
            self._emit_within(block, "custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            self._emit_within(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        self._emit("output_item.done", output_index=block.index, item=item)

    def end(self) -> None:
        response = self.whole()
        self._emit(response["status"], response=response)

    def fail(self, error: RequestError) -> None:
        self.emit(responses_error_event(error, next(self._numbers)))
        self._emit("failed", response=self.whole() | _failure(error))

    def whole(self) -> Json:
        generation = self.generation
        usage = {
            "input_tokens": generation.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.num_cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": generation.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.turn.num_reasoning_tokens},
            "total_tokens": generation.num_prompt_tokens + generation.num_output_tokens,
        }
        response = self._head | {"status": "completed", "output": list(map(self._item, self.blocks)), "usage": usage}
        if self.turn.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _item(self, block: ContentItem) -> Json:
        item: Json = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if block.kind == "thinking":
            content = [{"type": "reasoning_text", "text": block.text}]
            return item | {"type": "reasoning", "summary": [], "content": content}
        tool = self._tool(block)
        if tool.kind == "search":
            call = {"call_id": block.id, "execution": "client", "arguments": block.arguments}
            return item | {"type": "tool_search_call", **call}
        item |= {"call_id": block.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _item_id(self, block: ContentItem) -> str:
        prefix = "msg" if block.kind == "text" else "rs" if block.kind == "thinking" else "fc"
        return f"{prefix}{self.id.removeprefix('resp')}{block.index}"

    def _tool(self, block: ContentItem) -> ToolName:
        return self._tools.get(block.name) or ToolName(block.name)

    def _emit(self, name: str, /, **fields: Any) -> None:
        self.emit({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _emit_within(self, block: ContentItem, name: str, /, **fields: Any) -> None:
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        self._emit(name, item_id=self._item_id(block), output_index=block.index, **fields)


def _custom_input(arguments: str) -> str:
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        if isinstance(text := json.loads(arguments)["input"], str):
            return text
    return arguments
