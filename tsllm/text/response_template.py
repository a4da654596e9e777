"""The `response_template` that a model may ship in tokenizer_config.json, run by transformers' own parser.

That parser gives a call only when it is whole, and takes seconds to import. So it is imported only for such a model,
and used only where no dialect of ours reads the same.
"""

import json
from typing import Any

from tsllm.errors import RequestError
from tsllm.text.events import Event, EventQueue, Kind, Trimmer
from tsllm.text.shapes import Shape
from tsllm.text.syntax import Thinking
from tsllm.text.tool_calls import Schemas
from tsllm.text.values import retyped

_KINDS: dict[str, Kind] = dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "thinking")
_KINDS["content"] = "text"


class ResponseTemplate:
    """Making one raises ValueError or ImportError if the installed transformers cannot run it."""

    def __init__(self, spec: Any) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.loaded = load_response_template(spec)
        self.has_calls = "tool_calls" in spec["fields"]
        self.markup = json.dumps(spec, ensure_ascii=False).replace("\\\\", "").replace("\\", "")
        self.thinking: Thinking | None = None  # if its markers are plain text
        for name, field in self.loaded.fields.items():
            if _KINDS.get(name) == "thinking" and field.open_literals and field.close_literals:
                self.thinking = Thinking(field.open_literals[0], field.close_literals[0])


class ResponseTemplateParser:
    """The Parser for a ResponseTemplate. It reads the end of the prompt too, which may have opened a field."""

    def __init__(self, template: ResponseTemplate, prompt: str, schemas: Schemas) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        # With no anchor, transformers would read the users' messages as the reply.
        anchored = template.loaded.start_anchor_re.search(prompt)
        try:
            self._parser = ResponseParser(template.loaded, prefix=prompt if anchored else "")
        except (ValueError, KeyError) as error:
            raise RequestError(f"The model's response_template cannot read the last message: {error}") from None
        self.is_thinking = False
        self.call_ids: list[str] = []
        self._schemas = schemas
        self._queue = EventQueue()
        self._trimmer: Trimmer | None = None  # of the field that is open, once it has more than blank space
        self._translate([event for event in self._parser.initial_events if event["type"] != "region_chunk"])

    def push(self, piece: str) -> list[Event]:
        try:
            return self._translate(self._parser.feed(piece))
        except (ValueError, KeyError, RecursionError) as error:
            raise _unreadable(error) from None

    def finish(self, *, cut: bool) -> list[Event]:
        try:
            return self._translate(self._parser.finalize()[1])
        except (ValueError, KeyError, RecursionError) as error:
            if cut:
                return []
            raise _unreadable(error) from None

    def _translate(self, events: list[dict[str, Any]]) -> list[Event]:
        for event in events:
            kind = _KINDS.get(event["field"])
            self.is_thinking = kind == "thinking" and event["type"] != "region_close"
            if event["type"] != "region_chunk":
                self._trimmer = None
            elif kind and self._trimmer:
                self._trimmer.add(event["text"])
            elif kind and event["text"].strip():
                self._trimmer = Trimmer(self._queue, kind)
                self._trimmer.add(event["text"].lstrip())
            if event["type"] == "region_close" and event["field"] == "tool_calls":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._add_call(call)
        return self._queue.take()

    def _add_call(self, call: Any) -> None:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            raise ValueError("a tool call has no name")
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self.call_ids.append(str(call.get("id") or ""))
        self._queue.add("call", name)
        self._queue.add("arguments", retyped(text, Shape.of(self._schemas.get(name))) or text)


def _unreadable(error: Exception) -> RequestError:
    return RequestError(f"The model's reply does not fit its response_template: {str(error)[:500]}", status=500)
