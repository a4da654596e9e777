"""The `response_template` that a model may ship in tokenizer_config.json, run by transformers' own parser.

That parser gives a call only when it is whole, and takes seconds to import. So it is imported only for such a model,
and used only where no dialect of ours reads the same.
"""

import json
from typing import Any

import regex

from tsllm.errors import RequestError, shown
from tsllm.text.parsers.cursor import Cursor, Pattern, Reading
from tsllm.text.parsers.events import Event, EventQueue, Kind, Trimmer
from tsllm.text.parsers.prose import Prose
from tsllm.text.parsers.schema_types import SchemaType
from tsllm.text.parsers.syntax import Thinking
from tsllm.text.parsers.tool_calls import Admits, Schemas
from tsllm.text.parsers.values import retyped

_KINDS: dict[str, Kind] = dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "thinking")
_KINDS["content"] = _KINDS["refusal"] = "text"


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
        calls = self.loaded.fields.get("tool_calls")
        self.call_open: Pattern | None = calls and calls.open_re
        self.call_close: Pattern | None = calls and calls.close_re
        ends = [pattern.pattern for pattern in (self.call_open, self.call_close) if pattern]
        ends += [regex.escape(self.thinking.close)] if self.thinking else []
        self.after_call = regex.compile("|".join(f"(?:{end})" for end in ends), regex.DOTALL)


class ResponseTemplateParser:
    """The Parser for a ResponseTemplate. It reads the end of the prompt too, which may have opened a field.

    As in AssistantParser, a call in thinking, in code or inside a sentence stands only if the model stops after it.
    """

    def __init__(self, template: ResponseTemplate, prompt: str, schemas: Schemas, admits: Admits | None = None) -> None:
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
        self._admits = admits
        self._template = template
        self._cursor = Cursor()
        self._prose = Prose()
        self._reader = self._read()
        self._translate([event for event in self._parser.initial_events if event["type"] != "region_chunk"])

    def push(self, piece: str) -> list[Event]:
        self._cursor.push(piece)
        try:
            next(self._reader, None)
        except (ValueError, KeyError, RecursionError) as error:
            raise _unreadable(error) from None
        return self._queue.take()

    def finish(self, *, cut: bool) -> list[Event]:
        self._cursor.ended, self._cursor.cut = True, cut
        events = self.push("")
        try:
            self._translate(self._parser.finalize()[1])
        except (ValueError, KeyError, RecursionError) as error:
            if not cut:
                raise _unreadable(error) from None
        return events + self._queue.take()

    def _read(self) -> Reading[None]:
        cursor, template = self._cursor, self._template
        while opener := (yield from cursor.until(template.call_open, self._feed)):
            is_thinking = self.is_thinking
            if not (is_thinking or self._prose.is_quoting):
                self._feed(cursor.advance(len(opener)))
                yield from cursor.until(template.call_close, self._feed)
                continue
            start = cursor.keep()
            cursor.advance(len(opener))
            end = yield from cursor.until(template.after_call, lambda text: None)
            is_whole = bool(template.call_close.fullmatch(end or "")) if template.call_close else end is None
            cursor.advance(len(end or "") * is_whole)
            yield from cursor.skip_space()
            text = cursor.since(start)
            cursor.release()
            if not (is_whole and cursor.is_finished and (template.thinking or not is_thinking)):
                self._show("thinking" if is_thinking else "text", text)
            else:
                self._feed((template.thinking.close if template.thinking and is_thinking else "") + text)
        yield from cursor.until(None, self._feed)  # after an opener of no width

    def _feed(self, text: str) -> None:
        self._translate(self._parser.feed(text))

    def _show(self, kind: Kind, text: str) -> None:
        if self._trimmer is None and (text := text.lstrip()):
            self._trimmer = Trimmer(self._queue, kind)
        if self._trimmer:
            self._trimmer.add(text)
            self._prose.add(text if kind == "text" else "")

    def _translate(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind = _KINDS.get(event["field"])
            self.is_thinking = kind == "thinking" and event["type"] != "region_close"
            if event["type"] == "region_chunk" and kind:
                self._show(kind, event["text"])
            elif self._trimmer and (event["type"], kind) != ("region_open", "text"):
                self._trimmer = None
                self._prose.add("\n")
            if event["type"] == "region_close" and event["field"] == "tool_calls":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._add_call(call)

    def _add_call(self, call: Any) -> None:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            raise ValueError("a tool call has no name")
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        text = retyped(text, SchemaType.of(self._schemas.get(name))) or text
        if self._admits and not self._admits(name, text):  # no grammar can be made from such a template
            message = f"The model's call to {shown(name)} breaks strict or allowed_tools."
            raise RequestError(f'{message} Try again, or set tool_choice to "required".', status=500)
        self.call_ids.append(str(call.get("id") or ""))
        self._queue.add("call", name)
        self._queue.add("arguments", text)


def _unreadable(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError(f"The model's reply does not fit its response_template: {str(error)[:500]}", status=500)
