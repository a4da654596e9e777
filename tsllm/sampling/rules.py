"""Bans and biases that depend only on a sequence's tokens, and so can be computed before its logits."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


class Phrases:
    """Token sequences, each with a bias that applies to its last token once the earlier ones have been generated."""

    def __init__(self, biases: Iterable[tuple[Sequence[int], float]]) -> None:
        by_start: dict[tuple[int, ...], dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for tokens, bias in biases:
            by_start[tuple(tokens[:-1])][tokens[-1]] += bias
        self._by_start = {
            start: (np.array(list(last)), np.array(list(last.values()), np.float32)) for start, last in by_start.items()
        }
        self._lengths: dict[int, set[int]] = defaultdict(set)  # of the starts that end in each token
        for start in filter(None, by_start):
            self._lengths[start[-1]].add(len(start))

    @classmethod
    def banned(cls, phrases: Iterable[Sequence[int]]) -> "Phrases":
        return cls((tokens, -np.inf) for tokens in phrases)

    def single_tokens(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids and biases of the phrases of one token, which always apply."""
        return [self._by_start[()]] if () in self._by_start else []

    def completions(self, history: "array[int]", first: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids and biases of the tokens that would complete a longer phrase, begun at `first` or later."""
        if not (lengths := self._lengths.get(history[-1])):
            return []
        starts = (tuple(history[-length:]) for length in lengths if length <= len(history) - first)
        return [self._by_start[start] for start in starts if start in self._by_start]


@dataclass(frozen=True, eq=False)
class TokenRules:
    """What the generation config asks of every reply, by transformers' definitions, and what one request adds."""

    phrases: Phrases | None = None  # sequence_bias, bad_words_ids and suppress_tokens; they may begin in the prompt
    begin_suppress_tokens: Sequence[int] = ()
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0  # of the prompt's n-grams only
    eos_token_ids: Sequence[int] = ()
    min_new_tokens: int = 0
    min_length: int = 0
    forced_bos_token_id: int | None = None  # after a prompt of one token
    forced_eos_token_id: int | None = None  # as the last token that there is room for
    bad_words: Phrases | None = None  # the request's, which lie within the reply
    allowed_token_ids: np.ndarray | None = None

    def forced(self, length: int, max_length: int) -> int | None:
        """The token that must follow `length` others, if any."""
        if length == max_length - 1 and self.forced_eos_token_id is not None:
            return self.forced_eos_token_id
        return self.forced_bos_token_id if length == 1 else None

    def avoided(self, history: "array[int]", num_prompt_tokens: int) -> list[int]:
        """The tokens that are banned here unless nothing else may come, as where a format must repeat itself."""
        ids: list[int] = []
        if len(history) == num_prompt_tokens + (num_prompt_tokens == 1 and self.forced_bos_token_id is not None):
            ids += self.begin_suppress_tokens
        if len(history) < self.min_length or len(history) < num_prompt_tokens + self.min_new_tokens:
            ids += self.eos_token_ids
        if self.no_repeat_ngram_size:
            ids += _repeats(history, len(history), self.no_repeat_ngram_size)
        if self.encoder_no_repeat_ngram_size:
            ids += _repeats(history, num_prompt_tokens, self.encoder_no_repeat_ngram_size)
        return ids


def _repeats(history: "array[int]", end: int, size: int) -> list[int]:
    """The tokens that would complete an n-gram that the first `end` tokens already have."""
    if size > end:
        return []
    if size == 1:
        return list(set(history[:end]))
    tokens = np.frombuffer(history, np.int32)
    places = np.flatnonzero(tokens[size - 2 : end - 1] == history[-1]) + (size - 1)  # of each n-gram's last token
    for back in range(2, size if len(places) else 0):
        if not len(places := places[tokens[places - back] == tokens[-back]]):
            break
    return list(set(tokens[places].tolist()))
