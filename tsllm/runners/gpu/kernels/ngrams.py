"""Hashed n-gram embeddings: the rows of the table, and the gate between an embedding and each residual stream."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.hyper_connections import normed_stream, stream_tile
from tsllm.runners.gpu.kernels.norms import LoadedNorm
from tsllm.runners.gpu.kernels.sizes import padded

_HASHES_AT_ONCE = 512


@triton.jit(do_not_specialize=["count", "boundary"])
def hash_kernel(
    recent, multipliers, sizes, offsets, live, out, count, boundary,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, heads = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    lengths, is_head = 2 + heads // (HEADS // (LONGEST - 1)), heads < HEADS
    hashes, is_cut_off = tl.zeros((ROWS, COLUMNS), tl.int64), rows < 0
    for age in tl.static_range(LONGEST):
        token = tl.load(recent + rows * LONGEST + age, rows < tl.load(live), 1.0).to(tl.int64) - 1
        if age > 0:
            is_cut_off |= (token < 0) | (token == boundary)
        hashes ^= tl.where(age < lengths, tl.where(is_cut_off, boundary, token) * tl.load(multipliers + age), 0)
    size = tl.load(sizes + heads, is_head, 1)
    rest = hashes % size  # which has the sign of the hash
    row = tl.load(offsets + heads, is_head, 0) + tl.where(rest < 0, rest + size, rest)
    tl.store(out + rows * HEADS + heads, row, (rows < count) & is_head)


@triton.jit(do_not_specialize=["count"])
def ngram_gate_kernel(
    source, keys, values, gated, normed, count, key_stride, value_stride,
    key_weight, key_eps, query_weight, query_eps, filter_weight, filter_eps,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    runs, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    real, rows, within = (runs < count) & (columns < WIDTH), runs // STREAMS, runs % STREAMS * WIDTH + columns
    key = tl.load(keys + rows * key_stride + within, real, 0.0).to(tl.float32)
    key = normed_stream(key, key_weight, key_eps, within, real, WIDTH)
    query = tl.load(source + runs * WIDTH + columns, real, 0.0).to(tl.float32)
    query = normed_stream(query, query_weight, query_eps, within, real, WIDTH)
    score = tl.sum(key * query, 1)[:, None] * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, 0.0)))
    x = gate * tl.load(values + rows * value_stride + columns, real, 0.0).to(tl.float32)
    tl.store(gated + runs * WIDTH + columns, x.to(gated.dtype.element_ty), real)
    x = normed_stream(x, filter_weight, filter_eps, within, real, WIDTH)
    tl.store(normed + runs * WIDTH + columns, x.to(normed.dtype.element_ty), real)


def hash_ngrams(
    recent: torch.Tensor, constants: Sequence[torch.Tensor], boundary: int, live: torch.Tensor
) -> torch.Tensor:
    """[tokens, heads] in int64: the table's rows. `constants` are those of an NgramHash.

    `recent` has each token and then those before it, plus 1, with 0 before a sequence's start.
    """
    (count, longest), heads = recent.shape, len(constants[1])
    out, rows = recent.new_empty((count, heads), dtype=torch.int64), max(1, _HASHES_AT_ONCE // padded(heads))
    hash_kernel[(triton.cdiv(count, rows),)](
        recent, *constants, live, out, count, boundary, longest, heads, padded(heads), rows
    )
    return out


def gate_ngrams(
    x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, norms: Sequence[LoadedNorm]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each stream's gated value, and that after the filter's norm. `norms` are the key's, the query's and that."""
    gated, normed, streams = torch.empty_like(x), torch.empty_like(x), x.shape[1] // values.shape[1]
    tile, count = stream_tile(streams, values.shape[1]), len(x) * streams
    ngram_gate_kernel[(triton.cdiv(count, tile["ROWS"]),)](
        *(x, keys, values, gated, normed, count, keys.stride(0), values.stride(0)),
        *(each for norm in norms for each in norm[:2]),
        **tile,
    )
    return gated, normed
