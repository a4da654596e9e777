"""Reads a Responses request into the fields of a chat request."""

from collections.abc import Sequence

from tsllm.errors import RequestError, shown
from tsllm.protocols.chat.agent_tools import unreadable_result
from tsllm.protocols.chat.conversation import plain_parts
from tsllm.protocols.http.fields import Json, parse, required, unsupported
from tsllm.protocols.openai.responses.schemas import Item, Part, ResponsesRequest, ResponsesTool
from tsllm.protocols.openai.responses.tools import SEARCH, Toolbox, ToolName, flat_name

SPELLINGS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

_STATELESS = "This server stores no responses. Send the whole conversation in input."
_SHARED = {"stop", "parallel_tool_calls", "chat_template_kwargs", "thinking_token_budget"}
_MEDIA = {"input_image": "an image", "input_file": "a file", "input_audio": "a recording"}
# The switches of the templates that can keep the thinking of earlier turns.
_KEEP_ALL_THINKING = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}


def read_request(body: Json, *, takes_images: bool) -> tuple[ResponsesRequest, Json, dict[str, ToolName]]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if body.get(name) is not None:
            raise unsupported(name, _STATELESS)
    request = parse(ResponsesRequest, body)
    if "message.output_text.logprobs" in request.include:
        raise unsupported("include", "Log-probabilities are given by v1/chat/completions.")
    reader = _InputReader(request, takes_images=takes_images)
    chat = request.sampling_fields() | request.model_dump(include=_SHARED)
    chat |= {
        "messages": reader.messages,
        "max_tokens": request.max_output_tokens,
        "tools": [{"type": "function", "function": function} for function in reader.tools.functions.values()],
        "tool_choice": reader.tools.choice(request.tool_choice),
        "reasoning_effort": reader.effort,
    }
    if request.reasoning and request.reasoning.context == "all_turns":
        chat["chat_template_kwargs"] = _KEEP_ALL_THINKING | request.chat_template_kwargs
    if reader.format:
        schema = {"json_schema": reader.format} if reader.format.get("type") == "json_schema" else {}
        chat["response_format"] = {"type": reader.format.get("type"), **schema}
    if request.text:
        chat["verbosity"] = request.text.verbosity
    return request, chat, reader.tools.names


class _InputReader:
    """Most items become messages. Others add tools, or change the effort or the format."""

    def __init__(self, request: ResponsesRequest, *, takes_images: bool) -> None:
        self.messages: list[Json] = []
        self.tools = Toolbox()
        self.effort = request.reasoning.effort if request.reasoning else None
        self.format = request.text.format if request.text else None
        self._unreadable = {kind: what for kind, what in _MEDIA.items() if kind != "input_image" or not takes_images}
        self.tools.add(request.tools, "tools")
        if request.instructions:
            self.messages.append({"role": "system", "content": request.instructions})
        if isinstance(request.input, str):
            self.messages.append({"role": "user", "content": request.input})
            return
        for index, item in enumerate(request.input):
            self._add(item, f"input.{index}")
        for message in self.messages:
            message["reasoning_content"] = "\n".join(message.pop("thoughts", ()))

    def _add(self, item: Item, param: str) -> None:
        if item.type in ("message", "agent_message"):  # the second is from another of Codex's agents
            role = required(item.role, f"{param}.role") if item.type == "message" else "user"
            content = item.content
            if item.type == "agent_message" and isinstance(content, list):
                content = [part.model_copy(update={"text": part.encrypted_content or part.text}) for part in content]
            parts = _parts(content, f"{param}.content")
            if role != "assistant":
                self.messages.append({"role": role, "content": parts})
            else:  # also after the calls, since nothing may come between those and their results
                self._assistant().setdefault("content", []).extend(parts)
        elif item.type == "reasoning":
            parts = _parts(item.content or item.summary, f"{param}.content")
            if thought := "\n".join(part.get("text", "") for part in parts):
                self._assistant().setdefault("thoughts", []).append(thought)
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            name = SEARCH if item.type == "tool_search_call" else required(item.name, f"{param}.name")
            arguments = {"input": item.input or ""} if item.type == "custom_tool_call" else item.arguments
            call = {"id": item.call_id, "function": {"name": flat_name(name, item.namespace), "arguments": arguments}}
            self._assistant().setdefault("tool_calls", []).append(call)
        elif item.type in ("function_call_output", "custom_tool_call_output", "tool_search_output"):
            self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": self._result(item, param)})
        elif item.type == "additional_tools":
            self.tools.add(_listed(item, param), f"{param}.tools")
        elif item.type == "configuration_update":
            if item.tools:
                raise unsupported(f"{param}.tools", "Send the tools that are wanted in the request's own tools.")
            self.effort = (item.reasoning and item.reasoning.effort) or self.effort
            self.format = item.text.format if item.text else self.format
        elif item.type != "web_search_call":  # from another server. It holds no results.
            reason = _STATELESS if item.type == "item_reference" else "This server runs no hosted tools."
            raise RequestError(f"{param} has the type {shown(item.type)}, which is not supported. {reason}", param)

    def _assistant(self) -> Json:
        """An assistant's thinking, text and calls are items of their own, and together they make one message."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _result(self, item: Item, param: str) -> list[Json]:
        output = item.output
        if item.type == "tool_search_output":
            found = ", ".join(self.tools.add(_listed(item, param), f"{param}.tools"))
            output = f"These tools are now available: {found}." if found else "No tools were found."
        elif isinstance(output, list):
            output = [
                Part(**unreadable_result(what)) if (what := self._unreadable.get(part.type)) else part
                for part in output
            ]
        return _parts(output, f"{param}.output")


def _listed(item: Item, param: str) -> list[ResponsesTool]:
    if not isinstance(item.tools, list):
        raise RequestError(f"{param}.tools must be a list of tools.", f"{param}.tools")
    return item.tools


def _parts(content: str | Sequence[Part] | None, param: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return plain_parts(list(required(content, param)), param)
