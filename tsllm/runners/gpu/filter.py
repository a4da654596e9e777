"""The causal filter that each recurrent block begins with."""

from collections.abc import Hashable

import numpy as np
import torch

from tsllm.models.blocks import Filter
from tsllm.runners.gpu.kernels.recurrent import causal_filter
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.step import GpuStep, Memory
from tsllm.scheduling.cache_specs import STATE


class LoadedFilter:
    """`own` are this rank's channels."""

    def __init__(self, part: Filter, own: np.ndarray | range, parts: Parts) -> None:
        self._taps = parts.floats(parts.weights.floats(part.taps).reshape(-1, part.width)[own].T)
        self._bias = parts.vector(part.bias, own)
        self.memories: dict[Hashable, Memory] = {self: Memory(STATE, (max(1, part.width - 1), len(own)), torch.float32)}

    def __call__(
        self, x: torch.Tensor, step: GpuStep, gates: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> torch.Tensor:
        return causal_filter(x, self._taps, self._bias, step.caches[self], step.recurrence, gates)
