"""What the engine asks of a sampler."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tsllm.errors import RequestError, naming_item
from tsllm.runners.base import Logits
from tsllm.sampling.logprobs import Logprob
from tsllm.sampling.rules import TokenRules, constant_bias
from tsllm.sampling.sequence import SampledSequence

_NO_RULES = TokenRules()


class SampleRow(NamedTuple):
    """A row of logits from which a token is to be sampled."""

    row: int
    generation: SampledSequence
    history: "array[int]"  # the tokens before it
    bias: np.ndarray | None = None  # to add to the row first

    @property
    def is_scored(self) -> bool:
        params = self.generation.params
        return params.logprobs is not None or bool(params.logprob_token_ids)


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
    with naming_item(generation.item):
        return SampleRow(row, generation, history, _bias(generation, history, vocab_size, bool(is_short)))


def draft_row(row: int, generation: SampledSequence, history: "array[int]", vocab_size: int, width: int) -> SampleRow:
    """As `sample_row`, for a drafter's logits, which are those of the first `width` tokens. It never raises."""
    try:
        sample = sample_row(row, generation, history, vocab_size)
    except RequestError:  # no token may follow these drafts, which fails the request only if they are accepted
        return SampleRow(row, generation, history, np.full(width, -np.inf, np.float32))
    return sample if sample.bias is None else sample._replace(bias=sample.bias[:width])


def _bias(generation: SampledSequence, history: "array[int]", vocab_size: int, is_short: bool) -> np.ndarray | None:
    """The request's and the model's biases and bans. Rows may share the result, so the caller must not change it."""
    rules, num_prompt_tokens = generation.rules or _NO_RULES, generation.num_prompt_tokens
    completions = rules.phrases.completions(history) if rules.phrases else []
    avoided = rules.avoided(history, num_prompt_tokens)
    forced = None if generation.constraint else rules.forced(len(history), num_prompt_tokens + generation.max_tokens)
    has_lists = rules.bad_words or rules.allowed_token_ids is not None
    has_own = is_short or has_lists or generation.params.logit_bias or generation.constraint
    if not (has_own or completions or avoided or forced is not None):
        return constant_bias(rules.phrases, vocab_size) if rules.phrases or generation.warpers else None

    bias = _request_bias(generation, rules, history, vocab_size, is_short)
    if forced is not None and bias[forced] > -np.inf:
        bias[:], bias[forced] = -np.inf, 0
        return bias
    if rules.phrases:
        bias += constant_bias(rules.phrases, vocab_size)
    for ids, amounts in completions:
        bias[ids] += amounts
    if (has_lists or rules.phrases) and bias.max() == -np.inf:
        raise RequestError(
            "No token may come next: bad_words, allowed_token_ids, min_tokens, the format and the bans of the model's "
            "generation config leave none between them."
        )
    if avoided:
        _ban_unless_last(bias, avoided)
    return bias


def _request_bias(
    generation: SampledSequence, rules: TokenRules, history: "array[int]", vocab_size: int, is_short: bool
) -> np.ndarray:
    bias = np.zeros(vocab_size, np.float32)
    if rules.allowed_token_ids is not None:
        bias[:], bias[rules.allowed_token_ids] = -np.inf, 0
    if logit_bias := generation.params.logit_bias:
        bias[list(logit_bias)] += list(logit_bias.values())
    if words := rules.bad_words:
        for ids, _ in words.single_tokens() + words.completions(history, generation.num_prompt_tokens):
            bias[ids] = -np.inf
    if generation.constraint:
        generation.constraint.mask(bias)
    if is_short and generation.constraint:  # whose format may be complete
        _ban_unless_last(bias, list(generation.stop_token_ids))
    elif is_short:
        bias[list(generation.stop_token_ids)] = -np.inf
    return bias


def _ban_unless_last(bias: np.ndarray, ids: list[int]) -> None:
    before, bias[ids] = bias[ids], -np.inf
    if bias.max() == -np.inf:
        bias[ids] = before


def warp(logits: np.ndarray, sample: SampleRow) -> None:
    """For a row whose generation has warpers, once its bias is added. Such a row always has one."""
    generation = sample.generation
    assert generation.warpers
    generation.warpers.apply(logits, generation.params, sample.history, generation.num_prompt_tokens)
