"""Runs a described model on the CPU, with one call into C++ for each step."""

import numpy as np

from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import STRIP, round_up
from tsllm.native.runtime import Runtime
from tsllm.runners.base import CacheSizes
from tsllm.runners.cpu.program import Program
from tsllm.runners.cpu.step import NativeStep
from tsllm.scheduling.sequence import Span


class CpuRunner:
    """The native runner. Making one reads the weights."""

    def __init__(
        self,
        weights: DescribedWeights,
        runtime: Runtime,
        *,
        kv_format: str,
        caches: CacheSizes,
        max_tokens: int,
        max_logits: int,
    ) -> None:
        self.vocab_size = weights.vocab_size
        self.runtime = runtime
        self._program = Program(weights, runtime, kv_format, caches, max_tokens)
        self._logits = np.empty((max_logits, round_up(self.vocab_size, STRIP)), np.float32)
        self._logits_address = self._logits.ctypes.data

    def run(self, spans: list[Span]) -> np.ndarray:
        step = NativeStep(spans, self._logits_address, len(self._logits))
        self._program.model.forward(step.fields)
        return self._logits[: step.num_logits, : self.vocab_size]
