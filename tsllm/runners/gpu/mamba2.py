"""Mamba-2 on a GPU."""

import numpy as np
import torch

from tsllm.models.blocks import Mamba2
from tsllm.runners.gpu.filter import LoadedFilter
from tsllm.runners.gpu.kernels.mamba2 import gated_norm, selective_scan
from tsllm.runners.gpu.kernels.norms import LoadedNorm
from tsllm.runners.gpu.packing import Cut
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.step import GpuStep, Memory
from tsllm.scheduling.cache_specs import STATE


class Mamba2Block:
    """Each rank holds whole groups, because the norm spans a group."""

    def __init__(self, block: Mamba2, parts: Parts) -> None:
        share = self.share = parts.share_of(block.groups, then=block.out)
        heads, channels = share.of(block.heads), share.of(block.heads, block.head_dim)
        b = block.channels + np.array(share.of(block.groups, block.state_dim))
        xbc = np.concatenate([channels, b, b + block.groups * block.state_dim])
        self._inputs = parts.projection(Cut(block.gate, channels), Cut(block.xbc, xbc), Cut(block.step, heads))
        self._filter = LoadedFilter(block.filter, xbc, parts)
        self._out = parts.projection(Cut(block.out, columns=channels))
        rates = parts.floats(np.exp(parts.weights.floats(block.log_rate))[heads])
        self._of_heads = rates, parts.vector(block.step_bias, heads), parts.vector(block.skip, heads)
        self._step_limits, self._groups = (block.min_step, block.max_step), len(share.of(block.groups))
        self._norm = LoadedNorm(parts.vector(block.out_norm.weight, channels), float(block.out_norm.eps))
        state = Memory(STATE, (len(heads), block.head_dim, block.state_dim), torch.float32)
        self.memories = self._filter.memories | {self: state}

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        gate, xbc, steps = self._inputs(x, step.adapted)
        filtered = self._filter(xbc, step)
        out = selective_scan(filtered, steps, self._of_heads, self._step_limits, step.caches[self], step.recurrence)
        return self._out(gated_norm(out, gate, self._norm, self._groups), step.adapted)[0]
