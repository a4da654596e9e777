"""Joins all that biases or bans a request's next token: its options, its constraint and the model's rules."""

import functools
from array import array

import numpy as np

from tsllm.errors import RequestError
from tsllm.sampling.bias import NO_BIAS, Bias, StandingBias, both, mask_of, summed
from tsllm.sampling.masks import take_mask
from tsllm.sampling.rules import Phrases, TokenRules
from tsllm.sampling.sequence import SampledSequence

_NO_RULES = TokenRules()


def row_bias(generation: SampledSequence, history: "array[int]", vocab_size: int, is_short: bool) -> Bias:
    """NO_BIAS if there is none. `is_short` says that min_tokens is not reached."""
    rules, constraint = generation.rules, generation.constraint
    constrained = take_mask(generation, vocab_size) if constraint else NO_BIAS
    if not (rules or is_short or generation.params.logit_bias):
        return constrained
    if generation.standing_biases is None:
        generation.standing_biases = _standing_biases(generation, vocab_size)
    (own, whole), mask, num_prompt_tokens = (
        generation.standing_biases,
        constrained.allowed,
        generation.num_prompt_tokens,
    )
    entries, banned = whole.bias.entries, []

    if rules and rules.bad_words:
        for ids, _ in rules.bad_words.completions(history, num_prompt_tokens):
            banned += ids.tolist()
    # A constraint's format may be complete before min_tokens.
    if is_short and (not constraint or own.leaves_any(mask, [*banned, *generation.stop_token_ids])):
        banned += generation.stop_token_ids
    if rules:
        forced = None if constraint else rules.forced(len(history), num_prompt_tokens + generation.max_tokens)
        if forced is not None and own.allows(forced) and forced not in banned:
            return Bias(mask_of([forced], vocab_size))
        if rules.phrases and (completions := rules.phrases.completions(history)):
            entries = summed(entries, completions)
            for ids, amounts in completions:
                banned += ids[amounts == -np.inf].tolist()
        has_lists = rules.phrases or rules.bad_words or rules.allowed_token_ids is not None
        if has_lists and not whole.leaves_any(mask, banned):
            raise RequestError(
                "No token may come next: bad_words, allowed_token_ids, min_tokens, the format and the bans of the "
                "model's generation config leave none between them."
            )
        if (avoided := rules.avoided(history, num_prompt_tokens)) and whole.leaves_any(mask, banned + avoided):
            banned += avoided
    if banned or mask is not None or entries is not whole.bias.entries:
        return Bias(both(mask, whole.bias.allowed), entries, banned)
    return whole.bias


def _standing_biases(generation: SampledSequence, vocab_size: int) -> tuple[StandingBias, StandingBias]:
    rules, logit_bias = generation.rules or _NO_RULES, generation.params.logit_bias
    if not (logit_bias or rules.bad_words or rules.allowed_token_ids is not None):
        return _of_model(None, vocab_size), _of_model(rules.phrases, vocab_size)
    amounts = [(np.array(list(logit_bias)), np.array(list(logit_bias.values()), np.float32))] if logit_bias else []
    amounts += rules.bad_words.single_tokens() if rules.bad_words else []
    own = StandingBias.of(vocab_size, rules.allowed_token_ids, amounts)
    return own, own.plus(rules.phrases.single_tokens()) if rules.phrases else own


@functools.lru_cache(4)
def _of_model(phrases: Phrases | None, vocab_size: int) -> StandingBias:
    """Requests that add nothing of their own share it, so a step sends it to a GPU once."""
    return StandingBias.of(vocab_size, None, phrases.single_tokens() if phrases else ())
