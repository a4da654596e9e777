"""What the engine asks of a runner."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tsllm.scheduling.sequence import Span


@dataclass(frozen=True)
class Footprint:
    """A model's needs, known before its weights are read."""

    weight_bytes: int
    working_bytes: int
    block_bytes: int
    block_size: int  # tokens
    max_positions: int


class Runner(Protocol):
    vocab_size: int

    def run(self, spans: list[Span]) -> np.ndarray:
        """Compute the spans, and return the logits that they ask for: float32 [rows, vocab_size], in order.

        Each layer must cache the keys and values of every span before it attends for any, because a span
        may read blocks that another fills in the same step. The result is the caller's, to change too,
        until the next call.
        """
        ...
