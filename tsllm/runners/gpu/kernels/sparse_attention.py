"""Attention to the groups of keys that an indexer has chosen, in the cache of attention.py.

Each token has keys of its own, so a program takes one token's queries that share a KV head. In a step of few tokens
those keys are split among several programs, whose sums a second kernel merges.
"""

import math

import torch
import triton
import triton.language as tl

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.indexer import PROGRAMS_EACH, TokenPlaces, keys_at_once
from tsllm.runners.gpu.kernels.sizes import padded

_QUERIES = 16
_MOST_SPLITS = 16
_LEAST_SPLIT = 128  # keys


@triton.jit
def _store_gated(x, gate, gate_stride, out, row, column, real, WIDTH: tl.constexpr):
    if gate is not None:
        x *= tl.sigmoid(tl.load(gate + row * gate_stride + column, real, 0.0).to(tl.float32))
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), real)


@triton.jit
def sparse_attend_kernel(
    queries, cache, chosen, gate, out, sums, statistics, live, positions, table_starts, tables, gate_stride, scale,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP: tl.constexpr,
    PAGE: tl.constexpr, DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """`SHARING` heads share each KV head. `scale` is for powers of two."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1) % KV_HEADS
    if row >= tl.load(live):
        return
    index, dims = tl.program_id(1) // KV_HEADS * QUERIES + tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    head, real = kv_head * SHARING + index, (index < SHARING)[:, None] & (dims < SIZE)
    column = head[:, None] * SIZE + dims
    q = tl.load(queries + row * (KV_HEADS * SHARING * SIZE) + column, real, 0.0)
    length, table = tl.load(positions + row) + 1, tables + tl.load(table_starts + row)
    groups = length // GROUP_SIZE
    count = tl.minimum(groups, TOP) * GROUP_SIZE + length % GROUP_SIZE
    share = tl.cdiv(tl.cdiv(count, tl.num_programs(2)), KEYS) * KEYS
    stop = tl.minimum(tl.program_id(2) * share + share, count)

    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    x = tl.zeros((QUERIES, DIMS), tl.float32)
    for first in range(tl.program_id(2) * share, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        number, is_seen = at // GROUP_SIZE, at < stop
        picked = tl.load(chosen + row * TOP + number, is_seen & (number < TOP) & (groups > TOP), 0)
        group = tl.where(groups > TOP, tl.where(number < TOP, picked, groups), number)
        seen = group * GROUP_SIZE + at % GROUP_SIZE
        page = tl.load(table + seen // PAGE, is_seen, 0).to(tl.int64) * KV_HEADS + kv_head
        place, cached = (
            cache + ((page * 2 * PAGE + seen % PAGE) * SIZE)[:, None] + dims,
            is_seen[:, None] & (dims < SIZE),
        )
        scores = tl.dot(q, tl.trans(tl.load(place, cached, 0.0)), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        v = tl.load(place + PAGE * SIZE, cached, 0.0)
        x = tl.dot(weights.to(v.dtype), v, x * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    if sums is None:
        _store_gated(x / total[:, None], gate, gate_stride, out, row, column, real, KV_HEADS * SHARING * SIZE)
    else:
        part = (row * (KV_HEADS * SHARING) + head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(statistics + 2 * part, top, index < SHARING)
        tl.store(statistics + 2 * part + 1, total, index < SHARING)
        tl.store(sums + part[:, None] * SIZE + dims, x, real)


@triton.jit(do_not_specialize=["splits"])
def sparse_merge_kernel(
    sums, statistics, gate, out, live, gate_stride, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(live):
        split, dims = tl.arange(0, SPLITS), tl.arange(0, DIMS)
        part, used = (row * HEADS + head) * splits + split, split < splits
        top, total = tl.load(statistics + 2 * part, used, -1e30), tl.load(statistics + 2 * part + 1, used, 0.0)
        fade = tl.exp2(top - tl.max(top, 0))
        parts = tl.load(sums + part[:, None] * SIZE + dims[None, :], used[:, None] & (dims[None, :] < SIZE), 0.0)
        x = tl.sum(parts * fade[:, None], 0) / tl.sum(total * fade, 0)
        _store_gated(x, gate, gate_stride, out, row, head * SIZE + dims, dims < SIZE, HEADS * SIZE)


def unsplit_tokens(gpu: GpuDevice) -> int:
    """In a step of at least so many tokens, no token's keys are split."""
    return PROGRAMS_EACH * gpu.processors


def attend_sparsely(
    gpu: GpuDevice,
    queries: torch.Tensor,
    cache: torch.Tensor,
    chosen: torch.Tensor,
    places: TokenPlaces,
    group_size: int,
    scale: float,
    gate: torch.Tensor | None,
) -> torch.Tensor:
    """The queries are contiguous, and they and the result are [tokens, heads, size]. `chosen` is choose_groups's."""
    (count, heads, size), kv_heads, top = queries.shape, cache.shape[1], chosen.shape[1]
    programs = kv_heads * triton.cdiv(heads // kv_heads, _QUERIES)
    splits = max(1, min(unsplit_tokens(gpu) // (count * programs), top * group_size // _LEAST_SPLIT, _MOST_SPLITS))
    out, gate_stride = gpu.empty(count, heads, size), 0 if gate is None else gate.stride(0)
    sums, statistics = (
        gpu.empty(count, heads, splits, width, dtype=torch.float32) if splits > 1 else None for width in (size, 2)
    )
    sparse_attend_kernel[count, programs, splits](
        *(queries, cache, chosen, gate, out, sums, statistics, *places, gate_stride, scale * math.log2(math.e)),
        *(kv_heads, heads // kv_heads, size, group_size, top, KV_BLOCK, padded(size), _QUERIES),
        keys_at_once(gpu, size),
        num_stages=1 if gpu.backend == "hip" else 3,
        num_warps=8 if size > 256 else 4,
    )
    if splits > 1:
        sparse_merge_kernel[count, heads](
            sums, statistics, gate, out, places.live, gate_stride, splits, heads, size, padded(size), _MOST_SPLITS
        )
    return out
