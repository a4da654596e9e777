"""What the engine asks of a runner."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from tsllm.scheduling.cache_specs import CacheSpec
from tsllm.scheduling.sequence import Span

Logits = Any  # [rows, vocab_size]: float32 in numpy for the native sampler, and otherwise a torch tensor
CacheSizes = Counter[str]  # how many blocks each cache group has, by its name


class RunnerOutput(NamedTuple):
    """A row for each token whose span asked for one, in the order of the spans."""

    logits: Logits = None  # None from a model without a head
    hidden_states: Any = (
        None  # [rows, hidden], float32 in numpy; from a model without a head, or for a PredictionRunner
    )


@dataclass(frozen=True)
class Footprint:
    """The memory that a model needs on one runner."""

    weight_bytes: int
    working_bytes: int
    groups: tuple[CacheSpec, ...]  # the first keeps every position
    block_size: int  # tokens
    max_positions: int

    def blocks_held(self, tokens: int) -> CacheSizes:
        """By one sequence of this length."""
        token_blocks = -(-tokens // self.block_size)
        return CacheSizes({spec.name: spec.blocks_held(token_blocks) for spec in self.groups})

    def bytes_of(self, caches: CacheSizes) -> int:
        return sum(caches[spec.name] * spec.block_bytes for spec in self.groups)

    def cache_bytes(self, tokens: int) -> int:
        """What one sequence of this length holds."""
        return self.bytes_of(self.blocks_held(tokens))

    @property
    def block_bytes(self) -> int:
        """Of the layers that keep every position."""
        return self.groups[0].block_bytes

    def with_block_bytes(self, nbytes: int) -> "Footprint":
        return replace(self, groups=(replace(self.groups[0], block_bytes=nbytes), *self.groups[1:]))


class Runner(Protocol):
    """Computes steps. It owns the weights and the caches, and the scheduler says where in them everything goes."""

    vocab_size: int

    def run(self, spans: list[Span]) -> RunnerOutput:
        """Compute the spans, and return the rows that they ask for.

        Each layer must cache the keys and values of every span before it attends for any, because a span
        may read blocks that another fills in the same step. The result is the caller's, to change too,
        until the next call.
        """
        ...


class PredictionRunner(Protocol):
    """Computes a prediction head, in the blocks that the sequences have in the model's caches."""

    # Whether it keeps keys and values of its own. The model's runner then gives the hidden states of all of a step's
    # tokens, and otherwise only of those that get logits.
    has_cache: bool

    def run(self, spans: list[Span], hidden_states: Any) -> RunnerOutput:
        """Each row pairs the hidden state at a position with the token after that position, which its span holds.

        The logits are for the token after that one, and the hidden states are those to draft on from.
        """
        ...


class QueuingRunner(Runner, Protocol):
    """A runner whose device works through a queue, in order, while the host goes on."""

    def start(self, spans: list[Span], sampled: Any) -> RunnerOutput:
        """Queue a step, and read nothing of the spans afterwards. The logits are the caller's to keep.

        A token of -1 - i stands for sampled[i], which is on the device and may not have been computed yet.
        """
        ...
