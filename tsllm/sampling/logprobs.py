"""Log-probabilities, for the requests that ask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FLOOR = -9999.0  # stands for minus infinity, which JSON lacks, as in OpenAI's API


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    top: dict[int, float]  # the alternatives that were asked for


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return np.asarray(np.fmax(shifted, FLOOR, out=shifted))


def report(logprobs: np.ndarray, token_id: int, count: int, listed: Sequence[int] = ()) -> Logprob:
    """With the listed alternatives, or else the `count` likeliest, best first."""
    if not listed and count:
        count = min(count, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist()
        listed = sorted(best, key=lambda i: (-logprobs[i], i))
    return Logprob(token_id, float(logprobs[token_id]), {i: float(logprobs[i]) for i in listed})
