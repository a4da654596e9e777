"""Logits to tokens, for a whole step in one native call."""

from array import array
from collections.abc import Sequence

import numpy as np

from tsllm.native.abi import SAMPLE_ROW, check, library
from tsllm.native.runtime import Runtime
from tsllm.runners.base import Logits
from tsllm.sampling.base import PromptRow, SampleRow, warp
from tsllm.sampling.logprobs import Logprob, log_softmax, prompt_report, report

_INTS_PER_ROW = SAMPLE_ROW.size // 4  # the last is the token


class NativeSampler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def choose(
        self, logits: Logits, sample_rows: list[SampleRow], scores: list[PromptRow]
    ) -> tuple[Sequence[int], dict[int, Logprob]]:
        logits = np.asarray(logits, np.float32)
        reports = {
            row: prompt_report(logits[row], token, generation.params.prompt_logprobs or 0)
            for row, generation, token in scores
        }
        raw = {sample.row: log_softmax(logits[sample.row]) for sample in sample_rows if sample.generation.is_scored}
        for sample in sample_rows:
            if sample.bias is not None:
                sample.bias.add_to(logits[sample.row])
                if sample.generation.warpers:
                    warp(logits[sample.row], sample)
        tokens = self.sample(logits, sample_rows)
        for (row, generation, _, _), token in zip(sample_rows, tokens, strict=True) if raw else ():
            if row in raw:
                reports[row] = report(
                    raw[row], token, generation.params.logprobs or 0, generation.params.logprob_token_ids
                )
        return tokens, reports

    def sample(self, logits: np.ndarray, sample_rows: list[SampleRow]) -> "array[int]":
        address, stride, vocab = logits.ctypes.data, logits.strides[0], logits.shape[1]
        packed = array("i")
        for row, generation, history, _ in sample_rows:
            params = generation.draw_params
            packed.frombytes(
                SAMPLE_ROW.pack(
                    address + row * stride,
                    history.buffer_info()[0],
                    generation.seed,
                    generation.num_prompt_tokens,
                    len(history),
                    min(params.top_k or 0, vocab),
                    1.0 if params.temperature is None else params.temperature,
                    1.0 if params.top_p is None else params.top_p,
                    params.min_p or 0.0,
                    *params.penalties,
                    -1,
                )
            )
        check(library().tsllm_sample(self._runtime.handle, packed.buffer_info()[0], len(sample_rows), vocab))
        return packed[_INTS_PER_ROW - 1 :: _INTS_PER_ROW]
