"""The residual stream's sums and norms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once


class LoadedNorm(NamedTuple):
    """An RMS norm, or with a bias a layer norm. Without a weight it changes nothing."""

    weight: torch.Tensor | None = None
    eps: float = 0.0
    bias: torch.Tensor | None = None


NO_NORM = LoadedNorm()


@triton.jit
def _rms(x, weight, eps, columns, WIDTH: tl.constexpr):
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * tl.load(weight + columns, columns < WIDTH, 0.0)
    return x


@triton.jit
def _norm(x, weight, eps, bias, columns, WIDTH: tl.constexpr):
    if bias is not None:
        x = tl.where(columns < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x = _rms(x, weight, eps, columns, WIDTH)
    if bias is not None:
        x += tl.load(bias + columns, columns < WIDTH, 0.0)
    return x


@triton.jit(do_not_specialize=["count"])
def add_norm_kernel(
    stream, first, second, total, normed, count, first_stride, second_stride, scale, total_scale,
    first_weight, first_eps, second_weight, second_eps, post_weight, post_eps, sum_weight, sum_eps, sum_bias,
    next_weight, next_eps, next_bias, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    real = (rows < count) & (columns < WIDTH)
    x = tl.load(first + rows * first_stride + columns, real, 0.0).to(tl.float32)
    x = _rms(x, first_weight, first_eps, columns, WIDTH)
    if second is not None:
        other = tl.load(second + rows * second_stride + columns, real, 0.0).to(tl.float32)
        x += _rms(other, second_weight, second_eps, columns, WIDTH)
    x = scale * _rms(x, post_weight, post_eps, columns, WIDTH)
    x += tl.load(stream + rows * WIDTH + columns, real, 0.0).to(tl.float32)
    x = _norm(x, sum_weight, sum_eps, sum_bias, columns, WIDTH)
    x *= total_scale
    tl.store(total + rows * WIDTH + columns, x.to(total.dtype.element_ty), real)
    if next_weight is not None:
        x = _norm(x, next_weight, next_eps, next_bias, columns, WIDTH)
        tl.store(normed + rows * WIDTH + columns, x.to(normed.dtype.element_ty), real)


@triton.jit(do_not_specialize=["count"])
def norm_kernel(
    source, gate, out, count, stride, gate_stride, weight, eps, bias,
    RUNS: tl.constexpr, SIGMOID: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    runs, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    real, within = (runs < count) & (columns < WIDTH), runs % RUNS * WIDTH + columns
    x = tl.load(source + runs // RUNS * stride + within, real, 0.0).to(tl.float32)
    x = _norm(x, weight, eps, bias, columns, WIDTH)
    if gate is not None:
        g = tl.load(gate + runs // RUNS * gate_stride + within, real, 0.0).to(tl.float32)
        x *= tl.sigmoid(g)
        if not SIGMOID:
            x *= g
    tl.store(out + runs * WIDTH + columns, x.to(out.dtype.element_ty), real)


def _tile(width: int) -> dict[str, int]:
    columns = padded(width)
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": rows_at_once(width), "num_warps": 8 if columns > 2048 else 4}


def add_norm(
    stream: torch.Tensor,
    branches: Sequence[tuple[torch.Tensor, LoadedNorm]],
    *,
    post_norm: LoadedNorm,
    scale: float,
    sum_norm: LoadedNorm,
    total_scale: float,
    next_norm: LoadedNorm,
) -> tuple[torch.Tensor, torch.Tensor]:
    """total_scale * sum_norm(stream + scale * post_norm(the sum of one or two normed branches)), and its next_norm."""
    (first, first_norm), *others = branches
    ((second, second_norm),) = others or [(None, NO_NORM)]
    total, tile = torch.empty_like(stream), _tile(stream.shape[1])
    normed = total if next_norm.weight is None else torch.empty_like(stream)
    add_norm_kernel[(triton.cdiv(len(stream), tile["ROWS"]),)](
        *(stream, first, second, total, normed, len(stream)),
        *(first.stride(0), 0 if second is None else second.stride(0), float(scale), float(total_scale)),
        *(*first_norm[:2], *second_norm[:2], *post_norm[:2], *sum_norm, *next_norm),
        **tile,
    )
    return total, normed


def rms_norm(
    x: torch.Tensor, norm: LoadedNorm, gate: torch.Tensor | None = None, *, sigmoid: bool = False
) -> torch.Tensor:
    """Each run of the weight's size by itself. The gate's SiLU, or its sigmoid, multiplies the result."""
    if norm.weight is None:
        return x
    out, tile, runs = x.new_empty(x.shape), _tile(len(norm.weight)), x.shape[1] // len(norm.weight)
    norm_kernel[(triton.cdiv(len(x) * runs, tile["ROWS"]),)](
        *(x, gate, out, len(x) * runs, x.stride(0), 0 if gate is None else gate.stride(0), *norm, runs, sigmoid),
        **tile,
    )
    return out
