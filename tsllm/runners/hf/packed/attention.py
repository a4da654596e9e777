"""Paged attention in plain torch: the reference for the kernels, and what runs where they cannot."""

from typing import Protocol

import torch

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.hf.packed.batch import Batch
from tsllm.runners.hf.packed.layers import AttentionCall

_QUERIES_AT_ONCE = 64


class PagedAttention(Protocol):
    def __call__(
        self,
        batch: Batch,
        index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Cache a layer's keys and values, then attend. Each tensor, the result too, is [tokens, heads, size]."""
        ...


def torch_block_bytes(layers: list[AttentionCall], dtype: torch.dtype) -> int:
    sizes = (layer.kv_heads * (layer.key_size + layer.value_size) for layer in layers if layer.writes)
    return int(KV_BLOCK * sum(sizes) * dtype.itemsize)


class TorchAttention:
    def __init__(self, layers: list[AttentionCall], num_blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        self._layers = layers
        # Not cleared, so that the CPU's memory is touched only as it is used. No slot is read before it is written.
        self._caches = {
            layer.cache: [
                torch.empty((num_blocks * KV_BLOCK, layer.kv_heads, size), device=device, dtype=dtype)
                for size in (layer.key_size, layer.value_size)
            ]
            for layer in layers
            if layer.writes
        }

    def __call__(
        self,
        batch: Batch,
        index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        layer = self._layers[index]
        keys, values = self._caches[layer.cache]
        if layer.writes:
            keys.index_copy_(0, batch.slots, key.to(keys.dtype))
            values.index_copy_(0, batch.slots, value.to(values.dtype))
        return self._attend(batch, layer, query, keys, values, sinks).to(query.dtype)

    def _attend(
        self,
        batch: Batch,
        layer: AttentionCall,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        outputs, row, table = [], 0, 0
        for span in batch.spans:
            for first in range(span.position, span.position + len(span.tokens), _QUERIES_AT_ONCE):
                count = min(_QUERIES_AT_ONCE, span.position + len(span.tokens) - first)
                seen = torch.arange(
                    max(0, first + 1 - layer.window) if layer.window else 0, first + count, device=keys.device
                )
                slots = batch.tables[table + seen // KV_BLOCK] * KV_BLOCK + seen % KV_BLOCK
                queries = query[row : row + count].float().unflatten(1, (layer.kv_heads, -1))
                scores = torch.einsum("qhgd,khd->hgqk", queries, keys[slots].float()) * layer.scale
                if layer.softcap:
                    scores = (scores / layer.softcap).tanh() * layer.softcap
                distance = batch.positions[row : row + count, None] - seen
                scores.masked_fill_((distance < 0) | (distance >= (layer.window or first + count)), -torch.inf)
                if sinks is not None:
                    scores = torch.cat(
                        [scores, sinks.float().view(layer.kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], -1
                    )
                weights = scores.softmax(-1)[..., : len(seen)]
                outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values[slots].float()).flatten(1, 2))
                row += count
            table += len(span.sequence.blocks)
        return torch.cat(outputs)
