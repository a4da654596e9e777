"""Logits to tokens, for a whole step in one native call."""

from array import array

import numpy as np

from tsllm.engine.generation import Generation
from tsllm.native.abi import DRAW, check, library
from tsllm.native.runtime import Runtime

_INTS_PER_DRAW = DRAW.size // 4  # the last is the token


class Sampler:
    """A token depends on its logits, the request's seed and options, and the tokens before it; on nothing else.

    So a seeded request gives the same text alone or in a batch, and with speculation or without.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def sample(self, logits: np.ndarray, draws: list[tuple[int, Generation, "array[int]"]]) -> "array[int]":
        """Each draw is a row, its request, and the tokens before it. -1 means that no logit was finite."""
        address, stride, vocab = logits.ctypes.data, logits.strides[0], logits.shape[1]
        packed = array("i")
        for row, generation, history in draws:
            params = generation.params
            packed.frombytes(
                DRAW.pack(
                    address + row * stride,
                    history.buffer_info()[0],
                    generation.seed,
                    generation.num_prompt_tokens,
                    len(history),
                    min(params.top_k or 0, vocab),
                    1.0 if params.temperature is None else params.temperature,
                    1.0 if params.top_p is None else params.top_p,
                    params.min_p or 0.0,
                    params.repetition_penalty or 1.0,
                    params.presence_penalty or 0.0,
                    params.frequency_penalty or 0.0,
                    -1,
                )
            )
        check(library().tsllm_sample(self._runtime.handle, packed.buffer_info()[0], len(draws), vocab))
        return packed[_INTS_PER_DRAW - 1 :: _INTS_PER_DRAW]


def restrict(logits: np.ndarray, generation: Generation, num_output_tokens: int) -> None:
    """Apply the request's biases and bans to one row."""
    params = generation.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += np.fromiter(params.logit_bias.values(), np.float32)
    if num_output_tokens < params.min_tokens:
        logits[list(generation.stop_token_ids)] = -np.inf
    if generation.constraint:
        generation.constraint.mask(logits)
