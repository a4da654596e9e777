"""Converts an argument value, as a model writes it, to JSON with the types of its schema, while it streams.

One reader handles JSON, Python literals and keyword arguments, and Gemma 4's notation, since they never conflict.
"""

import contextlib
import json
import math
from collections.abc import Callable, Collection

import regex

from tsllm.text.parsers.cursor import Cursor, Reading, Sink, any_of
from tsllm.text.parsers.schema_types import SchemaType

MAX_DEPTH = 64
RAW_QUOTE = '<|"|>'  # Gemma 4's, inside which nothing is escaped
QUOTES = ('"', "'", RAW_QUOTE)
NULLS = ("null", "None")

_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", '"': '"', "'": "'"}
_ESCAPES = (
    regex.compile(r"(?i)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"),
    regex.compile(r"\\u[0-9a-fA-F]{4}"),
    regex.compile(r"(?s)\\."),
)
_WORD = regex.compile(r"[\w.+-]{1,400}+(?=[^\w.+-])")
_BARE_KEY = regex.compile(r"[^\s:=,{}()\[\]<][^\n:=,{}()<]{0,255}+(?=[:=])")
_NUMBER = regex.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_JSON_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ENDS_A_VALUE = regex.compile(r"(?=\s{0,32}[,:)\]}])")


class MalformedError(ValueError):
    """The text is not a value, or ends inside one."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ValueReader:
    """Reads from `cursor`, and writes JSON to `emit`. Its methods raise MalformedError."""

    def __init__(self, cursor: Cursor, emit: Sink) -> None:
        self._cursor = cursor
        self._emit = emit

    def value(self, schema_type: SchemaType, depth: int = 0, later_keys: Collection[str] = ()) -> Reading[None]:
        """`later_keys` are the keyword arguments that may still follow."""
        yield from self._cursor.skip_space()
        if opener := (yield from self._cursor.take(*_CLOSERS)):
            yield from self._container(opener, schema_type, depth)
        elif quote := (yield from self._cursor.take(*QUOTES)):
            yield from self._string(quote, schema_type, later_keys)
        elif word := (yield from self._cursor.match(_WORD)):
            self._emit(_scalar(word[0], schema_type))
        else:
            raise MalformedError

    def members(self, closer: str, read_member: Callable[[int], Reading[None]]) -> Reading[None]:
        """Read what stands between commas, and then the closer. `read_member` is given each one's index."""
        count = 0
        while True:
            yield from self._cursor.skip_space()
            if (yield from self._cursor.take(closer)):
                return
            yield from read_member(count)
            count += 1
            yield from self._cursor.skip_space()
            if not (yield from self._cursor.take(",")) and not (yield from self._cursor.peek(closer)):
                raise MalformedError

    def key(self) -> Reading[str]:
        """Read a member's name, and the colon or equals sign after it."""
        pieces: list[str] = []
        if quote := (yield from self._cursor.take(*QUOTES)):
            yield from self._characters(quote, pieces.append)
        elif bare := (yield from self._cursor.match(_BARE_KEY)):
            pieces.append(bare[0].rstrip())
        else:
            raise MalformedError
        yield from self._cursor.skip_space()
        if not (yield from self._cursor.take(":", "=")):
            raise MalformedError
        return "".join(pieces)

    def whole(self, depth: int = 0) -> Reading[str]:
        """Read a value, and return its JSON instead of emitting it."""
        pieces: list[str] = []
        yield from ValueReader(self._cursor, pieces.append).value(SchemaType(), depth)
        return "".join(pieces)

    def _container(self, opener: str, schema_type: SchemaType, depth: int) -> Reading[None]:
        if depth == MAX_DEPTH:
            raise MalformedError
        is_object = opener == "{" or (opener == "(" and depth == 0)  # further in, parentheses make a tuple
        if depth and "string" in schema_type.types and not schema_type.allows("object" if is_object else "array"):
            pieces: list[str] = []
            yield from ValueReader(self._cursor, pieces.append)._container(opener, SchemaType(), depth)
            self._emit(quoted("".join(pieces)))
            return

        later_keys = schema_type.keys if is_object and opener == "(" else set()

        def read_member(index: int) -> Reading[None]:
            key = (yield from self.key()) if is_object else index
            later_keys.discard(str(key))
            self._emit((", " if index else "") + (f"{quoted(key)}: " if isinstance(key, str) else ""))
            yield from self.value(schema_type.member(key), depth + 1, later_keys)

        self._emit("{" if is_object else "[")
        yield from self.members(_CLOSERS[opener], read_member)
        self._emit("}" if is_object else "]")

    def _string(self, quote: str, schema_type: SchemaType, later_keys: Collection[str]) -> Reading[None]:
        if schema_type.allows("string"):
            self._emit('"')
            yield from self._characters(quote, lambda text: self._emit(quoted(text)[1:-1]), later_keys)
            self._emit('"')
        else:
            pieces: list[str] = []
            yield from self._characters(quote, pieces.append, later_keys)
            self._emit(from_text("".join(pieces), schema_type))

    def _characters(self, quote: str, sink: Sink, later_keys: Collection[str] = ()) -> Reading[None]:
        cursor, markers = self._cursor, any_of(quote) if quote == RAW_QUOTE else any_of(quote, "\\")
        # An apostrophe that opens the next argument would pass for one in a string that the model left open.
        next_pairs = [f", {key}='" for key in sorted(later_keys)] if quote == "'" else []
        markers = any_of(quote, "\\", ",") if next_pairs else markers
        while marker := (yield from cursor.until(markers, sink)):
            if marker == ",":
                if (yield from cursor.peek(*next_pairs)):
                    return
                sink(cursor.advance(1))
            elif marker == quote:
                cursor.advance(len(quote))
                # LFM2's template does not escape apostrophes, and so its models do not either.
                if quote != "'" or (yield from cursor.match(_ENDS_A_VALUE)):
                    return
                sink(quote)
            elif escape := (yield from cursor.match(*_ESCAPES)):
                sink(_unescaped(escape[0]))
            else:
                break
        raise MalformedError


def from_text(text: str, schema_type: SchemaType) -> str:
    """Convert an unquoted value to JSON.

    It becomes a string, unless it parses as another type that the schema allows.
    """
    word = text.strip()
    if word.startswith(("{", "[")):
        allowed = schema_type.allows("object" if word[0] == "{" else "array")
        return (allowed and retyped(word, schema_type)) or quoted(text)
    literal, type_name = _literal(word, lenient=not schema_type.allows("string"))
    if type_name == "number" and not schema_type.allows("number") and float(literal).is_integer():
        literal, type_name = str(int(float(literal))), "integer"
    return literal if type_name and schema_type.allows(type_name) else quoted(text)


def retyped(text: str, schema_type: SchemaType) -> str | None:
    """The JSON of a whole object or array, or None if the text is not one."""
    pieces: list[str] = []
    cursor = Cursor(text.strip(), ended=True)
    with contextlib.suppress(MalformedError):
        next(ValueReader(cursor, pieces.append).value(schema_type), None)
        if cursor.is_at_end:
            return "".join(pieces)
    return None


def _scalar(word: str, schema_type: SchemaType) -> str:
    literal, type_name = _literal(word, lenient=not schema_type.allows("string"))
    if not type_name and "string" not in schema_type.types:
        raise MalformedError
    if type_name == "null":
        return literal
    typed = from_text(word, schema_type)
    return typed if schema_type.allows("string") or not typed.startswith('"') else literal


def _literal(word: str, *, lenient: bool) -> tuple[str, str | None]:
    """A constant or a number as JSON, with its type. `lenient` also takes numbers such as 007 and +.5."""
    if constant := _CONSTANTS.get(word.lower()):
        return constant, "null" if constant == "null" else "boolean"
    if len(word) > 400 or not (_NUMBER if lenient else _JSON_NUMBER).fullmatch(word):
        return word, None
    if word.lstrip("+-").isdigit():
        return str(int(word)), "integer"
    if not math.isfinite(number := float(word)):
        return word, None
    return word if _JSON_NUMBER.fullmatch(word) else repr(number), "number"


def _unescaped(escape: str) -> str:
    """An unknown escape stays as it is, since it is most often a regular expression's or a path's."""
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    units = bytes.fromhex(escape[2:6] + escape[8:])
    return units.decode("utf-16-be", errors="replace")
