"""Tracks the Markdown in a model's output, just enough to tell a real tool call from an example of one."""

import re

_FENCE = re.compile(r"[\s>]*+(?:(?:[-*+]|[0-9]+[.)])\s++)?(`{3,}+(?!.*`)|~{3,}+)(.*)")
_TICKS = re.compile(r"\\?`+")
_INDENTED = re.compile(r"\s*(?: {4}|\t|[0-9]+[.)] +)")
_MID_SENTENCE = re.compile(r"""(?:(?:[^\s.!?…。]|\be\.g\.|\bi\.e\.)[ \t]+|["'“‘„«「(*])\Z""")
_MOST_LOOKED_BACK = 32  # characters


class Prose:
    """Takes text in pieces, and says whether it now ends inside code, a quotation or a sentence."""

    def __init__(self) -> None:
        self._line = ""
        self._fence = ""  # the code fence that was open at the start of the line
        self._ticks = 0  # of the code span that was open there
        self._scanned = 0, 0  # a length of the line, and the backticks of the span that is open after it
        self._has_begun = False

    def add(self, text: str) -> None:
        if not self._has_begun:
            text = text.lstrip()
            self._has_begun = bool(text)
        self._line += text
        if "\n" in text:
            *lines, last = self._line.split("\n")
            for self._line in lines:
                self._fence, self._ticks = self._open_code()
                self._ticks *= bool(self._line.strip())  # a span ends with its paragraph
                self._scanned = 0, self._ticks
            self._line = last

    @property
    def is_code(self) -> bool:
        """In a fenced block or a code span."""
        return any(self._open_code())

    @property
    def is_quoting(self) -> bool:
        """In code, or where a template never puts a call: inside a sentence, a quotation, a list or an indent."""
        line = self._line
        return self.is_code or bool(_INDENTED.fullmatch(line) or _MID_SENTENCE.search(line[-_MOST_LOOKED_BACK:]))

    def _open_code(self) -> tuple[str, int]:
        fence = _FENCE.match(self._line)
        if self._fence:
            is_closed = fence and fence[1].startswith(self._fence) and not fence[2].strip()
            return "" if is_closed else self._fence, 0
        if (
            fence and fence[1] != "`" * self._ticks
        ):  # models also open a block at the end of a sentence, which is a span
            return fence[1], 0
        # A line may be long and have many markers, so the part of it that more text cannot change is scanned once.
        settled = len(self._line.rstrip("`\\"))
        self._scanned = settled, _open_span(self._line[self._scanned[0] : settled], self._scanned[1])
        return "", _open_span(self._line[settled:], self._scanned[1])


def _open_span(text: str, ticks: int) -> int:
    """The number of backticks of the code span that is open after a text, given that of the one before it."""
    for run in _TICKS.findall(text):
        if not ticks:
            ticks = len(run.removeprefix("\\`"))
        elif run.count("`") == ticks:
            ticks = 0
    return ticks
