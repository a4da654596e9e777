"""What the engine asks of a sampler."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tsllm.errors import RequestError, naming_item
from tsllm.runners.base import Logits
from tsllm.sampling.bias import NO_BIAS, Bias, mask_of
from tsllm.sampling.logprobs import Logprob
from tsllm.sampling.row_bias import row_bias
from tsllm.sampling.sequence import SampledSequence


class SampleRow(NamedTuple):
    """A row of logits from which a token is to be sampled."""

    row: int
    generation: SampledSequence
    history: "array[int]"  # the tokens before it: the generation's, and then any draft tokens
    bias: Bias | None = None  # to add to the row first


class PromptRow(NamedTuple):
    """A row of logits that predicts a prompt token, whose log-probability is wanted."""

    row: int
    generation: SampledSequence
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


class PendingTokens(NamedTuple):
    """The tokens of a step that a device is still choosing."""

    tokens: Any  # on the device, one for each sample row
    collect: Callable[[], tuple[Sequence[int], dict[int, Logprob]]]  # waits, and gives what `choose` would


class QueuingSampler(Sampler, Protocol):
    """A sampler that need not wait for its device."""

    def start(self, logits: Logits, sample_rows: list[SampleRow], scores: list[PromptRow]) -> PendingTokens: ...


def sample_row(row: int, generation: SampledSequence, history: "array[int]", vocab_size: int) -> SampleRow:
    """`history` is the generation's tokens, and then any draft tokens that come before this one.

    Raises RequestError if no token may come.
    """
    params = generation.params
    is_short = params.min_tokens and len(history) - generation.num_prompt_tokens < params.min_tokens
    if not (is_short or params.logit_bias or generation.constraint or generation.rules or generation.warpers):
        return SampleRow(row, generation, history)
    try:
        bias = row_bias(generation, history, vocab_size, bool(is_short))
    except RequestError:
        with naming_item(generation.item):  # entering it for every row would cost more than most biases do
            raise
    return SampleRow(row, generation, history, None if bias is NO_BIAS and not generation.warpers else bias)


def draft_row(row: int, generation: SampledSequence, history: "array[int]", vocab_size: int, width: int) -> SampleRow:
    """As `sample_row`, for a drafter's logits, which are those of the first `width` tokens. It never raises."""
    try:
        sample = sample_row(row, generation, history, vocab_size)
    except RequestError:  # no token may follow these drafts, which fails the request only if they are accepted
        return SampleRow(row, generation, history, Bias(mask_of([], width)))
    return sample if sample.bias is None or width == vocab_size else sample._replace(bias=sample.bias.narrowed(width))


def warp(logits: np.ndarray, sample: SampleRow) -> None:
    """For a row whose generation has warpers, once its bias is added. Such a row always has one."""
    generation = sample.generation
    assert generation.warpers
    generation.warpers.apply(logits, generation.params, sample.history, generation.num_prompt_tokens)
