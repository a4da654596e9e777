"""How matrices lie on the GPU, and the code that widens a piece of one inside a kernel.

    floats       [rows, inputs]
    int8, fp8    [rows, inputs in whole chunks]
    int4         [chunks, rows, 64]: byte i holds inputs i and 64 + i of its chunk, so a tile is one run of memory
    scales       [chunks, rows, 4] in the GPU's dtype, or [chunks, rows, 1] in float32; and offsets likewise

Triton fetches a load ahead of its use only if each thread has four bytes of it, which is why scales have those forms.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.device import GpuDevice

CHUNK = 128  # inputs
_HALF = tl.constexpr(CHUNK // 2)


@dataclass(frozen=True)
class Packed:
    """`count` matrices of one shape, with their rows end to end."""

    format: str
    count: int
    outputs: int  # a multiple of 16
    inputs: int
    values: torch.Tensor
    scales: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    levels: tuple[int, ...] = ()  # what each 4-bit index stands for

    def arguments(self, gpu: GpuDevice) -> dict[str, object]:
        """What each kernel that reads a matrix takes."""
        has_ptx = gpu.backend == "cuda" and gpu.dtype.itemsize == 2 and self.format in ("int8", "int4")
        return {
            "values": self.values,
            "scales": self.scales,
            "offsets": self.offsets,
            "all_rows": self.count * self.outputs,
            "inputs": self.inputs,
            "FORMAT": self.format,
            "GROUPS": 0 if self.scales is None else self.scales.shape[2],
            "LEVELS": sum((level & 255) << 8 * index for index, level in enumerate(self.levels)),
            "PTX": "" if not has_ptx else int4_code(self.levels, gpu.dtype) if self.levels else int8_code(gpu.dtype),
        }


@functools.cache
def int8_code(dtype: torch.dtype) -> str:
    """PTX that turns two signed bytes ($1) into floats ($0), in under half the instructions of Triton's conversion.

    Below the exponent of a power of two, a byte's low seven bits add to that number. Its sign bit there adds 128.
    """
    name, power = ("bf16x2", 128) if dtype == torch.bfloat16 else ("f16x2", 1024)
    base, minus_one = (torch.tensor([each, each], dtype=dtype).view(torch.uint32).item() for each in (power, -1))
    lines = ["cvt.u32.u16 a, $1", "prmt.b32 a, a, 0, 0x4140", f"lop3.b32 b, a, 0x800080, {base:#x}, 0xea"]
    lines += [f"lop3.b32 a, a, 0x7f007f, {base:#x}, 0xea", f"mov.b32 c, {minus_one:#x}", f"fma.rn.{name} $0, b, c, a"]
    return "{ .reg .b32 a, b, c; " + "; ".join(lines) + "; }"


@functools.cache
def int4_code(levels: tuple[int, ...], dtype: torch.dtype) -> str:
    """PTX that turns two bytes ($2) into the levels of their low halves ($0) and of their high halves ($1).

    `prmt` picks four bytes out of eight by four nibbles. So the levels' low bytes and their high bytes are two tables
    in registers, and a weight costs under three instructions where shifts and a conversion would cost eight. The
    tables are made from a zero that the assembler cannot see, or it would load them anew for each use.
    """
    planes = torch.tensor(levels, dtype=dtype).view(torch.uint8).numpy().reshape(16, 2).T
    lines = ["mov.u32 zero, %lanemask_lt", "shr.u32 zero, zero, 31", "cvt.u32.u16 a, $2", "and.b32 within, a, 0x7777"]
    lines += ["shr.u32 half, a, 1", "lop3.b32 half, half, 0x4444, 0x3210, 0xea"]
    for name, plane in zip(("low", "high"), planes, strict=True):
        for part, (first, second) in zip("ab", np.ascontiguousarray(plane).view("<u4").reshape(2, 2), strict=True):
            lines += [f"or.b32 {part}, zero, {first:#x}", f"prmt.b32 {part}, {part}, {second:#x}, within"]
        lines.append(f"prmt.b32 {name}, a, b, half")
    lines += ["prmt.b32 $0, low, high, 0x6240", "prmt.b32 $1, low, high, 0x7351"]
    return "{ .reg .b32 zero, within, half, a, b, low, high; " + "; ".join(lines) + "; }"


@triton.jit
def _level(index, LEVELS: tl.constexpr, DTYPE: tl.constexpr):
    """LEVELS is sixteen bytes as one number."""
    words = tl.zeros(index.shape, tl.int32)
    for word in tl.static_range(4):
        words = tl.where(index >> 2 == word, ((LEVELS >> 32 * word) + 2**31) % 2**32 - 2**31, words)
    return (words << 24 - 8 * (index & 3) >> 24).to(DTYPE)


@triton.jit
def chunk_factors(factors, rows, real, chunk, all_rows, GROUPS: tl.constexpr):
    place = factors + ((chunk * all_rows + rows) * GROUPS)[:, None] + tl.arange(0, GROUPS)[None, :]
    return tl.load(place, real[:, None], 0.0)


@triton.jit
def _spread(few, WIDTH: tl.constexpr):
    """Each weight's own of a few factors for each row."""
    ROWS: tl.constexpr = few.shape[0]
    return tl.reshape(tl.broadcast_to(few[:, :, None], (ROWS, few.shape[1], WIDTH // few.shape[1])), (ROWS, WIDTH))


@triton.jit
def _spread_halves(factors, rows, real, chunk, all_rows, GROUPS: tl.constexpr, DTYPE: tl.constexpr):
    low = chunk_factors(factors, rows, real, chunk, all_rows, GROUPS).to(DTYPE)
    high = low
    if GROUPS > 1:
        low, high = tl.split(tl.permute(tl.reshape(low, (rows.shape[0], 2, GROUPS // 2)), (0, 2, 1)))
    return _spread(low, _HALF), _spread(high, _HALF)


@triton.jit
def int4_halves(
    values, scales, offsets, rows, real, chunk, all_rows,
    GROUPS: tl.constexpr, LEVELS: tl.constexpr, PTX: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """The weights of both halves of a chunk."""
    start = values + tl.cast(chunk, tl.int64) * all_rows * _HALF
    packed = tl.load(start + rows[:, None] * _HALF + tl.arange(0, _HALF)[None, :], real[:, None], 0)
    if PTX != "":
        low, high = tl.inline_asm_elementwise(PTX, "=r,=r,h", [packed], (DTYPE.value, DTYPE.value), True, 2)
    else:
        low, high = _level(packed.to(tl.int32) & 15, LEVELS, DTYPE), _level(packed.to(tl.int32) >> 4, LEVELS, DTYPE)
    low_scales, high_scales = _spread_halves(scales, rows, real, chunk, all_rows, GROUPS, DTYPE)
    low, high = low * low_scales, high * high_scales
    if offsets is not None:
        low_offsets, high_offsets = _spread_halves(offsets, rows, real, chunk, all_rows, GROUPS, DTYPE)
        low, high = low + low_offsets, high + high_offsets
    return low, high


@triton.jit
def piece(
    values, scales, rows, real, number, all_rows, inputs,
    FORMAT: tl.constexpr, GROUPS: tl.constexpr, PTX: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """A run of WIDTH weights of each row, which is a chunk unless they are floats. Those in fp8 are not scaled yet."""
    columns = number * WIDTH + tl.arange(0, WIDTH)[None, :]
    if FORMAT == "floats":
        w = tl.load(values + rows.to(tl.int64)[:, None] * inputs + columns, real[:, None] & (columns < inputs), 0.0)
    else:
        w = tl.load(
            values + rows.to(tl.int64)[:, None] * (tl.cdiv(inputs, WIDTH) * WIDTH) + columns, real[:, None], 0.0
        )
    if FORMAT == "int8":
        if PTX != "":
            w = tl.inline_asm_elementwise(PTX, "=r,h", [w], DTYPE.value, True, 2)
        w = w.to(DTYPE) * _spread(chunk_factors(scales, rows, real, number, all_rows, GROUPS).to(DTYPE), WIDTH)
    return w


@triton.jit(do_not_specialize=["count"])
def look_up_kernel(
    tokens, sampled, out, count, scale, values, scales, offsets, all_rows, inputs,
    FORMAT: tl.constexpr, GROUPS: tl.constexpr, LEVELS: tl.constexpr, PTX: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    index, chunk = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    real = index < count
    rows = tl.load(tokens + index, real, 0)
    rows = tl.where(rows < 0, tl.maximum(tl.load(sampled - 1 - rows, rows < 0, 0), 0), rows)
    if FORMAT == "int4":
        low, high = int4_halves(values, scales, offsets, rows, real, chunk, all_rows, GROUPS, LEVELS, PTX, DTYPE)
        x = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (ROWS, 2 * _HALF)).to(tl.float32)
    else:
        x = piece(values, scales, rows, real, chunk, all_rows, inputs, FORMAT, GROUPS, PTX, 2 * _HALF, DTYPE).to(
            tl.float32
        )
    if FORMAT == "fp8":
        x *= chunk_factors(scales, rows, real, chunk, all_rows, GROUPS)
    columns = chunk * 2 * _HALF + tl.arange(0, 2 * _HALF)[None, :]
    tl.store(
        out + index.to(tl.int64)[:, None] * inputs + columns, (x * scale).to(DTYPE), real[:, None] & (columns < inputs)
    )


def look_up(gpu: GpuDevice, table: Packed, tokens: torch.Tensor, sampled: torch.Tensor, scale: float) -> torch.Tensor:
    """The tokens' rows, scaled. A token of -1 - i stands for sampled[i]."""
    out, rows = gpu.empty(len(tokens), table.inputs), 32
    look_up_kernel[triton.cdiv(len(tokens), rows), triton.cdiv(table.inputs, CHUNK)](
        tokens, sampled, out, len(tokens), float(scale), **table.arguments(gpu), ROWS=rows
    )
    return out
