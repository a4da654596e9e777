"""A causal filter whose taps are worked out at load. With taps of 0 and 1, it recalls what earlier tokens had."""

from collections.abc import Hashable

import numpy as np
import torch

from tsllm.runners.gpu.kernels.recurrent import causal_filter
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.step import GpuStep, Memory
from tsllm.scheduling.cache_specs import STATE


class FixedFilter:
    """`taps` is [width, channels], oldest first."""

    def __init__(self, taps: np.ndarray, parts: Parts, *, silu: bool = False) -> None:
        (width, channels), self._taps = taps.shape, parts.floats(taps)
        ones = None if silu else parts.floats(np.ones(channels)).expand(2, -1)  # with a stride of 0, for any row
        self._gates = None if ones is None else (ones, ones)  # gates take the place of the kernel's SiLU
        self.memories: dict[Hashable, Memory] = {self: Memory(STATE, (max(1, width - 1), channels), torch.float32)}

    def __call__(self, x: torch.Tensor, step: GpuStep) -> torch.Tensor:
        return causal_filter(x, self._taps, None, step.caches[self], step.recurrence, self._gates)
