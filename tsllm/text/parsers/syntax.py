"""The dataclasses that describe a dialect. One description drives its parser, its writer and its grammar.

A "form" is a template string, such as "<function={name}>". In a form, {name} is a function's name, {key} an argument's
name, {id} a call's id, and {is_string} is true or false. When parsing, whitespace in a form matches any amount of
whitespace, including none.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from tsllm.text.parsers.cursor import Pattern

NAME = r"(?P<name>[\w.-]{1,128}+)"
ID = r"(?P<id>\w{0,64}+)"
PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_SPACE = r"\s{0,32}+"
_SLOTS = {"{name}": NAME, "{key}": r'(?P<key>[^<>"\n]{1,256}+)', "{id}": ID, "{is_string}": "(?P<is_string>true|false)"}
_TAG = regex.compile(r"<[^<>]*>|\[[A-Z_/]+\]|```|\S")


def fill(form: str, **values: str) -> str:
    """Like str.format, for a form that has JSON's braces too."""
    return regex.sub(r"\{(\w+)\}", lambda slot: values[slot[1]], form)


def first_tag(form: str) -> str:
    return str(_TAG.findall(form)[0])


def pattern_of(form: str, then: str = "") -> Pattern:
    parts = regex.split(r"(\{\w+\}|\s+)", form.strip())
    return regex.compile("".join(_SPACE if p.isspace() else _SLOTS.get(p) or regex.escape(p) for p in parts) + then)


@dataclass(frozen=True)
class Thinking:
    """How a model marks its thinking off from its answer."""

    open: str
    close: str
    after: str = ""  # must follow `close`
    answer: str = ""  # opens the answer
    # A frame is markup around the parts of a reply, such as gpt-oss's channel headers, which the parser drops. These
    # are the markers that start a frame, and the regular expressions that match one. A model with frames may think
    # again at any point. Other models think only at the start.
    frame_markers: tuple[str, ...] = ()
    frames: tuple[str, ...] = ()

    @functools.cached_property
    def frame_patterns(self) -> tuple[Pattern, ...]:
        return tuple(map(regex.compile, self.frames))


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    key: str  # the form before a value
    after: str = ""  # follows a value; if it is set, the syntax is tagged (XML-like) and strings have no quotes
    between: str = ""
    quote: str | None = ""  # around a string, in which nothing is escaped; None for Python's keyword arguments
    open: str = ""
    close: str = ""

    @functools.cached_property
    def key_pattern(self) -> Pattern:
        return pattern_of(self.key)

    def before(self, key: str, *, is_string: bool) -> str:
        return fill(self.key, key=key, is_string=json.dumps(is_string))

    def write(self, arguments: Mapping[str, Any]) -> str:
        pairs = []
        for key, value in arguments.items():
            bare = isinstance(value, str) and self.quote is not None
            text = f"{self.quote}{value}{self.quote}" if bare else json.dumps(value, ensure_ascii=False)
            text = PYTHON_CONSTANTS.get(text, text) if self.quote is None else text
            pairs.append(self.before(key, is_string=isinstance(value, str)) + text + self.after)
        return self.open + self.between.join(pairs) + self.close


@dataclass(frozen=True)
class Calls:
    """How a model writes tool calls: `begin`, each call as a head, arguments and `tail`, and then `end`."""

    markers: tuple[str, ...]  # calls start at one of these
    heads: tuple[str, ...]  # forms; the first is the one that we write
    tail: str = ""
    begin: str = ""
    between: str | None = ""  # None: a turn has one call
    end: str = ""
    pairs: Pairs | None = None  # None: the arguments are a JSON object
    objects: bool = False  # a call may be a JSON object that holds its name and its arguments
    bare: bool = False  # such an object at the start of a reply needs no marker
    other_heads: tuple[str, ...] = ()  # regular expressions for heads that are parsed but never written
    other_tags: tuple[str, ...] = ()  # tags between calls that are parsed but never written
    hints: tuple[str, ...] = ()  # one of these in a prompt or a vocabulary shows that a model writes this syntax
    id_form: str = ""  # the form of a past call's id, for a template that prints ids as it gets them
    numbers_calls: bool = False  # {id} counts the calls of a conversation
    has_late_id: bool = False  # a call's id follows its arguments

    @functools.cached_property
    def head_patterns(self) -> tuple[Pattern, ...]:
        """Patterns for the heads, except those that are the start of a JSON object."""
        starts_arguments = rf"(?={_SPACE}[<{{])" if self.pairs and self.pairs.after else rf"(?={_SPACE}[({{])"
        forms = [head for head in self.heads if '"{name}",' not in head]
        own = [pattern_of(head, starts_arguments if head.rstrip().endswith("{name}") else "") for head in forms]
        return (*own, *map(regex.compile, self.other_heads))

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        """What may stand between two calls, the longest first."""
        written = _TAG.findall(self.begin + self.tail + (self.between or "") + self.end)
        found = {*written, *self.markers, *self.other_tags, *(("[", "]", ",", ";") if self.objects else ())}
        return tuple(sorted(found, key=lambda tag: (-len(tag), tag)))

    @functools.cached_property
    def closers(self) -> tuple[str, ...]:
        """The tags after a call's arguments, in their order."""
        return tuple(tag for tag in _TAG.findall(self.tail + self.end) if len(tag) > 1)

    def starts(self, names: Sequence[str]) -> tuple[str, ...]:
        """How a turn's first call starts in the standard form: up to its name, or up to an id before the name."""
        forms = (regex.match(r"(?s).*?(?:\{name\}.?|(?=\{id\}))", (self.begin + head).lstrip()) for head in self.heads)
        return tuple(dict.fromkeys(fill(form[0], name=name) for form in forms if form for name in names))

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], ids: Sequence[str] = (), first: int = 0) -> str:
        """`ids` are those that the model wrote, if any. `first` is the number of calls that came before."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            own = ids[index] if ids else ""
            head = next((head for head in self.heads if own and "{id}" in head), self.heads[0])
            text = self.pairs.write(arguments) if self.pairs else json.dumps(arguments, ensure_ascii=False)
            written.append(fill(head, name=name, id=own or str(first + index)) + text + self.tail)
        return self.begin + ("\n" if self.between is None else self.between).join(written) + self.end


def markup_of(syntax: Thinking | Calls | Pairs) -> str:
    """All the text of a description, in which to look for a tokenizer's special tokens."""
    texts = []
    for field in syntax.__dataclass_fields__.keys() - {"hints"}:
        value = getattr(syntax, field)
        for item in value if isinstance(value, tuple) else [value]:
            texts.append(markup_of(item) if isinstance(item, Pairs) else str(item).replace("\\", ""))
    return "\n".join(texts)
