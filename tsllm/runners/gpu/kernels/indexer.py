"""Sparse attention's indexer: it caches a key for each group of tokens, scores them, and keeps each token's best.

A cache is [blocks, groups in a block, size]. A token that has no more groups than it may choose is left alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once

PROGRAMS_EACH = 4  # for a multiprocessor
_MOST_SCORES = 1 << 26  # at once: a step's tokens go in waves
_KEYS_BYTES = 16 << 10  # in one run
_MOST_COLUMNS = 2048


class TokenPlaces(NamedTuple):
    """Where a step's tokens are."""

    live: torch.Tensor  # holds how many are real
    positions: torch.Tensor
    table_starts: torch.Tensor  # of each one's block table in `tables`
    tables: torch.Tensor


@triton.jit
def group_keys_kernel(
    keys, cache, slots, live, GROUP_SIZE: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr
):
    rows, dims = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, DIMS)[None, :]
    slot = tl.load(slots + rows, rows < tl.load(live), 0).to(tl.int64)
    real = (slot % GROUP_SIZE == GROUP_SIZE - 1) & (dims < SIZE)
    key = tl.load(keys + rows * SIZE + dims, real, 0.0)
    tl.store(cache + slot // GROUP_SIZE * SIZE + dims, key.to(cache.dtype.element_ty), real)


@triton.jit(do_not_specialize=["first_row"])
def score_kernel(
    queries, cache, scores, live, positions, table_starts, tables, first_row, stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP: tl.constexpr, PAGE: tl.constexpr,
    DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A score is stored as its bits, which order it, since it is never negative. `PAGE` counts groups."""
    row = (first_row + tl.program_id(0)).to(tl.int64)
    groups = (tl.load(positions + row) + 1) // GROUP_SIZE
    if (row >= tl.load(live)) | (groups <= TOP):
        return
    heads, dims = tl.arange(0, QUERIES)[:, None], tl.arange(0, DIMS)[None, :]
    q = tl.load(queries + (row * HEADS + heads) * SIZE + dims, (heads < HEADS) & (dims < SIZE), 0.0)
    table = tables + tl.load(table_starts + row)
    for first in range(tl.program_id(1) * KEYS, groups, tl.num_programs(1) * KEYS):
        own = first + tl.arange(0, KEYS)
        place = tl.load(table + own // PAGE, own < groups, 0).to(tl.int64) * PAGE + own % PAGE
        keys = tl.load(cache + place[:, None] * SIZE + dims, (own < groups)[:, None] & (dims < SIZE), 0.0)
        total = tl.sum(tl.maximum(tl.dot(q, tl.trans(keys), input_precision="ieee"), 0.0), 0)
        bits = total.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.store(scores + tl.program_id(0) * stride + own, bits, own < groups)


@triton.jit
def _count_above(scores, groups, floor, COLUMNS: tl.constexpr):
    counts = tl.zeros((groups.shape[0], COLUMNS), tl.int32)
    for first in range(0, tl.max(groups), COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        counts += (tl.load(scores + columns, columns < groups, -1) > floor).to(tl.int32)
    return tl.sum(counts, 1)[:, None]


@triton.jit(do_not_specialize=["first_row", "count"])
def choose_kernel(
    scores, chosen, live, positions, first_row, count, stride,
    GROUP_SIZE: tl.constexpr, TOP: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Finds the least score that is chosen, a bit at a time. Of the groups that have just that, the first are taken."""
    own = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    rows, own_scores = (first_row + own).to(tl.int64), scores + own * stride
    groups = (tl.load(positions + rows, (own < count) & (rows < tl.load(live)), 0) + 1) // GROUP_SIZE
    groups = tl.where(groups > TOP, groups, 0)
    if tl.max(groups) == 0:
        return
    least = tl.zeros((ROWS, 1), tl.int32)
    for number in range(31):
        trial = least | (0x40000000 >> number)
        least = tl.where(_count_above(own_scores, groups, trial - 1, COLUMNS) >= TOP, trial, least)
    ties, taken = TOP - _count_above(own_scores, groups, least, COLUMNS), tl.zeros((ROWS, 1), tl.int32)
    for first in range(0, tl.max(groups), COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        bits = tl.load(own_scores + columns, columns < groups, -1)
        is_tie = (bits == least).to(tl.int32)
        takes = tl.where(bits > least, 1, tl.where(tl.cumsum(is_tie, 1) <= ties, is_tie, 0))
        tl.store(chosen + rows * TOP + taken + tl.cumsum(takes, 1) - 1, columns, takes > 0)
        ties -= tl.sum(is_tie, 1)[:, None]
        taken += tl.sum(takes, 1)[:, None]


def keys_at_once(gpu: GpuDevice, size: int) -> int:
    return int(max(16, min(64, _KEYS_BYTES // (padded(size) * gpu.dtype.itemsize))))


def cache_group_keys(keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, live: torch.Tensor) -> None:
    """`keys` has a row for each token. Those of the tokens that complete a group are kept."""
    (count, size), rows = keys.shape, rows_at_once(keys.shape[1])
    group_keys_kernel[(triton.cdiv(count, rows),)](
        keys, cache, slots, live, KV_BLOCK // cache.shape[1], size, padded(size), rows
    )


def choose_groups(
    gpu: GpuDevice, queries: torch.Tensor, cache: torch.Tensor, places: TokenPlaces, top: int, max_length: int
) -> torch.Tensor:
    """[tokens, top]: each token's best groups, in order. The queries are contiguous, and [tokens, heads, size]."""
    (count, heads, size), page = queries.shape, cache.shape[1]
    group_size, chosen = KV_BLOCK // page, gpu.empty(count, top, dtype=torch.int32)
    if (groups := max_length // group_size) <= top:
        return chosen
    stride, keys, columns = triton.cdiv(groups, 16) * 16, keys_at_once(gpu, size), min(padded(groups), _MOST_COLUMNS)
    wave, rows = min(count, max(1, _MOST_SCORES // stride)), rows_at_once(columns)
    splits = max(1, min(PROGRAMS_EACH * gpu.processors // wave, triton.cdiv(groups, keys)))
    scores = gpu.empty(wave, stride, dtype=torch.int32)
    for first in range(0, count, wave):
        own = min(wave, count - first)
        score_kernel[own, splits](
            *(queries, cache, scores, *places, first, stride),
            *(heads, size, group_size, top, page, padded(size), padded(heads), keys),
            num_stages=2,
        )
        choose_kernel[(triton.cdiv(own, rows),)](
            scores, chosen, places.live, places.positions, first, own, stride, group_size, top, columns, rows
        )
    return chosen
