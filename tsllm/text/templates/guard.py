"""Stops a user's text from injecting a model's markers, such as <|im_end|>, into the prompt.

Before the template runs, the guard inserts a mark (a lone surrogate) after each character at which a marker may start,
so the template does not see a marker there. Afterwards, `resolve` keeps only the marks that are inside a complete
marker, and the tokenizer encodes those markers as ordinary text (see tokenizer/plain.py). A prompt without marks is
tokenized like any other text.
"""

import bisect
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import regex
import tokenizers

from tsllm.errors import RequestError
from tsllm.text.parsers.cursor import Pattern
from tsllm.text.templates.chat_template import THINKING_KEYS, Message
from tsllm.text.templates.control import Markers, control_tokens
from tsllm.text.templates.jinja import Literals, literals_of
from tsllm.text.tokenizer.plain import APART, PLAIN, TokenFinder, places_of, unmarked
from tsllm.text.tokenizer.tokenizer import Tokenizer, check_characters

T = TypeVar("T")

MAX_SPELLINGS = 1 << 18  # in one prompt, where each takes several tokens

_MAY_SPELL_CALLS = ("system", "developer", "assistant")
# The keys and values of a conversation that are read on its way to the template.
_OWN_WORDS = frozenset(
    {"role", "content", "name", "id", "type", "text", "function", "arguments", "tool_calls", "tool_call_id"}
    | {"description", "parameters", *THINKING_KEYS}
)
_ESCAPED_MARK = json.dumps(PLAIN)[1:-1]  # as repr() and JSON in ASCII write it
_BLANK = r"[\s\x1c-\x1f]"  # what strip() removes
_LONG_TEXT = 1 << 16  # characters, for which a search lets go of the GIL
_Trie = dict[str, "_Trie"]


class Guard:
    """Safe to share between threads."""

    def __init__(self, markers: Markers, literals: Literals, tokenizer: Tokenizer) -> None:
        self.markers = markers
        self._all = {*markers.tokens, *markers.texts}
        self._words = _OWN_WORDS | literals.words
        # A marker that breaks off may be completed by the next text, or when the template cuts something out.
        self._break = f"{_BLANK}*(?:" + "|".join([r"\0", r"\Z", *map(re.escape, sorted(literals.cuts))]) + ")"
        self._starts = regex.compile(_first_characters(self._all, self._break))
        # A template that writes "<" + key + ">" lets a text be the rest of a marker.
        rests = _first_characters(_rests(self._all, literals.texts), self._break)
        self._rest, self._any_rest = re.compile(rf"\s*+(?:{rests})"), re.compile(rf"\0\s*+(?:{rests})")
        self._lookalikes = _Lookalikes.of(markers, tokenizer)

    @classmethod
    def of_template(cls, source: str, tokenizer: Tokenizer) -> "Guard":
        """For a template that is not a chat's, such as a reranker's."""
        return cls(Markers(control_tokens(tokenizer, source)), literals_of(source), tokenizer)

    def is_needed(self, *values: Any) -> bool:
        """Whether any string in these lists and dicts may need a mark."""
        texts = [""]
        _collect(values, texts)
        joined = "\0".join(texts)
        if PLAIN in joined or APART in joined:
            raise RequestError("The text has half of a surrogate pair.")
        found = self._starts.finditer(joined, concurrent=len(joined) > _LONG_TEXT)
        if next(found, None) is None:
            return bool(self._any_rest.search(joined))
        if next(itertools.islice(found, MAX_SPELLINGS - 1, None), None):
            message = f"The text spells the model's special tokens over {MAX_SPELLINGS} times, which is the limit."
            raise RequestError(message, code="context_length_exceeded")
        return True

    def message(self, message: Message) -> Message:
        """Mark one message. System and assistant text may keep the markers of thinking and tool calls."""
        role = message.get("role")
        free = ("content", *THINKING_KEYS) if role in _MAY_SPELL_CALLS else ()
        marked = {
            key: self._marked(value, self._starts_of_turns if key in free else self._starts)
            for key, value in message.items()
        }
        # Some templates make a turn's marker out of the role.
        return marked | {"role": role} if str(role).isidentifier() and role else marked

    def marked(self, value: T) -> T:
        """A copy of the lists and dicts, with marks in their strings."""
        marked: T = self._marked(value, self._starts)
        return marked

    def field(self, text: str, before: str = "") -> str:
        """Mark one text that goes into a format string. `before` is the part of that string in front of it."""
        marked = self.marked(text) if self.is_needed(text) or _ESCAPED_MARK in text else text
        return re.sub(r"\S", rf"\g<0>{PLAIN}", marked, count=1) if before[-1:].strip() else marked

    def resolve(self, rendered: str, *, is_marked: bool = True) -> str:
        """Remove the marks that are not inside a marker. `is_marked` says whether the prompt's texts were marked."""
        if is_marked:
            rendered = rendered.replace(_ESCAPED_MARK, PLAIN)
        if not (self._lookalikes or PLAIN in rendered):
            return rendered
        text = unmarked(rendered)
        spelled = self._spelled(text, places_of(PLAIN, rendered))
        marks: dict[int, str] = {}
        for marker, start, end, place in itertools.chain(
            spelled, self._lookalikes.find(text) if self._lookalikes else ()
        ):
            marks |= {place: PLAIN} if marker in self.markers.tokens else dict.fromkeys(range(start, end), APART)
        cuts = [0, *(place + 1 for place in sorted(marks))]
        return "".join(text[start:end] + marks[end - 1] for start, end in itertools.pairwise(cuts)) + text[cuts[-1] :]

    def _spelled(self, text: str, places: list[int]) -> Iterator[tuple[str, int, int, int]]:
        """Each marker that has a character at one of `places`, its span, and that place."""
        for found in self._whole.finditer(text) if places else ():
            start, longest = found.start(), found[1]
            index = bisect.bisect_left(places, start)
            if index == len(places):
                return
            for end in range(start + len(longest), places[index], -1):
                marker = text[start:end]
                pattern = self.markers.texts.get(marker)
                if marker in self.markers.tokens or (pattern and pattern.match(text, start)):
                    yield marker, start, end, places[index]
                    break

    @functools.cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(f"(?=({_whole(_trie(self._all))}))")

    @functools.cached_property
    def _starts_of_turns(self) -> Pattern:
        allowed = self.markers.within_turn
        return regex.compile(_first_characters(self._all - allowed, self._break, allowed))

    def _marked(self, value: Any, starts: Pattern) -> Any:
        if isinstance(value, Mapping):
            return {self._marked(key, starts): self._marked(item, starts) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._marked(item, starts) for item in value]
            return items if isinstance(value, list) else value if items == list(value) else tuple(items)
        if not isinstance(value, str) or (value in self._words and value not in self._all):
            return value
        text = starts.sub(rf"\g<0>{PLAIN}", value, concurrent=len(value) > _LONG_TEXT)
        if rest := self._rest.match(value):
            text = text[: rest.end()] + PLAIN + text[rest.end() :]
        text = text.replace(_ESCAPED_MARK, f"\\{PLAIN}{_ESCAPED_MARK[1:]}")
        return value if text == value else text


class _Lookalikes:
    """Finds what a tokenizer's normalizer would turn into a marker, as NFKC does with full-width brackets."""

    def __init__(self, markers: Collection[str], steps: list[Any]) -> None:
        self._only_composes = all(isinstance(step, tokenizers.normalizers.NFC) for step in steps)
        tokens = (tokenizers.AddedToken(marker, normalized=True) for marker in markers)
        self._finder = TokenFinder(tokens, tokenizers.normalizers.Sequence(steps))

    @classmethod
    def of(cls, markers: Markers, tokenizer: Tokenizer) -> "_Lookalikes | None":
        steps = list(_folding_steps(tokenizer.backend.normalizer))
        reachable = [*markers.texts, *filter(tokenizer.is_found_after_normalizing, markers.tokens)] if steps else []
        return cls(reachable, steps) if reachable else None

    def find(self, text: str) -> Iterator[tuple[str, int, int, int]]:
        """Find the lookalikes in a prompt. Templates never write one, so each comes from a user."""
        if self._only_composes and unicodedata.is_normalized("NFC", text):
            return
        check_characters(text)
        for token, start, end in self._finder.find(text):
            if text[start:end] != token.content:
                yield token.content, start, end, start


def _folding_steps(normalizer: Any) -> Iterator[Any]:
    """The steps of a normalizer that do more than handle blank space."""
    if isinstance(normalizer, tokenizers.normalizers.Sequence):
        for index in range(len(normalizer)):
            yield from _folding_steps(normalizer[index])
    elif normalizer is not None:
        step = json.loads(normalizer.__getstate__())
        if step["type"] not in ("Prepend", "Strip") and step.get("pattern") != {"String": " "}:
            yield normalizer


def _collect(values: Iterable[Any], texts: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, (list, tuple)):
            _collect(value, texts)
        elif isinstance(value, (dict, Mapping)):
            _collect(value, texts)
            _collect(value.values(), texts)


def _rests(markers: Collection[str], literals: Iterable[str]) -> set[str]:
    """The endings that would complete a marker whose start is the end of one of the template's `literals`."""
    firsts = {marker[0] for marker in markers if not marker[0].isalnum()}
    ends = {text[at:] for text in literals for at in range(max(0, len(text) - 32), len(text)) if text[at] in firsts}
    heads = tuple(ends)
    begun = [marker for marker in markers if marker.startswith(heads)]
    return {marker[len(head) :] for marker in begun for head in heads if marker.startswith(head)} - {""}


def _first_characters(markers: Iterable[str], after_break: str, allowed: Collection[str] = ()) -> str:
    """A pattern for the first character of a marker, in any case, or of a start of one that `after_break` follows."""
    branches = []
    for first, group in itertools.groupby(sorted(markers), lambda marker: marker[0]):
        rest, own = _trie(marker[1:] for marker in group), re.escape(first)
        is_allowed = _whole(_trie(marker[1:] for marker in allowed if marker[0] == first))
        in_word = rf"(?<!\w{own})" * first.isalnum()
        broken_off = f"{in_word}(?!{is_allowed})(?i:{_any_start(rest)}){after_break}"
        branches.append(f"{own}(?=(?i:{_whole(rest)})|{broken_off})")
    return "|".join(branches) or "(?!)"


def _trie(texts: Iterable[str]) -> _Trie:
    """Its edges are patterns, and "" ends a text. Any number is one edge, since some models reserve thousands."""
    root: _Trie = {}
    for text in {re.sub("[0-9]+", "0", text) for text in texts}:
        node = root
        for character in text:
            node = node.setdefault("[0-9]{1,32}" if character == "0" else re.escape(character), {})
        node[""] = {}
    return root


def _whole(trie: _Trie) -> str:
    """A pattern for the longest of the trie's texts."""
    branches = [edge and edge + _whole(trie[edge]) for edge in sorted(trie, reverse=True)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _any_start(trie: _Trie) -> str:
    return f"(?:{'|'.join([*(edge + _any_start(rest) for edge, rest in trie.items() if edge), ''])})"
