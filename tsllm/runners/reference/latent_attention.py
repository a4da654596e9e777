"""Latent attention as it is defined, with every head's keys and values expanded. Other runners never expand them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tsllm.models.blocks import LatentAttention
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.reference.tensors import Tensors
from tsllm.scheduling.sequence import Span


@dataclass(frozen=True)
class LatentStep:
    """One block in one step. `turn` applies its rope to [tokens, heads, size], at the tokens' positions."""

    block: LatentAttention
    tensors: Tensors
    turn: Callable[[torch.Tensor], torch.Tensor]
    positions: torch.Tensor

    def queries(self, projected: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, size], as they meet the keys."""
        block = self.block
        plain, rotary = projected.unflatten(1, (-1, block.nope_dim + block.rope_dim)).tensor_split([block.nope_dim], 2)
        growth = 1 + block.growth * torch.log1p((self.positions // block.growth_period).float())
        return torch.cat([plain, self.rotated(rotary)], 2) * growth[:, None, None]

    def latents(self, projected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's latent and its rotary key, which are all that the other runners cache."""
        latent, key = projected.tensor_split([self.block.rank], 1)
        return self.tensors.norm(self.block.latent_norm, latent), self.rotated(key[:, None])[:, 0]

    def run(self, x: torch.Tensor, spans: list[Span], cache: dict[tuple[int, int], torch.Tensor]) -> torch.Tensor:
        """`cache` is by block and offset."""
        block, linear, counts = self.block, self.tensors.linear, [len(span.tokens) for span in spans]
        lowered = self.tensors.norm(block.query_norm, linear(block.query_down, x)) if block.query_down else x
        queries = self.queries(linear(block.query, lowered)) * block.scale
        latent, rotary = self.latents(linear(block.latent, x))
        plain, values = (linear(up, latent).unflatten(1, (block.heads, -1)) for up in (block.key_up, block.value_up))
        expanded = torch.cat([plain, rotary[:, None].expand(-1, block.heads, -1), values], 2)

        def places(span: Span, start: int) -> list[tuple[int, int]]:
            table, stop = span.sequence.block_tables[block.cache_group], span.position + len(span.tokens)
            return [(table[position // KV_BLOCK], position % KV_BLOCK) for position in range(start, stop)]

        for span, rows in zip(spans, expanded.split(counts), strict=True):
            cache.update(zip(places(span, span.position), rows, strict=True))
        attended = []
        for span, own, positions in zip(spans, queries.split(counts), self.positions.split(counts), strict=True):
            keys, values = torch.stack([cache[place] for place in places(span, 0)]).tensor_split([own.shape[2]], 2)
            hidden = positions[:, None] < torch.arange(len(keys))
            weights = torch.einsum("qhd,khd->hqk", own, keys).masked_fill(hidden, -torch.inf).softmax(-1)
            attended.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return linear(block.out, torch.cat(attended))

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        return self.turn(torch.cat([x[..., 0::2], x[..., 1::2]], -1) if self.block.interleaved else x)
