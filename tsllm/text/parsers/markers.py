"""Finding strings in text that arrives in pieces."""

from collections.abc import Iterable


class MarkerScanner:
    """Passes text on, holding back only what may be the start of a marker.

    The marker that ends first wins, and of those the longest, so where the pieces split makes no difference.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._held = ""

    def push(self, piece: str) -> tuple[str, str | None, str]:
        """Return (text before the marker, marker, text after it), or (text that is safe to emit, None, "")."""
        text, self._held = self._held + piece, ""
        found = [(at + len(marker), at) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        clear = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self._held = text[clear:]
        return text[:clear], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class MarkedSpan:
    """Follows a text that may have one span between two markers, such as a model's thinking."""

    def __init__(self, opener: str, closer: str, *, is_open: bool) -> None:
        self._pending = [MarkerScanner([marker]) for marker in ([closer] if is_open else [opener, closer])]
        self._is_behind = False  # only blank space has followed the span

    def holds(self, piece: str) -> bool:
        """Take the next piece, and say whether it belongs to the span or to the blank space after it."""
        while self._pending:
            _, marker, piece = self._pending[0].push(piece)
            if marker is None:
                return len(self._pending) == 1
            del self._pending[0]
            self._is_behind = True
        self._is_behind = self._is_behind and not piece.strip()
        return self._is_behind


def _partial_start(text: str, marker: str) -> int:
    at = text.find(marker[0], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
