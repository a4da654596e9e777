"""Several residual streams, which lie side by side in each row: their norm, their mix, and what is added to them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.norms import LoadedNorm
from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once

_MOST_COLUMNS = 1024


@triton.jit
def normed_stream(x, weight, eps, within, real, WIDTH: tl.constexpr):
    """Each row of `x` is one stream of one token, and `within` has its columns among those of all streams."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * tl.load(weight + within, real, 0.0)


@triton.jit(do_not_specialize=["count"])
def stream_norm_kernel(
    source, out, count, weight, eps,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    runs, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    real = (runs < count) & (columns < WIDTH)
    x = tl.load(source + runs * WIDTH + columns, real, 0.0).to(tl.float32)
    x = normed_stream(x, weight, eps, runs % STREAMS * WIDTH + columns, real, WIDTH)
    tl.store(out + runs * WIDTH + columns, x.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["count"])
def mix_kernel(
    normed, gates, out, count, gate_stride,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, total = (rows < count) & (columns < WIDTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    for stream in range(STREAMS):
        gate = tl.load(gates + rows * gate_stride + stream * WIDTH + columns, real, 0.0).to(tl.float32)
        x = tl.load(normed + (rows * STREAMS + stream) * WIDTH + columns, real, 0.0).to(tl.float32)
        total += x * tl.sigmoid(gate / STREAMS)
    tl.store(out + rows * WIDTH + columns, (total / STREAMS).to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["count"])
def inject_kernel(
    source, first, second, logits, out, count, first_stride, second_stride, logit_stride,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (rows < count) & (columns < WIDTH)
    added = tl.load(first + rows * first_stride + columns, real, 0.0).to(tl.float32)
    if second is not None:
        added += tl.load(second + rows * second_stride + columns, real, 0.0).to(tl.float32)
    for stream in range(STREAMS):
        logit = tl.load(logits + rows * logit_stride + stream, rows < count, 0.0).to(tl.float32)
        place = (rows * STREAMS + stream) * WIDTH + columns
        x = tl.load(source + place, real, 0.0).to(tl.float32) + 2 * tl.sigmoid(logit / STREAMS) * added
        tl.store(out + place, x.to(out.dtype.element_ty), real)


def stream_tile(streams: int, width: int) -> dict[str, int]:
    """For a kernel whose programs take whole streams."""
    columns, rows = padded(width), rows_at_once(width)
    warps = 16 if columns > 4096 else 8 if columns > 2048 else 4
    return {"STREAMS": streams, "WIDTH": width, "COLUMNS": columns, "ROWS": rows, "num_warps": warps}


def _pieces(count: int, streams: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the tile of a kernel whose programs take some columns of every stream."""
    columns = min(padded(width), _MOST_COLUMNS)
    rows = rows_at_once(columns)
    grid = triton.cdiv(count, rows), triton.cdiv(width, columns)
    return grid, {"STREAMS": streams, "WIDTH": width, "COLUMNS": columns, "ROWS": rows}


def norm_streams(x: torch.Tensor, norm: LoadedNorm, streams: int) -> torch.Tensor:
    """Each stream by itself, with its own part of the weight. `x` is contiguous."""
    out, tile, count = torch.empty_like(x), stream_tile(streams, x.shape[1] // streams), len(x) * streams
    stream_norm_kernel[(triton.cdiv(count, tile["ROWS"]),)](x, out, count, *norm[:2], **tile)
    return out


def mix_streams(normed: torch.Tensor, gates: torch.Tensor, streams: int) -> torch.Tensor:
    """The mean over the streams of normed * sigmoid(gates / streams)."""
    out = normed.new_empty((len(normed), normed.shape[1] // streams))
    grid, tile = _pieces(len(out), streams, out.shape[1])
    mix_kernel[grid](normed, gates, out, len(out), gates.stride(0), **tile)
    return out


def inject_streams(x: torch.Tensor, outs: Sequence[torch.Tensor], logits: torch.Tensor) -> torch.Tensor:
    """Each stream, plus the sum of one or two branches' results times its 2 * sigmoid(logit / streams)."""
    (first, *others), out = outs, torch.empty_like(x)
    (second,) = others or [None]
    grid, tile = _pieces(len(x), logits.shape[1], first.shape[1])
    strides = (0 if each is None else each.stride(0) for each in (first, second, logits))
    inject_kernel[grid](x, first, second, logits, out, len(x), *strides, **tile)
    return out
