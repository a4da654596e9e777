"""The latent attention block on a GPU. As on a CPU, the up projections are absorbed, and no key is ever expanded."""

import numpy as np
import torch

from tsllm.models.blocks import HeadMatrices, LatentAttention
from tsllm.models.weights import select_rows
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.attention import Turns
from tsllm.runners.gpu.inputs import slots_name
from tsllm.runners.gpu.kernels.latent_attention import (
    adapt_heads,
    attend_latents,
    most_queries,
    rotate_and_cache_latents,
    single_queries,
)
from tsllm.runners.gpu.kernels.norms import rms_norm
from tsllm.runners.gpu.packing import Cut
from tsllm.runners.gpu.parts import Parts, Shard
from tsllm.runners.gpu.step import GpuStep, Memory


def _as_floats(matrix: HeadMatrices, parts: Parts) -> np.ndarray:
    weight, inputs = parts.weights.slot(matrix.weight).matrices, matrix.layout.inputs
    floats = np.empty((matrix.outputs, inputs), np.float32)
    for start, values, scales in weight.rows(parts.runtime):
        stop = start + len(values)
        wide = weight.tensor.read_floats(start, stop) if scales is None else weight.widen(values, scales, inputs)
        first, own = select_rows(matrix.rows, start, wide)
        floats[first : first + len(own)] = own
    return floats


class HeadProducts:
    """One batched product for all heads. Its weights are in the GPU's dtype, since scales run along one side only."""

    def __init__(self, matrix: HeadMatrices, share: Shard, parts: Parts) -> None:
        self._gpu, self._transposed, size = parts.gpu, matrix.transposed, matrix.outputs // matrix.heads
        rows = share.of(matrix.heads, size)
        own = torch.from_numpy(_as_floats(matrix, parts)[rows.start : rows.stop])
        values = own.to(parts.gpu.device, parts.gpu.dtype, copy=True).unflatten(0, (-1, size))
        self._values = values if matrix.transposed else values.transpose(1, 2)  # [heads, inputs, outputs]
        parts.nbytes += values.nbytes
        self._adapters = parts.adaptable_product([Cut(matrix, rows)])

    def __call__(self, x: torch.Tensor, adapted: torch.Tensor | None) -> torch.Tensor:
        """From and to [tokens, heads, size]."""
        out = self._gpu.empty(*x.shape[:2], self._values.shape[2])
        torch.bmm(x.transpose(0, 1), self._values, out=out.transpose(0, 1))
        if adapted is not None and (factors := self._adapters.factors):
            adapt_heads(factors, x, out, adapted, transposed=self._transposed)
        return out


class LatentAttentionBlock:
    """Ranks divide the heads, and each caches all the latents."""

    def __init__(self, block: LatentAttention, parts: Parts) -> None:
        self._block, self._gpu = block, parts.gpu
        share = self.share = parts.share_of(block.heads, then=block.out)
        self.heads = len(share.of(block.heads))
        query = Cut(block.query, share.of(block.heads, block.nope_dim + block.rope_dim))
        self._inputs = parts.projection(block.query_down or query, block.latent)
        self._query = parts.projection(query) if block.query_down else None
        self._key_up, self._value_up = (HeadProducts(each, share, parts) for each in (block.key_up, block.value_up))
        self._out = parts.projection(Cut(block.out, columns=share.of(block.heads, block.value_dim)))
        self._query_norm, self._latent_norm = parts.norm(block.query_norm), parts.norm(block.latent_norm)
        self._turns = Turns(block.rope, block.rope_dim, parts)
        self.chunk_tokens = most_queries(parts.gpu, block.rank) // self.heads
        # A single token takes as many programs as it would with so many KV heads.
        self.kv_heads = -(-self.heads // single_queries(parts.gpu, block.rank, self.heads))
        shape = KV_BLOCK, block.rank + block.rope_dim
        self.memories = {block.cache: Memory(block.cache_group, shape, parts.gpu.dtype)}

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        block, cache = self._block, step.caches[self._block.cache]
        queries, latents = self._inputs(x, step.adapted)
        if self._query:
            queries = self._query(rms_norm(queries, self._query_norm), step.adapted)[0]
        queries = queries.unflatten(1, (self.heads, -1))
        rotary = self.rotate(queries, latents, cache, step)
        attended = self.attend(self._key_up(queries[..., : block.nope_dim], step.adapted), rotary, cache, step)
        return self._out(self._value_up(attended, step.adapted).flatten(1), step.adapted)[0]

    def rotate(self, queries: torch.Tensor, latents: torch.Tensor, cache: torch.Tensor, step: GpuStep) -> torch.Tensor:
        """Cache the latents, and return the rotary part of the queries."""
        block, turns = self._block, step.once(self._turns.key, lambda: self._turns(step))
        numbers = step.numbers["live"], step.numbers[slots_name(block.cache_group)]
        return rotate_and_cache_latents(
            queries, latents, self._latent_norm, cache, numbers, turns, interleaved=block.interleaved
        )

    def attend(self, absorbed: torch.Tensor, rotary: torch.Tensor, cache: torch.Tensor, step: GpuStep) -> torch.Tensor:
        block = self._block

        def growth() -> torch.Tensor:
            return 1 + block.growth * torch.log1p((step.numbers["positions"] // block.growth_period).float())

        factors = step.once((block.growth, block.growth_period), growth) if block.growth else None
        return attend_latents(self._gpu, absorbed, rotary, cache, step.tiles, block.scale, factors)
