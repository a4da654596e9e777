"""Matrix products that torch has no kernel for: quantized weights, and experts.

The weights are the left operand, so a tile is tall however few the tokens are, and they are widened in registers. With
few tokens there are too few tiles to keep the GPU's memory busy. Then each tile's inputs are split among several
programs, and the last to finish adds up their sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.sizes import padded
from tsllm.runners.gpu.kernels.weights import CHUNK, Packed, chunk_factors, int4_halves, piece

_PROGRAMS_EACH = 4  # for a multiprocessor, to have enough loads under way
_MOST_SPLITS = 8
_LEAST_CHUNKS = 4  # in a split
_TILES_TOGETHER = 16  # of tokens, which meet each tile of weights while it is in the L2 cache
_MOST_UNROUNDED_TOKENS = 32  # so few wait for memory, so FP8 products would cost accuracy and gain nothing


class Groups(NamedTuple):
    """Which rows each expert computes."""

    counts: torch.Tensor  # [experts]
    members: torch.Tensor  # [experts, tokens]: of each, the first `count` are rows of the result
    rows: int  # of the result


@triton.jit
def _inputs(x, first, inputs, WIDTH: tl.constexpr):
    columns = first + tl.arange(0, WIDTH)[None, :]
    return tl.trans(tl.load(x[:, None] + columns, columns < inputs, 0.0))


@triton.jit(do_not_specialize=["count", "capacity", "fan", "splits"])
def product_kernel(
    x, x_scales, bias, out, counts, members, partials, arrivals, count, capacity, fan, splits, x_stride, outputs,
    values, scales, offsets, all_rows, inputs,
    FORMAT: tl.constexpr, GROUPS: tl.constexpr, LEVELS: tl.constexpr, PTX: tl.constexpr,
    EXPERTS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    tile, split = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(2) // splits), tl.program_id(2) % splits
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows, is_output = columns, columns < outputs
    if counts is not None:
        experts = tl.arange(0, EXPERTS)
        each = tl.load(counts + experts, experts < all_rows // outputs, 0)
        are_before = tl.cumsum(tl.cdiv(each, TOKENS), 0) <= tile
        expert = tl.sum(are_before.to(tl.int32), 0)
        tile -= tl.sum(tl.where(are_before, tl.cdiv(each, TOKENS), 0), 0)
        count = tl.sum(tl.where(experts == expert, each, 0), 0)
        rows += expert * outputs
    if tile * TOKENS >= count:
        return
    tokens = tile * TOKENS + tl.arange(0, TOKENS)
    is_token, tokens = tokens < count, tl.minimum(tokens, count - 1)
    sources = tokens
    if counts is not None:
        tokens = tl.load(members + expert * capacity + tokens)
        sources = tokens // fan
    own_x = x + sources.to(tl.int64) * x_stride

    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    share = tl.cdiv(tl.cdiv(inputs, DEPTH), splits)
    for step in tl.range(split * share, tl.minimum(split * share + share, tl.cdiv(inputs, DEPTH)), num_stages=STAGES):
        first = step * DEPTH
        if FORMAT == "int4":
            low, high = int4_halves(
                values, scales, offsets, rows, is_output, step, all_rows, GROUPS, LEVELS, PTX, DTYPE
            )
            sums = tl.dot(low, _inputs(own_x, first, inputs, DEPTH // 2), sums, input_precision="ieee")
            sums = tl.dot(high, _inputs(own_x, first + DEPTH // 2, inputs, DEPTH // 2), sums, input_precision="ieee")
        else:
            w = piece(values, scales, rows, is_output, step, all_rows, inputs, FORMAT, GROUPS, PTX, DEPTH, DTYPE)
            if FORMAT == "fp8":
                part = tl.dot(w.to(DTYPE), _inputs(own_x, first, inputs, DEPTH), input_precision="ieee")
                sums += part * chunk_factors(scales, rows, is_output, step, all_rows, GROUPS)
            else:
                sums = tl.dot(w, _inputs(own_x, first, inputs, DEPTH), sums, input_precision="ieee")

    real = is_output[:, None] & is_token[None, :]
    place = tokens.to(tl.int64)[None, :] * outputs + columns[:, None]
    if partials is not None:
        tl.store(partials + split * count * outputs + place, sums, real)
        tl.debug_barrier()
        arrived = arrivals + tile * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrived, 1, sem="acq_rel") < splits - 1:
            return
        tl.debug_barrier()
        tl.store(arrived, 0)
        sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for other in range(splits):
            sums += tl.load(partials + other * count * outputs + place, real, 0.0, cache_modifier=".cg")
    if x_scales is not None:
        sums *= tl.load(x_scales + sources)[None, :]
    if bias is not None:
        sums += tl.load(bias + rows, is_output, 0.0).to(tl.float32)[:, None]
    tl.store(out + place, sums.to(out.dtype.element_ty), real)


@triton.jit
def to_fp8_kernel(x, out, scales, stride, width, LARGEST: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    largest = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        part = tl.load(x + row * stride + first + columns, first + columns < width, 0.0)
        largest = tl.maximum(largest, tl.abs(part.to(tl.float32)))
    scale = tl.maximum(tl.max(largest, 0), 1e-20) / LARGEST
    tl.store(scales + row, scale)
    for first in range(0, width, COLUMNS):
        part = tl.load(x + row * stride + first + columns, first + columns < width, 0.0)
        scaled = tl.minimum(tl.maximum(part.to(tl.float32) * (1 / scale), -LARGEST), LARGEST)
        tl.store(out + row * width + first + columns, scaled.to(out.dtype.element_ty), first + columns < width)


def _to_fp8(gpu: GpuDevice, x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows in FP8, and the scale of each."""
    out, scales = gpu.empty(*x.shape, dtype=dtype), gpu.empty(len(x), dtype=torch.float32)
    to_fp8_kernel[(len(x),)](x, out, scales, x.stride(0), x.shape[1], torch.finfo(dtype).max, 2048)
    return out, scales


def token_tile(gpu: GpuDevice, tokens: int) -> int:
    """Each size is a kernel to compile, so there are few."""
    if tokens <= 16 or gpu.dtype == torch.float32:
        return 16
    return 128 if tokens > 64 and gpu.has_large_tiles else 64


def _tile(gpu: GpuDevice, matrix: Packed, tokens: int, x_bytes: int) -> dict[str, int]:
    outputs = 128 if tokens == 128 else 64
    depth = CHUNK if matrix.format != "floats" or (tokens == 16 and x_bytes < 4) else CHUNK // 2
    stage_bytes = depth * (tokens * x_bytes + outputs * matrix.values.itemsize)
    stages = 2 if gpu.backend == "hip" else max(2, min(4, gpu.shared_bytes * 3 // 4 // stage_bytes))
    return {"TOKENS": tokens, "OUTPUTS": outputs, "DEPTH": depth, "num_warps": outputs // 16, "STAGES": stages}


class Multiplier:
    """Launches products. They share its counters, so they must run one after the other."""

    def __init__(self, gpu: GpuDevice) -> None:
        self._gpu, self._programs = gpu, _PROGRAMS_EACH * gpu.processors
        self._arrivals = gpu.zeros(self._programs, dtype=torch.int32)

    def __call__(
        self, matrix: Packed, x: torch.Tensor, groups: Groups | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """x @ matrix.T + bias. With groups, x has a row for each row of the result, or one for every few."""
        gpu, count, x_scales = self._gpu, groups.rows if groups else len(x), None
        each = triton.cdiv(count, matrix.count)
        if matrix.format == "fp8" and each > _MOST_UNROUNDED_TOKENS:
            x, x_scales = _to_fp8(gpu, x, matrix.values.dtype)
        tile = _tile(gpu, matrix, token_tile(gpu, each), x.itemsize)
        across, down = triton.cdiv(count, tile["TOKENS"]), triton.cdiv(matrix.outputs, tile["OUTPUTS"])
        splits = 1
        if groups:  # each expert's last tile may be nearly empty
            across = min(count, across + matrix.count)
        elif tile["TOKENS"] < 128:
            splits = max(
                1, min(self._programs // (across * down), matrix.inputs // CHUNK // _LEAST_CHUNKS, _MOST_SPLITS)
            )
        out, together = gpu.empty(count, matrix.outputs, dtype=dtype), min(across, _TILES_TOGETHER)
        product_kernel[together, down, triton.cdiv(across, together) * splits](
            *(x, x_scales, matrix.bias, out, *(groups[:2] if groups else (None, None))),
            *((gpu.empty(splits, *out.shape, dtype=torch.float32), self._arrivals) if splits > 1 else (None, None)),
            *(count, groups.members.shape[1] if groups else 0, count // len(x), splits, x.stride(0), matrix.outputs),
            EXPERTS=padded(matrix.count),
            **matrix.arguments(gpu),
            **tile,
        )
        return out
