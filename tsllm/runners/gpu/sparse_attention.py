"""Attention with an indexer, on a GPU. Every rank has the whole indexer, and so makes the same choice."""

from typing import Any

import numpy as np
import torch

from tsllm.models.blocks import Attention
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.attention import AttentionBlock, Turns
from tsllm.runners.gpu.fixed_filter import FixedFilter
from tsllm.runners.gpu.inputs import slots_name
from tsllm.runners.gpu.kernels.indexer import TokenPlaces, cache_group_keys, choose_groups
from tsllm.runners.gpu.kernels.norms import NO_NORM
from tsllm.runners.gpu.kernels.rotary import Heads, rotate_and_cache
from tsllm.runners.gpu.kernels.sparse_attention import attend_sparsely
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.step import GpuStep, Memory


class SparseAttentionBlock(AttentionBlock):
    """An unfinished group of keys is a recurrent state, as is the rotation of its first token."""

    def __init__(self, block: Attention, parts: Parts) -> None:
        super().__init__(block, parts)
        assert block.indexer and block.rope
        assert not (block.window or block.softcap or block.sinks or block.looks_ahead)
        indexer = self._indexer = block.indexer
        size, group = indexer.head_dim, indexer.group_size
        self.top_groups, self._distance = indexer.top_groups, block.rope.distance
        self._index_inputs = parts.projection(indexer.query, indexer.key)
        self._index_norms = parts.norm(indexer.query_norm), parts.norm(indexer.key_norm)
        self._index_turns = Turns(block.rope, size, parts)
        self._mean = FixedFilter(np.full((group, size), 1 / group), parts)
        self._first = FixedFilter(np.eye(group, 1).repeat(2 * size, 1), parts)
        keys = Memory(block.cache_group, (KV_BLOCK // group, size), parts.gpu.dtype)
        memories: dict[Any, Memory] = {**self._mean.memories, **self._first.memories, indexer: keys}
        self.memories |= memories

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        queries, keys, values, gate = self._inputs(x, step.adapted)
        cache = step.caches[self._block.cache]
        chosen = self.choose(self.index(x, step), step.caches[self._indexer], step)
        attended = self.attend_to(chosen, self.rotate(queries, keys, values, cache, step), cache, gate, step)
        return self._out(attended, step.adapted)[0]

    def index(self, x: torch.Tensor, step: GpuStep) -> torch.Tensor:
        """Cache the keys of the groups that the step completes, and return the indexer's queries."""
        numbers, cache, absent = step.numbers, step.caches[self._indexer], Heads(None, NO_NORM)
        slots, turns = numbers[slots_name(self._block.cache_group)], self._index_turns

        def rotated(heads: Heads, by: torch.Tensor) -> torch.Tensor:
            return rotate_and_cache((heads, absent, absent), cache, numbers["live"], slots, by, self._distance, None)

        queries, keys = self._index_inputs(x, step.adapted)
        own = step.once(turns.key, lambda: turns(step))
        means = Heads(self._mean(keys.float(), step), self._index_norms[1])
        cache_group_keys(rotated(means, self._first(own.flatten(1), step)), cache, slots, numbers["live"])
        return rotated(Heads(queries, self._index_norms[0]), own)

    def choose(self, queries: torch.Tensor, cache: torch.Tensor, step: GpuStep) -> torch.Tensor:
        heads = queries.unflatten(1, (self._indexer.heads, -1))
        return choose_groups(self._gpu, heads, cache, _places(step), self.top_groups, step.max_length)

    def attend_to(
        self, chosen: torch.Tensor, queries: torch.Tensor, cache: torch.Tensor, gate: torch.Tensor | None, step: GpuStep
    ) -> torch.Tensor:
        heads, size = queries.unflatten(1, (self.heads, -1)), self._indexer.group_size
        return attend_sparsely(self._gpu, heads, cache, chosen, _places(step), size, self._block.scale, gate).flatten(1)


def _places(step: GpuStep) -> TokenPlaces:
    numbers = step.numbers
    return TokenPlaces(numbers["live"], numbers["positions"], numbers["table_starts"], step.tiles.tables)
