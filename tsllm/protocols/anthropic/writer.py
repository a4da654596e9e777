"""Writes a turn as a Messages API's events, and as its message object."""

from tsllm.errors import RequestError
from tsllm.protocols.anthropic.schemas import MessagesRequest
from tsllm.protocols.anthropic.signature import signature
from tsllm.protocols.chat.content import ContentItem, ContentWriter
from tsllm.protocols.chat.turn import Turn
from tsllm.protocols.http.errors import ANTHROPIC
from tsllm.protocols.http.fields import Json

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(ContentWriter):
    def __init__(self, turn: Turn, model: str, request: MessagesRequest) -> None:
        super().__init__(turn, "msg")
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        # No model here writes titles, highlights or progress updates. Without them, those displays show no text.
        self._hides_thinking = request.thinking is not None and request.thinking.display != "summarized"
        self._max_tokens = request.max_tokens

    def start(self) -> None:
        usage = self._input_usage() | {"output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        self.emit({"type": "message_start", "message": message})

    def open(self, block: ContentItem) -> None:
        content = self._content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        self.emit({"type": "content_block_start", "index": block.index, "content_block": content})

    def add(self, block: ContentItem, piece: str) -> None:
        if not (block.kind == "thinking" and self._hides_thinking):
            self._delta(block, *_DELTAS[block.kind], piece)
        elif len(block.pieces) % 64 == 0:  # or a client would take the long silence for a dead connection
            self.emit({"type": "ping"})

    def close(self, block: ContentItem) -> None:
        if block.kind == "thinking":
            self._delta(block, "signature_delta", "signature", self._content(block)["signature"])
        self.emit({"type": "content_block_stop", "index": block.index})

    def end(self) -> None:
        self.emit({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        self.emit({"type": "message_stop"})

    def fail(self, error: RequestError) -> None:
        self.emit(ANTHROPIC.body(error))

    def whole(self) -> Json:
        return self._head | {"content": list(map(self._content, self.blocks)), **self._stop(), "usage": self._usage()}

    def _delta(self, block: ContentItem, kind: str, key: str, text: str) -> None:
        self.emit({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}})

    def _content(self, block: ContentItem) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": block.arguments}
        shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": signature(hidden)}

    def _stop(self) -> Json:
        if self.turn.finish_reason == "length":
            reason = "max_tokens" if self.generation.max_tokens == self._max_tokens else "model_context_window_exceeded"
        elif self.generation.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self.turn.finish_reason == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.generation.stop_string}

    def _input_usage(self) -> Json:
        """Anthropic's input_tokens leaves the cached ones out."""
        cached = self.generation.num_cached_tokens or 0
        fresh = self.generation.num_prompt_tokens - cached
        return {"input_tokens": fresh, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _usage(self) -> Json:
        details = {"thinking_tokens": self.turn.num_reasoning_tokens}
        output = {"output_tokens": self.generation.num_output_tokens, "output_tokens_details": details}
        return self._input_usage() | output
