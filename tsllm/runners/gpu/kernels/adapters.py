"""Adds each row's own low-rank change to a product, in two launches for any mixture of adapters.

The host sorts the rows by adapter into tiles: an adapter's index, then up to TILE_ROWS rows, and -1 after the last.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.device import GpuDevice

TILE_ROWS = 16
ENTRY_FIELDS = 5
_SPLITS = 4  # of the inputs, so that a few rows still make many programs
_RANKS, _COLUMNS = 16, 128


@dataclass(frozen=True)
class Factors:
    """Where the kernels find all adapters' changes to the matrices of one merged product."""

    # int64 [adapters, matrices, ENTRY_FIELDS]: the rank, or 0 for no change; the addresses of down, as [rank, inputs],
    # and of the scaled up, as [rank, outputs], each a multiple of 16; and the first and the number of outputs
    table: torch.Tensor
    most_rank: int
    most_outputs: int


@triton.jit
def _work(tiles, table, matrices, ROWS: tl.constexpr):
    tile = tiles + (1 + ROWS) * tl.program_id(0)
    entry = table + 5 * (tl.load(tile) * matrices + tl.program_id(1))
    rows = tl.load(tile + 1 + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    return rows, entry, tl.where(tl.load(tile + 1) < 0, 0, tl.load(entry).to(tl.int32))


@triton.jit
def _factor(field, x):
    """The address in a field of the table, as a pointer to values of the type that x has."""
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(x.dtype.element_ty)), 16)


@triton.jit
def shrink_kernel(
    x, tiles, table, narrow, stride, inputs, matrices, most_rank,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, entry, rank = _work(tiles, table, matrices, ROWS)
    split, first_rank = tl.program_id(2) % SPLITS, tl.program_id(2) // SPLITS * RANKS
    if first_rank < rank:
        ranks, sums = first_rank + tl.arange(0, RANKS), tl.zeros((ROWS, RANKS), tl.float32)
        down = _factor(entry + 1, x) + ranks[:, None] * inputs
        for step in range(split, tl.cdiv(inputs, COLUMNS), SPLITS):
            columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            own = tl.load(x + rows * stride + columns, (rows >= 0) & (columns < inputs), 0.0)
            w = tl.load(down + columns, (ranks[:, None] < rank) & (columns < inputs), 0.0)
            sums = tl.dot(own, tl.trans(w), sums, input_precision="ieee")
        place = ((rows * matrices + tl.program_id(1)) * SPLITS + split) * most_rank + ranks[None, :]
        tl.store(narrow + place, sums, rows >= 0)


@triton.jit
def expand_kernel(
    x, narrow, tiles, table, out, stride, matrices, most_rank,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, entry, rank = _work(tiles, table, matrices, ROWS)
    outputs = tl.load(entry + 4).to(tl.int32)
    if (rank > 0) & (tl.program_id(2) * COLUMNS < outputs):
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        up = _factor(entry + 2, x)
        place, real = out + rows * stride + tl.load(entry + 3) + columns, (rows >= 0) & (columns < outputs)
        sums = tl.load(place, real, 0.0).to(tl.float32)
        for first_rank in range(0, rank, RANKS):
            ranks, own = first_rank + tl.arange(0, RANKS), tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                part = ((rows * matrices + tl.program_id(1)) * SPLITS + split) * most_rank + ranks[None, :]
                own += tl.load(narrow + part, rows >= 0, 0.0)
            w = tl.load(up + ranks[:, None] * outputs + columns, (ranks[:, None] < rank) & (columns < outputs), 0.0)
            sums = tl.dot(own.to(w.dtype), w, sums, input_precision="ieee")
        tl.store(place, sums.to(out.dtype.element_ty), real)


def adapt(gpu: GpuDevice, factors: Factors, x: torch.Tensor, out: torch.Tensor, tiles: torch.Tensor) -> None:
    matrices, rank_tiles = factors.table.shape[1], triton.cdiv(factors.most_rank, _RANKS)
    narrow = gpu.empty(len(x), matrices, _SPLITS, rank_tiles * _RANKS, dtype=torch.float32)
    sizes = matrices, narrow.shape[-1], _SPLITS, TILE_ROWS, _RANKS, _COLUMNS
    shrink_kernel[len(tiles), matrices, rank_tiles * _SPLITS](
        x, tiles, factors.table, narrow, x.stride(0), x.shape[1], *sizes
    )
    expand_kernel[len(tiles), matrices, triton.cdiv(factors.most_outputs, _COLUMNS)](
        x, narrow, tiles, factors.table, out, out.stride(0), *sizes
    )
