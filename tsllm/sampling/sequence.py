"""What a sampler knows of a request."""

import secrets
from typing import Protocol

import numpy as np

from tsllm.sampling.params import SamplingParams
from tsllm.sampling.rules import TokenRules
from tsllm.sampling.warpers import Warpers
from tsllm.scheduling.sequence import Sequence

_GREEDY, _UNFILTERED = SamplingParams(temperature=0), SamplingParams()


class Constraint(Protocol):
    """Limits which token may come next. Its methods raise RequestError to fail the request."""

    def mask(self, logits: np.ndarray) -> None: ...

    def advance(self, token_id: int) -> bool:
        """Return True once nothing may follow."""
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
        self.rules, self.warpers = rules, warpers
        # The penalties and filters that are the sampler's to apply. Warpers leave it none.
        self.draw_params = params if warpers is None else _GREEDY if params.is_greedy else _UNFILTERED
        self.item: str | None = None  # its place in the request's list, for its errors
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens
