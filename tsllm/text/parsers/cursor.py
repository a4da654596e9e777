"""A reading position in text that is still arriving.

A reader is a generator that yields when it needs more text. So a streaming parser is plain recursive descent.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]
Pattern = regex.Pattern[str]

_SPACE = regex.compile(r"\s*")


@functools.lru_cache(256)
def any_of(*markers: str) -> Pattern | None:
    """A pattern for `Cursor.until`. No marker may lie in the middle of another."""
    return regex.compile("|".join(map(regex.escape, markers))) if markers else None


class Cursor:
    """A position in a growing text. Text is discarded once it has been read, unless `keep` was called.

    Patterns run with `concurrent=False`, because releasing the GIL for each token would cost more than the match.
    """

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended
        self.cut = False  # the model did not end the text itself: a limit or a stop string did
        self._starved = False  # something might have matched, had the text gone on
        self._text = text
        self._at = 0
        self._forgotten = 0
        self._kept: int | None = None

    @property
    def position(self) -> int:
        return self._forgotten + self._at

    @property
    def is_at_end(self) -> bool:
        return self.ended and self._at == len(self._text)

    @property
    def is_finished(self) -> bool:
        """Whether the model itself has ended the text here."""
        return self.is_at_end and not self.cut

    @property
    def is_cut_short(self) -> bool:
        """Whether reading failed only because the text was cut."""
        return self.cut and (self._starved or self.is_at_end)

    def push(self, piece: str) -> None:
        read = self._at if self._kept is None else self._kept - self._forgotten
        self._text = self._text[read:] + piece
        self._at -= read
        self._forgotten += read

    def keep(self) -> int:
        """Return the position, and allow `rewind` to it or to a later one until `release`."""
        if self._kept is None:
            self._kept = self.position
        return self.position

    def release(self) -> None:
        self._kept = None

    def rewind(self, position: int) -> None:
        self._at = position - self._forgotten

    def since(self, position: int) -> str:
        """The text that was read from a kept position on."""
        return self._text[position - self._forgotten : self._at]

    def ahead(self, reading: Reading[T]) -> Reading[T]:
        """Look ahead: run a reader, rewind, and return its result. The reader must not call `release`."""
        kept, starved, start = self._kept, self._starved, self.keep()
        found = yield from reading
        self.rewind(start)
        self._kept, self._starved = kept, starved
        return found

    def retry(self, position: int) -> None:
        """Rewind, to read the same text as something else."""
        self.rewind(position)
        self._starved = False

    def advance(self, count: int | None = None) -> str:
        """Read this many characters that are known to be there, or all that are."""
        text = self._text[self._at : None if count is None else self._at + count]
        self._at += len(text)
        return text

    def skip_space(self) -> Reading[None]:
        while True:
            blank = _SPACE.match(self._text, self._at, concurrent=False)
            self._at = blank.end() if blank else self._at
            if self._at < len(self._text) or self.ended:
                return
            yield

    def peek(self, *literals: str) -> Reading[str | None]:
        """Return the first of the literals that the text has at this position, without consuming it."""
        for literal in literals:
            while (here := self._text[self._at : self._at + len(literal)]) != literal and literal.startswith(here):
                if self.ended:
                    self._starved = True
                    break
                yield
            if here == literal:
                return literal
        return None

    def take(self, *literals: str) -> Reading[str | None]:
        found = yield from self.peek(*literals)
        self._at += len(found or "")
        return found

    def match(self, *patterns: Pattern) -> Reading[regex.Match[str] | None]:
        """Read the first of the patterns that matches here. More text must not be able to change a match."""
        for pattern in patterns:
            while (found := pattern.match(self._text, self._at, partial=True, concurrent=False)) and found.partial:
                if self.ended:
                    self._starved = True
                    break
                yield
            if found and not found.partial:
                self._at = found.end()
                return found
        return None

    def until(self, markers: Pattern | None, sink: Sink) -> Reading[str | None]:
        """Send text to `sink` up to the next marker, and return that marker unconsumed. Return None at the end."""
        while True:
            text, start = self._text, self._at
            found = markers and markers.search(text, start, partial=not self.ended, concurrent=False)
            self._at = found.start() if found else len(text)
            if self._at > start:
                sink(text[start : self._at])
            if found and not found.partial:
                return found[0]
            if self.ended:
                self._starved = True
                return None
            yield
