"""transformers' less common logits processors, which depend on the logits and are in no sampling kernel.

They apply between and after the usual penalties and filters. So a row that needs one is processed entirely here, on the
host, and its sampler only draws from the result.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tsllm.sampling.logprobs import log_softmax
from tsllm.sampling.params import SamplingParams

_TOP_H_TOKENS = 100  # as in transformers
_MOST_GROWTH = 50.0  # the log of a factor that outweighs any logit, and still fits in float32


@dataclass(frozen=True)
class Warpers:
    """Each has the name and the meaning that it has in a generation config. typical_p is in SamplingParams."""

    encoder_repetition_penalty: float | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    top_h: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    eos_token_ids: Sequence[int] = ()

    def affect(self, params: SamplingParams) -> bool:
        filters = self.top_h or self.epsilon_cutoff or self.eta_cutoff or params.typical_p not in (None, 1)
        penalties = self.encoder_repetition_penalty or self.exponential_decay_length_penalty
        return bool(penalties or (filters and not params.is_greedy))

    def apply(self, logits: np.ndarray, params: SamplingParams, history: "array[int]", num_prompt_tokens: int) -> None:
        """Change a row that has its bias into one to draw from at a temperature of 1, or greedily."""
        self._penalize(logits, params, np.array(history), num_prompt_tokens)
        ids = np.flatnonzero(logits > -np.inf)
        if params.is_greedy or not len(ids) or logits[ids].max() == np.inf:
            return
        temperature, top_k, top_p, min_p = params.filters
        if len(ids) > (count := int(max(top_k, _TOP_H_TOKENS if self.top_h else 0))):
            ids = ids[logits[ids] >= np.partition(logits[ids], -count)[-count]]
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        scores = (logits[ids].astype(np.float64) - logits[ids[0]]) / temperature
        kept = self._kept(scores, int(top_k), top_p, min_p, 1 if params.typical_p is None else params.typical_p)
        logits[:] = -np.inf
        logits[ids[kept]] = scores[kept]

    def _penalize(self, logits: np.ndarray, params: SamplingParams, tokens: np.ndarray, num_prompt_tokens: int) -> None:
        if self.encoder_repetition_penalty:
            _weaken(logits, tokens[:num_prompt_tokens], 1 / self.encoder_repetition_penalty)
        _weaken(logits, tokens, params.repetition_penalty or 1)
        written, counts = np.unique(tokens[num_prompt_tokens:], return_counts=True)
        logits[written] -= counts * (params.frequency_penalty or 0) + (params.presence_penalty or 0)
        start, factor = self.exponential_decay_length_penalty or (0, 1)
        if (steps := len(tokens) - num_prompt_tokens - start) > 0:
            # A draft model may have fewer tokens.
            ends = [token for token in self.eos_token_ids if token < len(logits) and np.isfinite(logits[token])]
            logits[ends] += np.abs(logits[ends]) * math.expm1(min(steps * math.log(factor), _MOST_GROWTH))

    def _kept(self, scores: np.ndarray, top_k: int, top_p: float, min_p: float, typical_p: float) -> np.ndarray:
        """The places of the scores that pass each filter in turn. The scores fall, and start at 0."""
        if self.top_h:
            logprobs = log_softmax(scores[:_TOP_H_TOKENS])
            entropies = np.cumsum(-np.exp(logprobs) * logprobs)
            scores = scores[: max(1, (entropies <= entropies[-1] * self.top_h).sum())]
        scores = scores[scores >= scores[:top_k][-1]]
        if top_p < 1:
            scores = scores[: 1 + np.searchsorted(np.cumsum(np.exp(log_softmax(scores))), top_p)]
        kept = np.flatnonzero(np.exp(scores) >= min_p)
        if typical_p < 1:
            logprobs = log_softmax(scores[kept])
            distances = np.abs(logprobs + _entropy(logprobs))
            order = np.argsort(distances)
            last = min(int(np.searchsorted(np.cumsum(np.exp(logprobs[order])), typical_p)), len(order) - 1)
            kept = kept[distances <= distances[order[last]]]
        if self.epsilon_cutoff:
            kept = kept[_at_least(log_softmax(scores[kept]), self.epsilon_cutoff)]
        if eta := self.eta_cutoff:
            logprobs = log_softmax(scores[kept])
            kept = kept[_at_least(logprobs, min(eta, math.sqrt(eta) * math.exp(-_entropy(logprobs))))]
        return kept


def _weaken(logits: np.ndarray, tokens: np.ndarray, penalty: float) -> None:
    values = logits[tokens]
    logits[tokens] = np.where(values > 0, values / penalty, values * penalty)


def _entropy(logprobs: np.ndarray) -> float:
    return float(-(np.exp(logprobs) * logprobs).sum())


def _at_least(logprobs: np.ndarray, probability: float) -> np.ndarray:
    """The best passes in any case."""
    return np.asarray(logprobs >= min(math.log(probability), logprobs[0]))
