"""Parses XML-style tool arguments, in which nothing is escaped and a model may leave out a closing tag."""

from collections.abc import Collection

from tsllm.text.parsers.cursor import Cursor, Reading, Sink, any_of
from tsllm.text.parsers.schema_types import SchemaType
from tsllm.text.parsers.syntax import Calls, Pairs
from tsllm.text.parsers.values import NULLS, MalformedError, ValueReader, from_text, quoted

_BEFORE_A_MENTION = (" ", "`", '"', "'")


class TaggedReader:
    """Reads one call's arguments from `cursor`, and writes JSON to `emit`. Raises MalformedError.

    A value may contain any tag, for example if it is a file about tool calls. So a closing tag ends the value only if
    the next parameter or the end of the call follows it.
    """

    def __init__(self, syntax: Calls, pairs: Pairs, cursor: Cursor, emit: Sink, *, must_be_sure: bool) -> None:
        self.is_sure = True  # false if an unclosed value may have swallowed the model's prose
        self._must_be_sure = must_be_sure
        self._syntax = syntax
        self._pairs = pairs
        self._cursor = cursor
        self._emit = emit
        self._end = pairs.after.strip()
        self._next_key = _opening_of(pairs.key)
        self._heads = tuple(dict.fromkeys(map(_opening_of, syntax.heads)))
        endings = (self._next_key, *syntax.closers)
        margin = [pairs.after.rstrip(), *(f"\n{tag}" for tag in endings)]
        self._stops = any_of(*margin, self._end, *endings, *self._heads)

    def arguments(self, schema_type: SchemaType) -> Reading[None]:
        cursor, pairs, seen = self._cursor, self._pairs, set[str]()
        self._emit("{")
        while found := (yield from cursor.match(pairs.key_pattern)):
            key = found["key"].strip()
            self._emit(f"{', ' if seen else ''}{quoted(key)}: ")
            seen.add(key)
            if pairs.key.endswith("\n"):
                yield from cursor.take("\n")
            own = schema_type.member(key)
            if found.groupdict().get("is_string") == "true" and own.allows("string"):
                own = SchemaType.of({"type": "string"})
            yield from self._value(own, schema_type.keys, seen)
            yield from cursor.skip_space()
        if not (yield from self._is_at_tail()):
            raise MalformedError
        self._emit("}")

    def _value(self, schema_type: SchemaType, declared: Collection[str], seen: Collection[str]) -> Reading[None]:
        """Strings have no quotes here, so the schema gives the type.

        A value of uncertain type is buffered to its end.
        """
        cursor = self._cursor
        if not schema_type.allows("string") and (yield from cursor.peek("{", "[")):
            yield from ValueReader(cursor, self._emit).value(schema_type, depth=1)
            yield from cursor.skip_space()
            yield from cursor.take(self._end)
            return
        is_string = schema_type.types == {"string"} or (
            schema_type.types == {"string", "null"} and not (yield from cursor.peek(*NULLS))
        )
        pieces: list[str] = []
        self._emit('"' * is_string)
        sink = (lambda text: self._emit(quoted(text)[1:-1])) if is_string else pieces.append
        yield from self._text(sink, declared, seen)
        self._emit('"' if is_string else from_text("".join(pieces), schema_type))

    def _text(self, sink: Sink, declared: Collection[str], seen: Collection[str]) -> Reading[None]:
        cursor, last, may_be_unclosed = self._cursor, "", True

        def take(text: str) -> None:
            nonlocal last
            last = text[-1:]
            sink(text)

        while stop := (yield from cursor.until(self._stops, take)):
            tag, length = stop.lstrip(), len(stop)
            if tag == self._end:
                cursor.advance(length)
                if (yield from cursor.ahead(self._is_after_pair())):
                    return
                may_be_unclosed = False  # or else it is closed, and garbage follows
                take(stop)
                continue
            if tag == self._next_key:
                key = yield from cursor.ahead(self._key())
                is_new = key is not None and key not in seen and (key in declared or not declared)
                if is_new and (tag != stop or last not in _BEFORE_A_MENTION):
                    return
            elif tag in self._heads:
                shown = yield from cursor.ahead(self._shown_calls())
                if self._must_be_sure and not shown:
                    raise MalformedError
                self.is_sure &= bool(shown)
                length = shown or length
            elif may_be_unclosed and not (yield from cursor.ahead(self._is_closed_later())):
                return
            take(cursor.advance(length))
        if cursor.cut or not may_be_unclosed:
            raise MalformedError
        self.is_sure = False

    def _key(self) -> Reading[str | None]:
        yield from self._cursor.skip_space()
        found = yield from self._cursor.match(self._pairs.key_pattern)
        return found["key"].strip() if found else None

    def _is_after_pair(self) -> Reading[bool]:
        return (yield from self._key()) is not None or (yield from self._is_at_tail()) or self._cursor.is_cut_short

    def _is_at_tail(self) -> Reading[bool]:
        cursor = self._cursor
        return bool((yield from cursor.peek(*self._syntax.closers))) or cursor.is_finished

    def _is_closed_later(self) -> Reading[bool]:
        """Whether the value's own closing tag comes before any other call. It may, in a text that was cut."""
        found = yield from self._cursor.until(any_of(self._end, *self._heads), _discard)
        return found == self._end if found else self._cursor.cut

    def _shown_calls(self) -> Reading[int]:
        """The length of the whole calls that start here, if the value goes on after them. Else 0."""
        cursor, start, closer = self._cursor, self._cursor.position, self._syntax.closers[0]
        while (yield from cursor.take(*self._heads)):
            if (yield from cursor.until(any_of(closer, *self._heads), _discard)) != closer:
                break
            cursor.advance(len(closer))
            length = cursor.position - start
            if (yield from cursor.until(any_of(self._end, *self._heads), _discard)) == self._end:
                return length
        return cursor.position - start if cursor.cut and cursor.is_at_end else 0


def _opening_of(form: str) -> str:
    """The text of a form's last tag before its first slot, as far as it never varies."""
    fixed = form.partition("{")[0]
    return fixed[fixed.rindex("<") :].split()[0]


def _discard(text: str) -> None:
    pass
