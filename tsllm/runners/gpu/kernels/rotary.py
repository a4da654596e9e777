"""QK norm, RoPE and the cache write. A cache is [blocks, KV heads, keys then values, KV_BLOCK, head size]."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.kernels.norms import LoadedNorm
from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once


class Heads(NamedTuple):
    """A projection's output, and the norm of each of its heads."""

    rows: torch.Tensor | None
    norm: LoadedNorm


@triton.jit
def _head(source, real, weight, eps, turns, dims, SIZE: tl.constexpr, DISTANCE: tl.constexpr):
    """`turns` points at each row's cosines, which its signed sines follow."""
    real &= dims < SIZE
    x = tl.load(source + dims, real, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x *= factor * tl.load(weight + dims, dims < SIZE, 0.0)
    if DISTANCE > 0:
        partners = tl.where(dims < DISTANCE, dims + DISTANCE, dims - DISTANCE)
        other = tl.load(source + partners, real, 0.0).to(tl.float32)
        if weight is not None:
            other *= factor * tl.load(weight + partners, dims < SIZE, 0.0)
        x = x * tl.load(turns + dims, real, 0.0) + other * tl.load(turns + SIZE + dims, real, 0.0)
    return x


@triton.jit
def rotary_kernel(
    queries, keys, values, out, cache, live, slots, turns, growth, query_stride, key_stride, value_stride,
    query_weight, query_eps, key_weight, key_eps, value_weight, value_eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, DISTANCE: tl.constexpr, PAGE: tl.constexpr,
    DIMS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program takes some of all the tokens' query heads, and the first programs as many KV heads too."""
    index, dims = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, DIMS)[None, :]
    count = tl.load(live)
    token, head = index // HEADS, index % HEADS
    own_turns = turns + token * 2 * SIZE if DISTANCE > 0 else turns
    source = queries + token * query_stride + head * SIZE
    q = _head(source, token < count, query_weight, query_eps, own_turns, dims, SIZE, DISTANCE)
    if growth is not None:
        q *= tl.load(growth + token, token < count, 0.0)
    tl.store(out + index * SIZE + dims, q.to(out.dtype.element_ty), (token < count) & (dims < SIZE))

    if keys is not None:
        if tl.program_id(0) * ROWS < count * KV_HEADS:
            token, head = index // KV_HEADS, index % KV_HEADS
            real, slot = token < count, tl.load(slots + token, token < count, 0).to(tl.int64)
            place = cache + ((slot // PAGE * KV_HEADS + head) * 2 * PAGE + slot % PAGE) * SIZE + dims
            own_turns = turns + token * 2 * SIZE if DISTANCE > 0 else turns
            k = _head(
                keys + token * key_stride + head * SIZE, real, key_weight, key_eps, own_turns, dims, SIZE, DISTANCE
            )
            v = _head(values + token * value_stride + head * SIZE, real, value_weight, value_eps, None, dims, SIZE, 0)
            tl.store(place, k.to(cache.dtype.element_ty), real & (dims < SIZE))
            tl.store(place + PAGE * SIZE, v.to(cache.dtype.element_ty), real & (dims < SIZE))


def rotate_and_cache(
    parts: tuple[Heads, Heads, Heads],
    cache: torch.Tensor,
    live: torch.Tensor,
    slots: torch.Tensor,
    turns: torch.Tensor | None,
    distance: int,
    growth: torch.Tensor | None,
) -> torch.Tensor:
    """Write the keys and values, if there are any, and return the queries. `live` holds the number of real tokens.

    `turns` is [tokens, cosines then signed sines, head size]: 1 and 0 for a dimension that does not turn.
    """
    queries, kv_heads, size = parts[0].rows, cache.shape[1], cache.shape[-1]
    assert queries is not None
    out, heads, rows = queries.new_empty(queries.shape), queries.shape[1] // size, max(1, rows_at_once(size) // 2)
    rotary_kernel[(triton.cdiv(len(out) * heads, rows),)](
        *(*(part.rows for part in parts), out, cache, live, slots, turns, growth),
        *(0 if part.rows is None else part.rows.stride(0) for part in parts),
        *(value for part in parts for value in part.norm[:2]),
        *(heads, kv_heads, size, distance, KV_BLOCK, padded(size), rows),
    )
    return out
