"""What a sampler knows of a request."""

import itertools
import secrets
from collections.abc import Sequence as Listed
from typing import Any, Protocol

import numpy as np

from tsllm.errors import RequestError
from tsllm.sampling.bias import Bias, StandingBias
from tsllm.sampling.params import SamplingParams
from tsllm.sampling.rules import TokenRules
from tsllm.sampling.warpers import Warpers
from tsllm.scheduling.sequence import Sequence

_GREEDY, _UNFILTERED = SamplingParams(temperature=0), SamplingParams()
_NUMBERS = itertools.count()


class Masker(Protocol):
    """Computes the masks of many constraints at once."""

    def masks(self, constraints: Listed[Any], vocab_size: int) -> Listed[np.ndarray | RequestError | None]:
        """For each, the mask of the tokens that may come next; None if all may; or the error that fails its request."""
        ...


class Constraint(Protocol):
    """Limits which token may come next."""

    @property
    def masker(self) -> Masker: ...

    def advance(self, token_id: int) -> bool:
        """Return True once nothing may follow. Raise RequestError to fail the request."""
        ...


class SampledSequence(Sequence):
    """A prompt, the tokens sampled after it, and all that decides the next one."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        stop_token_ids: frozenset[int],
        constraint: Constraint | None,
        rules: TokenRules | None,
        warpers: Warpers | None,
    ) -> None:
        scored = params.prompt_logprobs is not None
        super().__init__(prompt, min(params.prompt_logprobs_from, len(prompt)) - 1 if scored else None)
        self.num_prompt_tokens = len(prompt)
        self.params = params
        self.max_tokens = max_tokens
        self.stop_token_ids = stop_token_ids
        self.constraint = constraint
        self.next_mask: Bias | RequestError | None = None  # the constraint's, if it was computed ahead in a batch
        self.rules, self.warpers = rules, warpers
        # The request's own, and that with the model's. They are made for its first token.
        self.standing_biases: tuple[StandingBias, StandingBias] | None = None
        self.number = next(_NUMBERS)  # by which a sampler remembers it without keeping it alive
        # The penalties and filters that are the sampler's to apply. Warpers leave it none.
        self.draw_params = params if warpers is None else _GREEDY if params.is_greedy else _UNFILTERED
        self.has_penalties = self.draw_params.has_penalties
        self.is_scored = params.logprobs is not None or bool(params.logprob_token_ids)
        self.item: str | None = None  # its place in the request's list, for its errors
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens
