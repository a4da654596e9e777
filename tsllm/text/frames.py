"""The special tokens that a tokenizer puts around one text or a pair, so that texts can be cut before they get them."""

from collections.abc import Sequence
from typing import TypeVar

from tsllm.text.tokenizer import Tokenizer

Text = TypeVar("Text", str, list[int])


class Frame:
    """Found by encoding a probe. `count` is 1 for a text and 2 for a pair."""

    def __init__(self, tokenizer: Tokenizer, count: int) -> None:
        probe = tokenizer.backend.encode("a", "a" if count == 2 else None)
        self._gaps: list[list[int]] = [[] for _ in range(count + 1)]  # before each text, and after the last
        self._cuts_start = tokenizer.config.get("truncation_side") == "left"
        gap = 0
        for token, text in zip(probe.ids, probe.sequence_ids, strict=True):
            if text is None:
                self._gaps[gap].append(token)
            else:
                gap = text + 1
        self.size = sum(map(len, self._gaps))
        self.start = len(self._gaps[0])  # of the first text
        self._second_from_end = probe.type_ids.count(1) - probe.sequence_ids.count(1) if 1 in probe.type_ids else None

    def around(self, texts: Sequence[list[int]]) -> list[int]:
        tokens = list(self._gaps[0])
        for text, gap in zip(texts, self._gaps[1:], strict=True):
            tokens += text + gap
        return tokens

    def second_segment(self, texts: Sequence[list[int]]) -> int:
        """Where a pair's tokens of type 1 start, or 0 if the tokenizer has only one type."""
        return 0 if self._second_from_end is None else self.size + len(texts[0]) - self._second_from_end

    def cut(self, texts: Sequence[list[int]], limit: int) -> list[list[int]]:
        """The texts, cut to at most `limit` tokens with their frame. As in transformers, the longer loses first."""
        room, lengths = max(0, limit - self.size), [len(text) for text in texts]
        if len(texts) == 2 and sum(lengths) > room:
            shorter = min(*lengths, room // 2)
            lengths = [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
        return [self.shortened(text, min(length, room)) for text, length in zip(texts, lengths, strict=True)]

    def shortened(self, text: Text, length: int) -> Text:
        return text[max(0, len(text) - length) :] if self._cuts_start else text[:length]
