"""What the engine asks of a runner."""

from dataclasses import dataclass
from typing import Any, Protocol

from tsllm.scheduling.sequence import Span

Logits = Any  # [rows, vocab_size]: float32 in numpy for the native sampler, and otherwise a torch tensor
# A model without a head gives hidden states in their place, always in numpy.


@dataclass(frozen=True)
class Footprint:
    """The memory that a model needs on one runner."""

    weight_bytes: int
    working_bytes: int
    block_bytes: int  # of the layers that remember all positions
    block_size: int  # tokens
    max_positions: int
    window_block_bytes: int = 0  # of the layers with a sliding window
    window_blocks: int = 0  # the most of those that one sequence holds: its window, and a step's tokens
    state_bytes: int = 0  # of the recurrent layers, for one sequence

    def cache_bytes(self, tokens: int) -> int:
        """What one sequence of this length holds."""
        blocks = -(-tokens // self.block_size)
        windows = min(blocks, self.window_blocks) * self.window_block_bytes
        return blocks * self.block_bytes + windows + (self.state_bytes if tokens else 0)


@dataclass(frozen=True)
class CacheSizes:
    """A count for each cache group."""

    blocks: int
    window_blocks: int = 0
    states: int = 0

    def nbytes(self, size: Footprint) -> int:
        windows = self.window_blocks * size.window_block_bytes
        return self.blocks * size.block_bytes + windows + self.states * size.state_bytes


class Runner(Protocol):
    """Computes steps. It owns the weights and the caches, and the scheduler says where in them everything goes."""

    vocab_size: int

    def run(self, spans: list[Span]) -> Logits:
        """Compute the spans, and return the logits that they ask for, in order.

        Each layer must cache the keys and values of every span before it attends for any, because a span
        may read blocks that another fills in the same step. The result is the caller's, to change too,
        until the next call.
        """
        ...


class QueuingRunner(Runner, Protocol):
    """A runner whose device works through a queue, in order, while the host goes on."""

    def start(self, spans: list[Span], sampled: Any) -> Logits:
        """Queue a step, and read nothing of the spans afterwards. The logits are the caller's to keep.

        A token of -1 - i stands for sampled[i], which is on the device and may not have been computed yet.
        """
        ...
