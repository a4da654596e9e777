"""A step's spans as one row of tokens, and all that attention must know of them."""

from array import array
from dataclasses import dataclass

import numpy as np
import torch

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.transfers import upload
from tsllm.scheduling.sequence import Span


@dataclass(frozen=True)
class Batch:
    """The tensors are views of one buffer, so that a step makes one copy to the device."""

    spans: list[Span]
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # for each token, its block times KV_BLOCK plus its place in the block
    keep: torch.Tensor  # the tokens that need logits; at least one
    tables: torch.Tensor  # the spans' block tables, end to end

    @classmethod
    def of(cls, spans: list[Span], device: torch.device) -> "Batch":
        parts = _pack(spans)
        return cls(spans, *upload(np.concatenate(parts), device, np.int64).split([len(part) for part in parts]))


def _pack(spans: list[Span]) -> list[np.ndarray]:
    tokens, tables = array("i"), array("i")
    keep: list[int] = []
    fields: list[int] = []
    for span in spans:
        row, count = len(tokens), len(span.tokens)
        fields += count, span.position - row, len(tables)
        keep += range(row + count - span.num_logits, row + count)
        tokens += span.tokens
        tables += span.sequence.blocks
    counts, shifts, table_starts = np.reshape(fields, (-1, 3)).T
    positions = np.arange(len(tokens)) + np.repeat(shifts, counts)
    blocks = np.asarray(tables, np.int64)
    slots = blocks[np.repeat(table_starts, counts) + positions // KV_BLOCK] * KV_BLOCK + positions % KV_BLOCK
    return [np.asarray(tokens), positions, slots, np.array(keep or [0]), blocks]
