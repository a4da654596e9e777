"""Reads tool calls in any syntax of dialects.py, and gives their arguments as JSON while they are written."""

import json
from collections.abc import Mapping
from typing import Any

from tsllm.text.cursor import Cursor, Reading, any_of
from tsllm.text.events import EventQueue
from tsllm.text.shapes import Shape
from tsllm.text.syntax import Calls, Pairs
from tsllm.text.values import QUOTES, MalformedError, ValueReader, from_text, quoted, retyped

Schemas = Mapping[str, Any]  # of each tool's arguments, by its name

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_NULLS = ("null", "None")


class CallReader:
    """A call stands once its name is read, even a name that was not offered: the client can tell the model so.

    Arguments that go wrong after that are passed on as they are, and so are not valid JSON.
    """

    def __init__(self, syntax: Calls, schemas: Schemas, cursor: Cursor, queue: EventQueue) -> None:
        self._syntax = syntax
        self._schemas = schemas
        self._cursor = cursor
        self._queue = queue
        self._values = ValueReader(cursor, self._emit)
        self._count = 0

    def read(self, *, at_start: bool) -> Reading[bool]:
        """Read the calls that stand here. If there are none, return False with the cursor where it was."""
        cursor, syntax, count = self._cursor, self._syntax, self._count
        start: int | None = cursor.keep()  # of text that is to be shown if no call comes of it
        marked = bool((yield from cursor.peek(*syntax.markers)))
        if not marked and not (syntax.bare and at_start and (yield from cursor.peek("{", "["))):
            return False
        while True:
            yield from cursor.skip_space()
            here = cursor.keep()
            if (yield from self._call(marked)):
                start = None
                continue
            cursor.rewind(here)
            tag = yield from cursor.take(*syntax.tags)
            if tag is None:
                break
            if start is None and tag in syntax.markers:
                start = here
        if (marked or self._count > count) and cursor.is_cut_short:
            cursor.advance()  # the start of a call is no text
            return True
        if start is not None:
            cursor.rewind(start)
        return self._count > count

    def _call(self, marked: bool) -> Reading[bool]:
        cursor, count = self._cursor, self._count
        try:
            if head := (yield from cursor.match(*self._syntax.head_patterns)):
                yield from self._arguments(self._start(head["name"]))
            elif self._syntax.objects and (yield from cursor.take("{")):
                yield from self._object(marked)
        except MalformedError:
            if self._count > count and cursor.is_cut_short:
                cursor.advance()
            elif self._count > count:
                yield from cursor.until(any_of(*filter(None, [self._syntax.closer])), self._emit)
        return self._count > count

    def _start(self, name: str) -> Shape:
        self._cursor.release()
        self._count += 1
        self._queue.add("call", name)
        return Shape.of(self._schemas.get(name))

    def _emit(self, text: str) -> None:
        self._queue.add("arguments", text)

    def _arguments(self, shape: Shape) -> Reading[None]:
        cursor, pairs = self._cursor, self._syntax.pairs
        yield from cursor.skip_space()
        if (yield from cursor.peek("{", "(")):
            yield from self._values.value(shape)
        elif pairs and pairs.after:
            yield from self._tagged(pairs, shape)
        elif (yield from cursor.peek(*QUOTES)):  # JSON in a string, as OpenAI's API has it
            text = json.loads((yield from self._values.whole()))
            self._emit(retyped(text or "{}", shape) or text)
        elif (yield from cursor.take(*_NULLS)) or (yield from self._is_at_tail()):
            self._emit("{}")
        else:
            raise MalformedError

    def _object(self, marked: bool) -> Reading[None]:
        """With no marker, an object is a call only if it names a tool and has arguments. Else it is an answer."""
        name: str | None = None
        early: str | None = None  # arguments that came before the name
        is_whole = False

        def read_member(index: int) -> Reading[None]:
            nonlocal name, early, is_whole
            key = yield from self._values.key()
            if key in _ARGUMENT_KEYS and name is not None and not is_whole:
                yield from self._arguments(self._start(name))
                is_whole = True
                return
            if not (marked or is_whole or key in (*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id")):
                raise MalformedError
            value = json.loads((yield from self._values.whole()))
            if key in _ARGUMENT_KEYS:
                early = value if isinstance(value, str) else json.dumps(value or {})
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
            shape = self._start(name)
            self._emit(retyped(early or "{}", shape) or early or "")

    def _tagged(self, pairs: Pairs, shape: Shape) -> Reading[None]:
        cursor, separator = self._cursor, ""
        self._emit("{")
        while found := (yield from cursor.match(pairs.key_pattern)):
            key = found["key"].strip()
            self._emit(f"{separator}{quoted(key)}: ")
            if pairs.key.endswith("\n"):
                yield from cursor.take("\n")
            yield from self._tagged_value(pairs, shape.member(key))
            yield from cursor.skip_space()
            separator = ", "
        if not (yield from self._is_at_tail()):
            raise MalformedError
        self._emit("}")

    def _tagged_value(self, pairs: Pairs, shape: Shape) -> Reading[None]:
        """Only the schema tells a string from a number here. What may be either is held until it is whole."""
        cursor = self._cursor
        if not shape.allows("string") and (yield from cursor.peek("{", "[")):
            yield from self._values.value(shape, depth=1)
            yield from cursor.skip_space()
            yield from cursor.take(pairs.after.strip())
            return
        is_string = shape.types == {"string"} or (
            shape.types == {"string", "null"} and not (yield from cursor.peek(*_NULLS))
        )
        pieces: list[str] = []
        sink = (lambda text: self._emit(quoted(text)[1:-1])) if is_string else pieces.append
        self._emit('"' * is_string)
        while closer := (yield from cursor.until(any_of(pairs.after.rstrip(), pairs.after.strip()), sink)):
            cursor.advance(len(closer))
            if (yield from self._is_after_pair(pairs)):
                self._emit('"' if is_string else from_text("".join(pieces), shape))
                return
            sink(closer)  # the value mentions its own closing tag
        raise MalformedError

    def _is_after_pair(self, pairs: Pairs) -> Reading[bool]:
        cursor = self._cursor
        start = cursor.keep()
        yield from cursor.skip_space()
        found = (yield from cursor.match(pairs.key_pattern)) or (yield from self._is_at_tail()) or cursor.is_cut_short
        cursor.rewind(start)
        cursor.release()
        return bool(found)

    def _is_at_tail(self) -> Reading[bool]:
        closer = self._syntax.closer
        if closer and (yield from self._cursor.peek(closer)):
            return True
        return self._cursor.is_at_end and not self._cursor.cut
