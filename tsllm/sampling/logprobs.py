"""Log-probabilities, for the requests that ask."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FLOOR = -9999.0  # stands for minus infinity, which JSON lacks, as in OpenAI's API


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    top: dict[int, float]  # the alternatives that were asked for
    rank: int | None = None  # of a prompt's token: how many tokens are at least as likely

    def with_top(self, count: int) -> "Logprob":
        """With only its first so many alternatives."""
        return self if len(self.top) <= count else self._replace(top=dict(itertools.islice(self.top.items(), count)))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return np.asarray(np.fmax(shifted, FLOOR, out=shifted))


def prompt_report(logits: np.ndarray, token_id: int, count: int) -> Logprob:
    rank = int(np.count_nonzero(logits >= logits[token_id]))
    return report(log_softmax(logits), token_id, count)._replace(rank=rank)


def report(logprobs: np.ndarray, token_id: int, count: int, listed: Sequence[int] = ()) -> Logprob:
    """With the listed alternatives, or else the `count` likeliest, best first."""
    if not listed and count:
        count = min(count, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist()
        listed = sorted(best, key=lambda i: (-logprobs[i], i))
    return Logprob(token_id, float(logprobs[token_id]), {i: float(logprobs[i]) for i in listed})
