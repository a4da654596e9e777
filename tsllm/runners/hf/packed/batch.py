"""A step's spans as one row of tokens, and all that attention must know of them."""

from array import array
from dataclasses import dataclass

import numpy as np
import torch

from tsllm.native.abi import KV_BLOCK
from tsllm.scheduling.sequence import Span

TILE_TOKENS = 64


@dataclass(frozen=True)
class Batch:
    """The tensors are views of one buffer, so that a step makes one copy to the device.

    Where each lies depends only on the numbers of tokens, logits and tiles, and the tables come last.
    """

    spans: list[Span]
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # for each token, its block times KV_BLOCK plus its place in the block
    keep: torch.Tensor  # the tokens that need logits; at least one
    tiles: torch.Tensor  # for each run of up to TILE_TOKENS of a span: first row, tokens, position, start in tables
    tables: torch.Tensor

    @classmethod
    def of(cls, spans: list[Span], device: torch.device, buffer: torch.Tensor | None = None) -> "Batch":
        parts = _pack(spans)
        starts = np.cumsum([0, *(len(part) + len(part) % 2 for part in parts)]).tolist()  # aligned to 16 bytes
        host = torch.empty(starts[-1], dtype=torch.int64, pin_memory=device.type == "cuda")
        numbers = host.numpy()
        for start, part in zip(starts, parts, strict=False):
            numbers[start : start + len(part)] = part
        if buffer is None:
            buffer = host.to(device, non_blocking=True)
        else:
            buffer[: len(host)].copy_(host, non_blocking=True)
        tokens, positions, slots, keep, tiles = (
            buffer[s : s + len(p)] for s, p in zip(starts, parts[:-1], strict=False)
        )
        return cls(spans, tokens, positions, slots, keep, tiles.view(-1, 4), buffer[starts[-2] :])

    @property
    def is_decoding(self) -> bool:
        return len(self.tokens) == len(self.spans)


def decoding_buffer_size(rows: int, blocks_each: int) -> int:
    return 8 * (rows + 1) + rows * blocks_each + 1


def _pack(spans: list[Span]) -> list[np.ndarray]:
    tokens, tables = array("i"), array("i")
    keep: list[int] = []
    tiles: list[int] = []
    for span in spans:
        row, count = len(tokens), len(span.tokens)
        for offset in range(0, count, TILE_TOKENS):
            tiles += row + offset, min(TILE_TOKENS, count - offset), span.position + offset, len(tables)
        keep += range(row + count - span.num_logits, row + count)
        tokens += span.tokens
        tables += span.sequence.blocks
    rows, counts, firsts, table_starts = np.reshape(tiles, (-1, 4)).T
    positions = np.arange(len(tokens)) + np.repeat(firsts - rows, counts)
    blocks = np.asarray(tables, np.int64)
    slots = blocks[np.repeat(table_starts, counts) + positions // KV_BLOCK] * KV_BLOCK + positions % KV_BLOCK
    return [np.asarray(tokens), positions, slots, np.array(keep or [0]), np.array(tiles), blocks]
