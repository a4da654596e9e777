"""What the engine asks of a sampler."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tsllm.runners.base import Logits
from tsllm.sampling.logprobs import Logprob

if TYPE_CHECKING:
    from tsllm.engine.generation import Generation


class SampleRow(NamedTuple):
    """A row of logits from which a token is to be sampled."""

    row: int
    generation: "Generation"
    history: "array[int]"  # the tokens before it
    bias: np.ndarray | None = None  # to add to the row first

    @property
    def is_scored(self) -> bool:
        params = self.generation.params
        return params.logprobs is not None or bool(params.logprob_token_ids)


class PromptRow(NamedTuple):
    """A row of logits that predicts a prompt token, whose log-probability is wanted."""

    row: int
    generation: "Generation"
    token: int


class Sampler(Protocol):
    """Chooses the tokens of one step."""

    def choose(
        self, logits: Logits, sample_rows: list[SampleRow], scores: list[PromptRow]
    ) -> tuple[Sequence[int], dict[int, Logprob]]:
        """A token for each sample row, or -1 where no logit is finite; and by row, the wanted log-probabilities.

        A token depends on its logits, the request's seed and options, and the tokens before it; on nothing else.
        So a seeded request gives the same text alone or in a batch, and with speculation or without.
        """
        ...


class Choice(NamedTuple):
    """The tokens of a step that a device is still choosing."""

    tokens: Any  # on the device, one for each sample row
    collect: Callable[[], tuple[Sequence[int], dict[int, Logprob]]]  # waits, and gives what `choose` would


class QueuingSampler(Sampler, Protocol):
    """A sampler that need not wait for its device."""

    def start(self, logits: Logits, sample_rows: list[SampleRow], scores: list[PromptRow]) -> Choice: ...


def sample_row(row: int, generation: "Generation", history: "array[int]", vocab_size: int) -> SampleRow:
    """`history` is the generation's tokens, and then any draft tokens that come before this one."""
    bias = bias_for(generation, len(history) - generation.num_prompt_tokens, vocab_size)
    return SampleRow(row, generation, history, bias)


def bias_for(generation: "Generation", num_output_tokens: int, vocab_size: int) -> np.ndarray | None:
    """The request's biases and bans. The caller must not change them."""
    params = generation.params
    if not (params.logit_bias or num_output_tokens < params.min_tokens or generation.constraint):
        return _bans(tuple(generation.suppressed_ids), vocab_size) if generation.suppressed_ids else None
    bias = np.zeros(vocab_size, np.float32)
    bias[list(params.logit_bias)] = list(params.logit_bias.values())
    bias[generation.suppressed_ids] = -np.inf
    if generation.constraint:
        generation.constraint.mask(bias)
    if num_output_tokens < params.min_tokens:
        ends = list(generation.stop_token_ids)
        before, bias[ends] = bias[ends], -np.inf
        if generation.constraint and np.isneginf(bias).all():  # the format is complete
            bias[ends] = before
    return bias


@functools.lru_cache(4)
def _bans(token_ids: tuple[int, ...], vocab_size: int) -> np.ndarray:
    """A model's own bans are in every row of every step."""
    bias = np.zeros(vocab_size, np.float32)
    bias[list(token_ids)] = -np.inf
    return bias
