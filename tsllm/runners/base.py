"""What the engine asks of a runner."""

from dataclasses import dataclass
from typing import Any, Protocol

from tsllm.scheduling.sequence import Span

Logits = Any  # [rows, vocab_size]: float32 in numpy for the native sampler, and otherwise a torch tensor


@dataclass(frozen=True)
class Footprint:
    """A model's needs."""

    weight_bytes: int
    working_bytes: int
    block_bytes: int
    block_size: int  # tokens
    max_positions: int


class Runner(Protocol):
    vocab_size: int

    def run(self, spans: list[Span]) -> Logits:
        """Compute the spans, and return the logits that they ask for, in order.

        Each layer must cache the keys and values of every span before it attends for any, because a span
        may read blocks that another fills in the same step. The result is the caller's, to change too,
        until the next call.
        """
        ...
