"""The attention block on a GPU."""

import numpy as np
import torch

from tsllm.models.blocks import Attention, Matrix
from tsllm.models.rope import Rope
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.inputs import slots_name
from tsllm.runners.gpu.kernels.attention import Scoring, attend, chunk_tokens
from tsllm.runners.gpu.kernels.norms import NO_NORM, rms_norm
from tsllm.runners.gpu.kernels.rotary import Heads, rotate_and_cache
from tsllm.runners.gpu.packing import Cut
from tsllm.runners.gpu.parts import WHOLE, Parts
from tsllm.runners.gpu.step import GpuStep, Memory


class Turns:
    """A rope's cosines and signed sines for each dimension of a head."""

    def __init__(self, rope: Rope, size: int, parts: Parts) -> None:
        pairs, self.key = len(rope.frequencies), (rope, size)
        frequencies, scales, axes = np.zeros(size), np.stack([np.ones(size), np.zeros(size)]), np.zeros(size, int)
        for first, sign in ((0, -1), (rope.distance, 1)):
            own = slice(first, first + pairs)
            frequencies[own], scales[0, own], scales[1, own] = rope.frequencies, rope.scale, sign * rope.scale
            axes[own] = rope.axes or 0
        self._frequencies, self._scales = parts.floats(frequencies), parts.floats(scales)
        self._axes = torch.from_numpy(axes).to(parts.gpu.device) if rope.axes else None

    def __call__(self, step: GpuStep) -> torch.Tensor:
        numbers = step.numbers
        positions = numbers["positions"][:, None] if self._axes is None else numbers["axes"].index_select(1, self._axes)
        angles = positions * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self._scales


class AttentionBlock:
    """Ranks divide the heads. Where KV heads are fewer than ranks, several hold each."""

    def __init__(self, block: Attention, parts: Parts) -> None:
        self._block, self._gpu, size, ranks = block, parts.gpu, block.head_dim, parts.share.ranks
        norms = block.query_norm, block.key_norm, block.value_norm
        self._are_wide = [bool(norm and norm.weight.size != size) for norm in norms]  # over all heads at once
        is_even = block.kv_heads % ranks == 0 or ranks % block.kv_heads == 0
        self.share = parts.share_of(block.heads, then=block.out) if is_even and not any(self._are_wide) else WHOLE
        queries, keys = self.share.of(block.heads, size), self.share.of(block.kv_heads, size)

        def cut(matrix: Matrix | None, rows: range) -> Cut | None:
            return Cut(matrix, rows) if matrix else None

        gates = self.share.of(block.heads, block.gate.outputs // block.heads) if block.gate else queries
        self._inputs = parts.projection(
            cut(block.query, queries), cut(block.key, keys), cut(block.value, keys), cut(block.gate, gates)
        )
        self._out = parts.projection(Cut(block.out, columns=queries))
        self._norms = [parts.norm(norm) for norm in norms]
        self._turns = block.rope and Turns(block.rope, size, parts)
        sinks = parts.vector(block.sinks, self.share.of(block.heads))
        table = parts.weights.description.paged_groups.index(block.cache_group)
        window, biases = block.radius + 1 if block.radius else block.window, None
        if bias := block.position_bias:
            biases = parts.floats(bias.by_offset(parts.weights.floats(bias.table))[self.share.of(block.heads)])
        self.scoring = Scoring(block.scale, window, block.softcap, sinks, table, biases)
        self.heads, self.kv_heads = len(queries) // size, len(keys) // size
        self.chunk_tokens = chunk_tokens(parts.gpu, size, self.heads // self.kv_heads)
        shape = self.kv_heads, 2, KV_BLOCK, size
        self.memories = {block.cache: Memory(block.cache_group, shape, parts.gpu.dtype)} if block.key else {}

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        queries, keys, values, gate = self._inputs(x, step.adapted)
        if gate is not None and gate.shape[1] == self.heads:  # one for each head
            gate = gate[:, :, None].expand(-1, -1, self._block.head_dim).flatten(1).contiguous()
        cache = step.caches[self._block.cache]
        attended = self.attend(self.rotate(queries, keys, values, cache, step), cache, gate, step)
        return self._out(attended, step.adapted)[0]

    def rotate(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None, cache: torch.Tensor, step: GpuStep
    ) -> torch.Tensor:
        """Cache the keys and values, and return the queries."""
        block, numbers = self._block, step.numbers
        query, key, value = (
            Heads(rms_norm(rows, norm), NO_NORM) if is_wide else Heads(rows, norm)
            for rows, norm, is_wide in zip(
                (queries, keys, keys if values is None else values), self._norms, self._are_wide, strict=True
            )
        )
        turns = self._turns
        return rotate_and_cache(
            (query, key, value),
            cache,
            numbers["live"],
            numbers[slots_name(block.cache_group)],
            step.once(turns.key, lambda: turns(step)) if turns else None,
            block.rope.distance if block.rope else 0,
            step.once((block.growth, block.growth_period), lambda: self._growth(step)) if block.growth else None,
        )

    def attend(
        self, queries: torch.Tensor, cache: torch.Tensor, gate: torch.Tensor | None, step: GpuStep
    ) -> torch.Tensor:
        horizons = step.numbers["horizons"] if self._block.looks_ahead else None
        if horizons is not None and (radius := self._block.radius):
            numbers = step.numbers
            horizons = step.once(("radius", radius), lambda: numbers["horizons"].minimum(numbers["positions"] + radius))
        queries = queries.unflatten(1, (self.heads, -1))
        return attend(self._gpu, queries, cache, step.tiles, self.scoring, gate, horizons).flatten(1)

    def _growth(self, step: GpuStep) -> torch.Tensor:
        return 1 + self._block.growth * torch.log1p((step.numbers["positions"] // self._block.growth_period).float())
