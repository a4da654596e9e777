"""Latent attention: RoPE with the cache write, paged attention in the latent's space, and the heads' adapters.

A cache is [blocks, KV_BLOCK, rank + rope]. A token's row is every head's key, and its first `rank` numbers are the
value too, so a program reads it once for both products. The tiles are those of attention.py, as for one KV head.
"""

import math

import torch
import triton
import triton.language as tl

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.adapters import TILE_ROWS, Factors
from tsllm.runners.gpu.kernels.attention import MOST_SPLITS, Tiles, merge_kernel
from tsllm.runners.gpu.kernels.norms import LoadedNorm
from tsllm.runners.gpu.kernels.sizes import padded

_LOG2_E = tl.constexpr(math.log2(math.e))
_HEADS_AT_ONCE, _RANKS, _COLUMNS = 16, 16, 64


@triton.jit
def _rotated(source, real, turns, dims, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The result has each pair's first numbers, and then their second."""
    partners = tl.where(dims < ROPE // 2, dims + ROPE // 2, dims - ROPE // 2)
    own = dims
    if INTERLEAVED:
        own = tl.where(dims < ROPE // 2, 2 * dims, 2 * dims + 1 - ROPE)
        partners = own ^ 1
    x, other = tl.load(source + own, real, 0.0).to(tl.float32), tl.load(source + partners, real, 0.0).to(tl.float32)
    return x * tl.load(turns + dims, dims < ROPE, 0.0) + other * tl.load(turns + ROPE + dims, dims < ROPE, 0.0)


@triton.jit
def latent_rotary_kernel(
    queries, latents, out, cache, live, slots, turns, weight, eps, query_stride, latent_stride,
    HEADS: tl.constexpr, NOPE: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr,
    RANK_DIMS: tl.constexpr, ROPE_DIMS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program takes some of one token's heads, and the token's first program its latent too."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, ROPE_DIMS)[None, :]
    if token < tl.load(live):
        heads, own_turns = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None], turns + token * 2 * ROPE
        source, real = queries + token * query_stride + heads * (NOPE + ROPE) + NOPE, (heads < HEADS) & (dims < ROPE)
        q = _rotated(source, real, own_turns, dims, ROPE, INTERLEAVED)
        tl.store(out + (token * HEADS + heads) * ROPE + dims, q.to(out.dtype.element_ty), real)
        if tl.program_id(1) == 0:
            row, columns = latents + token * latent_stride, tl.arange(0, RANK_DIMS)
            place = cache + tl.load(slots + token).to(tl.int64) * (RANK + ROPE)
            x = tl.load(row + columns, columns < RANK, 0.0).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x, 0) / RANK + eps) * tl.load(weight + columns, columns < RANK, 0.0)
            tl.store(place + columns, x.to(cache.dtype.element_ty), columns < RANK)
            key = _rotated(row + RANK, dims < ROPE, own_turns, dims, ROPE, INTERLEAVED)
            tl.store(place + RANK + dims, key.to(cache.dtype.element_ty), dims < ROPE)


@triton.jit
def latent_attend_kernel(
    absorbed, rotary, cache, tiles, tables, growth, out, sums, statistics, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, RANK_DIMS: tl.constexpr,
    ROPE_DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first_query = tl.program_id(1) * QUERIES
    dims, rope_dims = tl.arange(0, RANK_DIMS)[None, :], tl.arange(0, ROPE_DIMS)[None, :]
    for number in tl.range(tl.program_id(0), tl.load(tiles), tl.num_programs(0), disable_licm=True):
        tile = tiles + 8 * (1 + number)
        count, position, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
        if first_query < count * HEADS:
            # Query i is head i % HEADS of token i // HEADS. Those past the last repeat its token, and are not stored.
            index = first_query + tl.arange(0, QUERIES)
            token, head = tl.minimum(index // HEADS, count - 1), index % HEADS
            row = (tl.load(tile) + token).to(tl.int64)
            own = (row * HEADS + head)[:, None]
            q = tl.load(absorbed + own * RANK + dims, dims < RANK, 0.0)
            q_rotary = tl.load(rotary + own * ROPE + rope_dims, rope_dims < ROPE, 0.0)
            factor = tl.full((QUERIES,), scale * _LOG2_E, tl.float32)
            if growth is not None:
                factor *= tl.load(growth + row)
            last_seen = position + token
            start, stop = 0, tl.max(last_seen, 0) + 1
            if sums is not None:
                share = tl.cdiv(tl.cdiv(stop, tl.load(tile + 6)), KEYS) * KEYS
                start += tl.load(tile + 5) * share
                stop = tl.minimum(start + share, stop)

            top = tl.full((QUERIES,), -1e30, tl.float32)  # finite, for a split that has no keys
            total, x = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, RANK_DIMS), tl.float32)
            for first_key in range(start, stop, KEYS):
                seen = first_key + tl.arange(0, KEYS)
                block, cached = tl.load(table + seen // PAGE, seen < stop, 0).to(tl.int64), (seen < stop)[:, None]
                place = cache + ((block * PAGE + seen % PAGE) * (RANK + ROPE))[:, None]
                latents = tl.load(place + dims, cached & (dims < RANK), 0.0)
                keys = tl.load(place + RANK + rope_dims, cached & (rope_dims < ROPE), 0.0)
                scores = tl.dot(q_rotary, tl.trans(keys), input_precision="ieee")
                scores = tl.dot(q, tl.trans(latents), scores, input_precision="ieee") * factor[:, None]
                # A split ends where a run of KEYS does.
                scores = tl.where(seen[None, :] <= last_seen[:, None], scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
                x = tl.dot(weights.to(latents.dtype), latents, x * fade[:, None], input_precision="ieee")
                top, total = new_top, total * fade + tl.sum(weights, 1)

            real = index < count * HEADS
            if sums is not None:
                is_split = tl.full((QUERIES,), tl.load(tile + 6), tl.int32) > 1
                part = tl.load(tile + 7) * HEADS + head
                tl.store(statistics + 2 * part, top, real & is_split)
                tl.store(statistics + 2 * part + 1, total, real & is_split)
                tl.store(sums + part[:, None] * RANK + dims, x, (real & is_split)[:, None] & (dims < RANK))
                real &= ~is_split
            x /= total[:, None]
            tl.store(out + own * RANK + dims, x.to(out.dtype.element_ty), real[:, None] & (dims < RANK))


@triton.jit
def adapt_heads_kernel(
    x, tiles, table, out, row_stride, head_stride,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr,
    RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of adapters.py and one head. In a transposed matrix, the two factors change places."""
    tile, head = tiles + (1 + ROWS) * tl.program_id(0), tl.program_id(1)
    entry, rows = table + 5 * tl.load(tile), tl.load(tile + 1 + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    rank = tl.where(tl.load(tile + 1) < 0, 0, tl.load(entry).to(tl.int32))
    for first_rank in range(0, rank, RANKS):
        ranks = (first_rank + tl.arange(0, RANKS))[:, None]
        down = tl.load(entry + 1).to(tl.pointer_type(x.dtype.element_ty))
        up = tl.load(entry + 2).to(tl.pointer_type(x.dtype.element_ty))
        if TRANSPOSED:
            first, second = up + (ranks * HEADS + head) * INPUTS, down + ranks * OUTPUTS
        else:
            first, second = down + ranks * INPUTS, up + (ranks * HEADS + head) * OUTPUTS
        narrow = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(0, INPUTS, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            own = tl.load(x + rows * row_stride + head * head_stride + columns, (rows >= 0) & (columns < INPUTS), 0.0)
            w = tl.load(first + columns, (ranks < rank) & (columns < INPUTS), 0.0)
            narrow = tl.dot(own, tl.trans(w), narrow, input_precision="ieee")
        for start in range(0, OUTPUTS, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            place, real = out + (rows * HEADS + head) * OUTPUTS + columns, (rows >= 0) & (columns < OUTPUTS)
            w = tl.load(second + columns, (ranks < rank) & (columns < OUTPUTS), 0.0)
            sums = tl.dot(narrow.to(w.dtype), w, tl.load(place, real, 0.0).to(tl.float32), input_precision="ieee")
            tl.store(place, sums.to(out.dtype.element_ty), real)
        tl.debug_barrier()  # the next ranks read what these have written


def rotate_and_cache_latents(
    queries: torch.Tensor,
    latents: torch.Tensor,
    norm: LoadedNorm,
    cache: torch.Tensor,
    numbers: tuple[torch.Tensor, torch.Tensor],
    turns: torch.Tensor,
    *,
    interleaved: bool,
) -> torch.Tensor:
    """Write each token's row, and return the rotary part of the queries, which are [tokens, heads, size].

    `numbers` are that of real tokens and their slots. `turns` is as for rotary.py.
    """
    (tokens, heads, size), rope = queries.shape, turns.shape[2]
    out, rank = queries.new_empty((tokens, heads, rope)), cache.shape[2] - rope
    latent_rotary_kernel[tokens, triton.cdiv(heads, _HEADS_AT_ONCE)](
        *(queries, latents, out, cache, *numbers, turns, norm.weight, norm.eps, queries.stride(0), latents.stride(0)),
        *(heads, size - rope, rank, rope, interleaved, padded(rank), padded(rope), _HEADS_AT_ONCE),
    )
    return out


def most_queries(gpu: GpuDevice, rank: int) -> int:
    """How many a program's registers hold the sums of."""
    if gpu.dtype == torch.float32 or rank > 512:
        return 16
    return 64 if gpu.has_large_tiles else 32


def single_queries(gpu: GpuDevice, rank: int, heads: int) -> int:
    """How many heads of a single token a program takes."""
    return min(padded(heads), most_queries(gpu, rank), 16 if gpu.backend == "hip" else 32)


def _tile(gpu: GpuDevice, rank: int, queries: int) -> dict[str, int]:
    row_bytes = (padded(rank) + 64) * gpu.dtype.itemsize
    keys = 32 if (queries + 2 * 32) * row_bytes + (8 << 10) <= gpu.shared_bytes else 16
    stages = 1 if gpu.backend == "hip" else 3 if gpu.has_large_tiles else 2
    return {"QUERIES": queries, "KEYS": keys, "num_stages": stages, "num_warps": 8 if queries * rank > 4096 else 4}


def attend_latents(
    gpu: GpuDevice,
    absorbed: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    tiles: Tiles,
    scale: float,
    growth: torch.Tensor | None,
) -> torch.Tensor:
    """Both parts of the queries are contiguous, and they and the result are [tokens, heads, size]."""
    (_, heads, rank), rope = absorbed.shape, rotary.shape[2]
    out = gpu.empty(*absorbed.shape)
    sums, statistics = (gpu.empty(tiles.split_tiles, heads, width, dtype=torch.float32) for width in (rank, 2))

    def launch(listed: torch.Tensor, programs: int, tokens: int, queries: int, *, splits: bool) -> None:
        latent_attend_kernel[programs, triton.cdiv(tokens * heads, queries)](
            *(absorbed, rotary, cache, listed, tiles.tables, growth, out),
            *((sums, statistics) if splits else (None, None)),
            *(float(scale), heads, rank, rope, KV_BLOCK, padded(rank), padded(rope)),
            **_tile(gpu, rank, queries),
        )

    if tiles.chunks is not None:
        launch(tiles.chunks, tiles.chunk_programs, tiles.chunk_tokens, most_queries(gpu, rank), splits=False)
    launch(tiles.singles, len(tiles.singles) - 1, 1, single_queries(gpu, rank, heads), splits=True)
    dims = min(padded(rank), 128)
    merge_kernel[len(tiles.merges) - 1, heads, triton.cdiv(rank, dims)](
        tiles.merges, sums, statistics, None, out, 0, heads, rank, dims, MOST_SPLITS
    )
    return out


def adapt_heads(factors: Factors, x: torch.Tensor, out: torch.Tensor, tiles: torch.Tensor, *, transposed: bool) -> None:
    """`x` and `out` are [tokens, heads, size], and the latter is contiguous. The factors are of one matrix."""
    adapt_heads_kernel[len(tiles), x.shape[1]](
        *(x, tiles, factors.table, out, x.stride(0), x.stride(1), *x.shape[1:], out.shape[2], transposed),
        *(TILE_ROWS, _RANKS, _COLUMNS),
    )
