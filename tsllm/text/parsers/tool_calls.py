"""Reads tool calls in any syntax of dialects.py, and gives their arguments as JSON while they are written."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import regex

from tsllm.text.parsers.cursor import Cursor, Reading, any_of
from tsllm.text.parsers.events import EventQueue
from tsllm.text.parsers.schema_types import SchemaType
from tsllm.text.parsers.syntax import Calls
from tsllm.text.parsers.tagged import TaggedReader
from tsllm.text.parsers.values import NULLS, QUOTES, MalformedError, ValueReader, retyped

Schemas = Mapping[str, Any]  # of each tool's arguments, by its name
Admits = Callable[[str, str], bool]  # whether a name with these arguments keeps to strict and allowed tools

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_PUNCTUATION = ("[", ",", ";")  # between calls, and also in the prose after them
_FENCE = "```"  # after DeepSeek's arguments, and also after an example
_OPENS_ARGUMENTS = regex.compile(r"""\{|"\s?[{"]|'\s?[{']|null|None""")


class CallReader:
    """Reports a call to one of the request's tools as soon as its name is read.

    If the arguments then turn out to be malformed, they are passed on as they are, and are not valid JSON.

    A call that may be only an example is held instead, until the caller has seen what follows it and calls `settle`.
    That applies if the caller passes `hold`, or if the first call names a tool that the request does not have.
    """

    def __init__(self, syntax: Calls, schemas: Schemas, cursor: Cursor, queue: EventQueue, ids: list[str]) -> None:
        self.syntax = syntax
        self.held: list[tuple[str, str]] | None = None  # the names and arguments that wait for `settle`
        self.is_whole = True  # each call of the last `read` has arguments that are sure to be its own
        self.head_end = 0  # the position after the name of its first call
        self._schemas = schemas
        self._cursor = cursor
        self._queue = queue
        self._ids = ids
        self._values = ValueReader(cursor, self._emit)
        self._count = 0  # in this `read`
        self._is_asked_to_hold = False

    def read(self, *, at_start: bool, hold: bool = False) -> Reading[bool]:
        """Read the calls that start here. If there are none, rewind and return False."""
        cursor, syntax = self._cursor, self.syntax
        start: int | None = cursor.keep()  # of text that is to be shown if no call comes of it
        marked = bool((yield from cursor.peek(*syntax.markers)))
        if not marked and not (syntax.bare and at_start and (yield from cursor.peek("{", "["))):
            return False
        self._count, self._is_asked_to_hold, self.is_whole = 0, hold, True
        self.held = [] if hold else None
        loose: int | None = None  # where punctuation starts that no call or tag has followed
        follows_call = False
        while True:
            yield from cursor.skip_space()
            here = cursor.keep()
            if (yield from self._call(marked)):
                start, loose, follows_call = None, None, True
                if hold and not self.is_whole:  # nothing that follows can make these stand
                    break
                continue
            cursor.rewind(here)
            tag = yield from cursor.take(*(tag for tag in syntax.tags if follows_call or tag != _FENCE))
            if tag is None:
                break
            if start is None and tag in syntax.markers:
                start = here
            loose, follows_call = (here if loose is None else loose) if tag in _PUNCTUATION else None, False
        if (marked or self._count) and cursor.is_cut_short:
            cursor.advance()  # the start of a call is no text
            return True
        if start is not None:
            cursor.rewind(start)
        elif loose is not None and not cursor.is_at_end:
            cursor.rewind(loose)
        if not self._count:
            self.held = None
        return bool(self._count)

    @property
    def holds_only_tools(self) -> bool:
        return bool(self.held) and all(name in self._schemas for name, _ in self.held or ())

    def settle(self, *, stands: bool) -> None:
        """Report the held calls if they are real (`stands`), and otherwise discard them."""
        held, self.held = self.held or [], None
        for name, arguments in held if stands else ():
            self._queue.add("call", name)
            self._queue.add("arguments", arguments)
        if not stands:
            del self._ids[len(self._ids) - len(held) :]

    def _call(self, marked: bool) -> Reading[bool]:
        cursor, syntax, count = self._cursor, self.syntax, self._count
        awaits_id = syntax.has_late_id and self.held is None
        if awaits_id:
            self.held = []
        try:
            if head := (yield from cursor.match(*syntax.head_patterns)):
                if (yield from self._has_arguments(head["name"])):
                    yield from self._arguments(self._start(head["name"], head.groupdict().get("id")))
            elif syntax.objects and (yield from cursor.take("{")):
                yield from self._object(marked)
        except MalformedError:
            self.is_whole &= self._count == count
            if self._count > count and cursor.is_cut_short:
                cursor.advance()
            elif self._count > count and not self._is_asked_to_hold:
                yield from cursor.until(any_of(*syntax.closers[:1]), self._emit)
        if awaits_id and (count or not self.held or self.holds_only_tools):
            self.settle(stands=True)
        return self._count > count

    def _has_arguments(self, name: str) -> Reading[bool]:
        """Whether arguments follow this head.

        If prose does, it is only a mention, unless it names a tool and ends its line.
        """
        cursor, pairs = self._cursor, self.syntax.pairs
        start = cursor.position
        yield from cursor.skip_space()
        if name in self._schemas and ("\n" in cursor.since(start) or cursor.is_finished):
            return True
        if (yield from cursor.peek(*self.syntax.closers, *([pairs.open] if pairs and pairs.open else []))):
            return True
        here = cursor.position
        found = yield from cursor.match(_OPENS_ARGUMENTS, *([pairs.key_pattern] if pairs and pairs.after else []))
        cursor.rewind(here)
        return bool(found)

    def _start(self, name: str, written_id: object) -> SchemaType:
        if not self._count:
            self.head_end = self._cursor.position
            self.held = self.held if name in self._schemas else []
        self._count += 1
        self._ids.append("")
        self._record_id(written_id)
        if self.held is None:
            self._cursor.release()
            self._queue.add("call", name)
        else:
            self.held.append((name, ""))
        return SchemaType.of(self._schemas.get(name))

    def _record_id(self, written: object) -> None:
        if self.syntax.id_form and isinstance(written, str):
            self._ids[-1] = written

    def _emit(self, text: str) -> None:
        if self.held:
            self.held[-1] = self.held[-1][0], self.held[-1][1] + text
        else:
            self._queue.add("arguments", text)

    def _arguments(self, schema_type: SchemaType) -> Reading[None]:
        cursor, syntax = self._cursor, self.syntax
        yield from cursor.skip_space()
        if (yield from cursor.peek("{", "(")):
            yield from self._values.value(schema_type)
        elif syntax.pairs and syntax.pairs.after:
            tagged = TaggedReader(syntax, syntax.pairs, cursor, self._emit, must_be_sure=self._is_asked_to_hold)
            yield from tagged.arguments(schema_type)
            self.is_whole &= tagged.is_sure
        elif (yield from cursor.peek(*QUOTES)):  # JSON in a string, as OpenAI's API has it
            text = json.loads((yield from self._values.whole()))
            self._emit(retyped(text or "{}", schema_type) or text)
        elif (yield from cursor.take(*NULLS)) or (yield from cursor.peek(*syntax.closers)) or cursor.is_finished:
            self._emit("{}")
        else:
            raise MalformedError

    def _object(self, marked: bool) -> Reading[None]:
        """Read a call in JSON. Without a marker, an object is a call only if it names a tool and has arguments."""
        name: str | None = None
        early: str | None = None  # arguments that came before the name
        written_id: object = None
        is_whole = False

        def read_member(index: int) -> Reading[None]:
            nonlocal name, early, written_id, is_whole
            key = yield from self._values.key()
            if key in _ARGUMENT_KEYS and name is not None and not is_whole:
                yield from self._arguments(self._start(name, written_id))
                is_whole = True
                return
            if not (marked or is_whole or key in (*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id")):
                raise MalformedError
            value = json.loads((yield from self._values.whole()))
            if key in _ARGUMENT_KEYS:
                early = value if isinstance(value, str) else json.dumps(value or {})
            elif key == "id" and is_whole:
                self._record_id(value)
            elif key == "id":
                written_id = value
            elif key in _NAME_KEYS:
                if not (isinstance(value, str) and value and (marked or value in self._schemas)):
                    raise MalformedError
                name = value

        try:
            yield from self._values.members("}", read_member)
        except MalformedError:
            if not is_whole:  # a missing last brace spoils nothing
                raise
        if name is not None and not is_whole and (marked or early):
            schema_type = self._start(name, written_id)
            self._emit(retyped(early or "{}", schema_type) or early or "")
