"""Paged attention.

A program takes some queries that share a KV head, so each key is read once for all of a group's heads. The host lists
the work in tiles: one for each span of a single token, and one for every few tokens of the longer spans. The keys of a
single token that has more than its share are split among several tiles, whose sums a second kernel merges.

A cache is [blocks, KV heads, ...]. For each block and head it has KV_BLOCK keys, and then KV_BLOCK values.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.sizes import padded

# A tile is: first row, tokens, first position, the start of its first block table, the distance to its table in the
# next cache group, split, splits, and the place of its sums.
# A merge is: row, splits, and the place of the first's sums. Each list starts with a row that holds its length.
TILE_FIELDS, MERGE_FIELDS = 8, 4
MOST_SPLITS = 64
_KEYS_BYTES = 16 << 10  # in one run
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Scoring:
    """How a block's queries meet its keys."""

    scale: float
    window: int
    softcap: float
    sinks: torch.Tensor | None  # float32
    table: int = 0  # the number of its cache group among the paged ones
    bias: torch.Tensor | None = None  # float32 [heads, 2 * n + 1], for a key's position less the query's from -n to n


@triton.jit
def _finish(x, gate, gate_stride, out, row, column, real, WIDTH: tl.constexpr):
    if gate is not None:
        x *= tl.sigmoid(tl.load(gate + row * gate_stride + column, real, 0.0).to(tl.float32))
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), real)


@triton.jit
def attend_kernel(
    queries, cache, tiles, tables, horizons, sinks, gate, out, sums, statistics, gate_stride, scale, window,
    bias, BIAS_REACH: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, TABLE: tl.constexpr,
    SLIDES: tl.constexpr, SOFTCAP: tl.constexpr, PAGE: tl.constexpr, DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head, first_query, dims = tl.program_id(0) % KV_HEADS, tl.program_id(1) * QUERIES, tl.arange(0, DIMS)[None, :]
    value_dims = tl.arange(0, VALUE_DIMS)[None, :]
    first_tile, programs = tl.program_id(0) // KV_HEADS, tl.num_programs(0) // KV_HEADS
    for number in tl.range(first_tile, tl.load(tiles), programs, disable_licm=True):  # hoisting would cost registers
        tile = tiles + 8 * (1 + number)
        count, position, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
        if TABLE > 0:
            table += TABLE * tl.load(tile + 4)
        if first_query < count * GROUP:
            # Query i is head i % GROUP of token i // GROUP. Those past the last repeat its token, and are not stored.
            index = first_query + tl.arange(0, QUERIES)
            token, head = tl.minimum(index // GROUP, count - 1), kv_head * GROUP + index % GROUP
            row, column = (tl.load(tile) + token).to(tl.int64), head[:, None] * SIZE + dims
            q = tl.load(queries + row[:, None] * (KV_HEADS * GROUP * SIZE) + column, dims < SIZE, 0.0)
            last_seen = position + token
            if horizons is not None:
                last_seen = tl.load(horizons + row)
            start, stop = 0, tl.max(last_seen, 0) + 1
            if SLIDES:
                start = tl.maximum(position + first_query // GROUP + 1 - window, 0)

            top = tl.full((QUERIES,), -1e30, tl.float32)  # finite, for a query that sees none of these keys
            total = tl.zeros((QUERIES,), tl.float32)
            if sinks is not None:
                top = tl.load(sinks + head) * _LOG2_E
                total += tl.where(tl.load(tile + 5) == 0, 1.0, 0.0)
            if sums is not None:
                share = tl.cdiv(tl.cdiv(stop - start, tl.load(tile + 6)), KEYS) * KEYS
                start += tl.load(tile + 5) * share
                stop = tl.minimum(start + share, stop)

            x = tl.zeros((QUERIES, VALUE_DIMS), tl.float32)
            for first_key in range(start, stop, KEYS):
                seen = first_key + tl.arange(0, KEYS)
                block = tl.load(table + seen // PAGE, seen < stop, 0).to(tl.int64)
                page = block * KV_HEADS + kv_head
                if VALUE_SIZE == SIZE:  # one set of addresses serves keys and values, which spares registers
                    place = cache + ((page * 2 * PAGE + seen % PAGE) * SIZE)[:, None] + dims
                else:
                    place = cache + (page * PAGE * (SIZE + VALUE_SIZE) + seen % PAGE * SIZE)[:, None] + dims
                cached = (seen < stop)[:, None] & (dims < SIZE)
                scores = tl.dot(q, tl.trans(tl.load(place, cached, 0.0)), input_precision="ieee")
                if SOFTCAP > 0:
                    scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
                else:
                    scores *= scale * _LOG2_E
                if bias is not None:
                    offset = tl.maximum(seen[None, :] - (position + token)[:, None], -BIAS_REACH)
                    own = bias + (head * (2 * BIAS_REACH + 1) + BIAS_REACH)[:, None]
                    scores += tl.load(own + tl.minimum(offset, BIAS_REACH)) * _LOG2_E
                visible = seen[None, :] <= last_seen[:, None]  # a split ends where a run of KEYS does
                if SLIDES:
                    visible &= seen[None, :] > (position + token - window)[:, None]
                scores = tl.where(visible, scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
                if VALUE_SIZE != SIZE:
                    place = cache + (page * PAGE * (SIZE + VALUE_SIZE) + seen % PAGE * VALUE_SIZE)[:, None] + value_dims
                    cached = (seen < stop)[:, None] & (value_dims < VALUE_SIZE)
                v = tl.load(place + PAGE * SIZE, cached, 0.0)
                x = tl.dot(weights.to(v.dtype), v, x * fade[:, None], input_precision="ieee")
                top, total = new_top, total * fade + tl.sum(weights, 1)

            real, is_value = index < count * GROUP, value_dims < VALUE_SIZE
            if sums is not None:
                is_split = tl.full((QUERIES,), tl.load(tile + 6), tl.int32) > 1
                part = tl.load(tile + 7) * (KV_HEADS * GROUP) + head
                tl.store(statistics + 2 * part, top, real & is_split)
                tl.store(statistics + 2 * part + 1, total, real & is_split)
                tl.store(sums + part[:, None] * VALUE_SIZE + value_dims, x, (real & is_split)[:, None] & is_value)
                real &= ~is_split
            x, column, stored = x / total[:, None], head[:, None] * VALUE_SIZE + value_dims, real[:, None] & is_value
            _finish(x, gate, gate_stride, out, row[:, None], column, stored, KV_HEADS * GROUP * VALUE_SIZE)


@triton.jit
def merge_kernel(
    merges, sums, statistics, gate, out, gate_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < tl.load(merges):
        merge, head = merges + 4 * (1 + tl.program_id(0)), tl.program_id(1)
        split, dims = tl.arange(0, SPLITS), tl.program_id(2) * DIMS + tl.arange(0, DIMS)
        part, used = (tl.load(merge + 2) + split) * HEADS + head, split < tl.load(merge + 1)
        top, total = tl.load(statistics + 2 * part, used, -1e30), tl.load(statistics + 2 * part + 1, used, 0.0)
        fade = tl.exp2(top - tl.max(top, 0))
        parts = tl.load(sums + part[:, None] * SIZE + dims[None, :], used[:, None] & (dims[None, :] < SIZE), 0.0)
        x = tl.sum(parts * fade[:, None], 0) / tl.sum(total * fade, 0)
        _finish(x, gate, gate_stride, out, tl.load(merge).to(tl.int64), head * SIZE + dims, dims < SIZE, HEADS * SIZE)


def chunk_queries(gpu: GpuDevice, size: int, *, has_gate: bool = False) -> int:
    """How many queries a program takes of a longer span: what its registers hold.

    Hopper's wgmma multiplies 64 rows for every four warps, and with fewer queries Triton falls back to the slower mma.
    Eight warps hold the sums of 128 queries for heads of 256. They hold those of 64 if the heads are of 512, or must
    leave room for a gate.
    """
    if gpu.dtype == torch.float32:
        return 32 if size <= 64 else 16
    if gpu.has_large_tiles and size <= 512:
        return 128 if size <= (128 if has_gate else 256) else 64
    return 32 if size > 128 else 128 if gpu.backend == "hip" else 64


def chunk_tokens(gpu: GpuDevice, size: int, group: int) -> int:
    """The tokens that those queries are of, if `group` heads share each KV head."""
    return chunk_queries(gpu, size) // group


def keys_and_values(cache: torch.Tensor, key_size: int) -> list[torch.Tensor]:
    """Two views of a cache, each [blocks, KV_BLOCK, KV heads, size]."""
    parts = cache.flatten(2).tensor_split([KV_BLOCK * key_size], 2)
    return [part.unflatten(2, (KV_BLOCK, -1)).transpose(1, 2) for part in parts]


def _tile(gpu: GpuDevice, size: int, queries: int) -> dict[str, int]:
    """Triton shares the stages between a table's loads and those of its keys: five hold two runs of keys, three one."""
    dims, row_bytes = padded(size), padded(size) * gpu.dtype.itemsize
    if dims > 128 and queries >= 64:  # wgmma reads keys from shared memory, which holds two runs of these
        return {"QUERIES": queries, "KEYS": 2 * _KEYS_BYTES // row_bytes, "num_stages": 3, "num_warps": 8}
    is_small = (queries, dims, gpu.backend) == (16, 64, "cuda")  # at 64 keys, ptxas spills to fit one more program
    most_keys = 128 if is_small else 32 if queries == 64 else 64
    keys = max(16, min(most_keys, _KEYS_BYTES // row_bytes))
    has_room = (queries + 4 * keys) * row_bytes + _KEYS_BYTES <= gpu.shared_bytes
    stages = 1 if gpu.backend == "hip" else 5 if has_room and queries == 16 else 3 if has_room else 2
    warps = 8 if dims > 256 or (queries == 128 and gpu.backend == "cuda") else 4
    return {"QUERIES": queries, "KEYS": keys, "num_stages": stages, "num_warps": warps}


@dataclass(frozen=True)
class Tiles:
    """A step's attention, as the host has listed it."""

    tables: torch.Tensor
    singles: torch.Tensor
    merges: torch.Tensor
    split_tiles: int  # the most that there may be
    chunks: torch.Tensor | None  # None in a step of single tokens
    chunk_tokens: int  # the most in one tile
    chunk_programs: int  # fewer than there may be tiles, since a program that finds no work costs time too


def attend(
    gpu: GpuDevice,
    queries: torch.Tensor,
    cache: torch.Tensor,
    tiles: Tiles,
    scoring: Scoring,
    gate: torch.Tensor | None,
    horizons: torch.Tensor | None,
) -> torch.Tensor:
    """The queries are contiguous, and they and the result are [tokens, heads, size].

    `horizons` has the last position that each token sees, where that is not its own.
    """
    (_, heads, size), kv_heads = queries.shape, cache.shape[1]
    group, value_size = heads // kv_heads, math.prod(cache.shape[2:]) // KV_BLOCK - size
    out, gate_stride = gpu.empty(len(queries), heads, value_size), 0 if gate is None else gate.stride(0)
    sums, statistics = (gpu.empty(tiles.split_tiles, heads, width, dtype=torch.float32) for width in (value_size, 2))
    larger = max(size, value_size)

    def launch(listed: torch.Tensor, programs: int, tokens: int, rows: int, *, splits: bool) -> None:
        attend_kernel[programs * kv_heads, triton.cdiv(tokens * group, rows)](
            *(queries, cache, listed, tiles.tables, None if splits else horizons, scoring.sinks, gate, out),
            *((sums, statistics) if splits else (None, None)),
            *(gate_stride, float(scoring.scale), scoring.window),
            *(scoring.bias, 0 if scoring.bias is None else scoring.bias.shape[1] // 2),
            *(kv_heads, group, size, value_size, scoring.table),
            *(int(scoring.window > 0), float(scoring.softcap), KV_BLOCK, padded(size), padded(value_size)),
            **_tile(gpu, larger, rows),
        )

    if tiles.chunks is not None:
        rows = chunk_queries(gpu, larger, has_gate=gate is not None)
        launch(tiles.chunks, tiles.chunk_programs, tiles.chunk_tokens, rows, splits=False)
    launch(tiles.singles, len(tiles.singles) - 1, 1, 16, splits=True)
    dims = min(padded(value_size), 128)
    merge_kernel[len(tiles.merges) - 1, heads, triton.cdiv(value_size, dims)](
        tiles.merges, sums, statistics, gate, out, gate_stride, heads, value_size, dims, MOST_SPLITS
    )
    return out
