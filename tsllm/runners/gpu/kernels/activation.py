"""The gated activation."""

import torch
import triton
import triton.language as tl

from tsllm.models.blocks import Activation
from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once

_MOST_COLUMNS = 1024


@triton.jit(do_not_specialize=["count"])
def activation_kernel(
    gate, up, row_gate, out, count, width, gate_stride, up_stride, row_gate_stride,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, EXACT: tl.constexpr,
    RELU2: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (rows < count) & (columns < width)
    g = tl.load(gate + rows * gate_stride + columns, real, 0.0).to(tl.float32)
    if LIMIT > 0:
        g = tl.minimum(g, LIMIT)
    if RELU2:
        x = g * tl.maximum(g, 0.0)
    elif EXACT:
        x = g * 0.5 * (1 + tl.erf(g * 0.7071067811865476))
    else:
        x = g * tl.sigmoid(g * (LINEAR + CUBIC * g * g))
    if up is not None:
        u = tl.load(up + rows * up_stride + columns, real, 0.0).to(tl.float32)
        if LIMIT > 0:
            u = tl.minimum(tl.maximum(u, -LIMIT), LIMIT)
        x *= u + UP_OFFSET
    if row_gate is not None:
        x *= tl.sigmoid(tl.load(row_gate + rows * row_gate_stride, rows < count, 0.0).to(tl.float32))
    tl.store(out + rows * width + columns, x.to(out.dtype.element_ty), real)


def activate(
    f: Activation, gate: torch.Tensor, up: torch.Tensor | None, row_gate: torch.Tensor | None = None
) -> torch.Tensor:
    """The sigmoid of `row_gate`, which has one column, multiplies each row."""
    (count, width), out = gate.shape, gate.new_empty(gate.shape)
    columns = min(padded(width), _MOST_COLUMNS)
    rows = rows_at_once(columns)
    activation_kernel[triton.cdiv(count, rows), triton.cdiv(width, columns)](
        *(gate, up, row_gate, out, count, width, *(0 if x is None else x.stride(0) for x in (gate, up, row_gate))),
        *(f.linear, f.cubic, f.limit if f.limit < torch.inf else 0.0, f.up_offset, f.exact_gelu, f.squared_relu),
        *(columns, rows),
    )
    return out
