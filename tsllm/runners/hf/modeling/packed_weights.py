"""Matrices of one shape that are not held as plain tensors: tiled for the native kernels, or quantized."""

import math
from typing import Protocol

import torch
import torch.nn.functional as F

from tsllm.checkpoints.parameters import Layout
from tsllm.checkpoints.quantization import BLOCK, Weight, rotation
from tsllm.native import objects
from tsllm.native.abi import PANEL, check, library
from tsllm.native.runtime import Runtime

_DEQUANTIZED_AT_ONCE = 1 << 26  # weights


class AnyPackedWeights(Protocol):
    layout: Layout
    dtype: torch.dtype
    device: torch.device

    def multiply(self, x: torch.Tensor, matrix: int) -> torch.Tensor:
        """[..., inputs] to [..., outputs]."""
        ...

    def multiply_groups(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """The first counts[0] rows meet matrix 0, and so on."""
        ...

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Some rows of all the matrices end to end."""
        ...


class NativePackedWeights:
    """A native packed matrix, for float32 activations on the CPU."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, weight: Weight, layout: Layout, runtime: Runtime) -> None:
        self.layout = layout
        self.quantized = bool(weight.quantization)
        self._rotation = torch.from_numpy(rotation()) if weight.is_rotated else torch.eye(BLOCK)
        self._input_group = weight.group if weight.is_rotated else 1
        self.precise = False  # all but cancel the rounding of activations, at twice the cost
        self._padding = -layout.inputs % BLOCK
        self._width = layout.outputs + -layout.outputs % PANEL
        self._packed = objects.PackedWeights(
            runtime, weight.format, layout.count, layout.outputs, layout.inputs, weight.group, weight.levels
        )
        self._handle = self._packed.handle
        for start, values, scales in weight.rows(runtime):
            self._packed.set_rows(start, values, scales)

    def multiply(self, x: torch.Tensor, matrix: int) -> torch.Tensor:
        return self._multiply(x, matrix, None)

    def multiply_groups(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, 0, counts.long().contiguous())

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.long().contiguous()
        out = torch.empty((*ids.shape, self.layout.inputs + self._padding), dtype=torch.float32)
        check(library().tsllm_packed_read_rows(self._handle, ids.data_ptr(), ids.numel(), out.data_ptr()))
        return out[..., : self.layout.inputs].contiguous() if self._padding else out

    def _multiply(self, x: torch.Tensor, first: int, counts: torch.Tensor | None) -> torch.Tensor:
        if x.shape[-1] != self.layout.inputs or x.dtype != torch.float32:
            raise ValueError(f"A matrix with {self.layout.inputs} float32 inputs met {x.dtype} {list(x.shape)}.")
        x = (F.pad(x, (0, self._padding)) if self._padding else x).contiguous()
        if self.precise and self.quantized:
            blocks = x.unflatten(-1, (-1, BLOCK)) @ self._rotation
            groups = blocks.flatten(-2).unflatten(-1, (-1, self._input_group * BLOCK))
            unit = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            # As the kernels would round them, so that they lose nothing.
            rounded = (((groups / unit).round() * unit).view_as(blocks) @ self._rotation.T).flatten(-2)
            out = self._call(rounded, first, counts) + self._call(x - rounded, first, counts)
        else:
            out = self._call(x, first, counts)
        return out if self._width == self.layout.outputs else out[..., : self.layout.outputs].contiguous()

    def _call(self, x: torch.Tensor, first: int, counts: torch.Tensor | None) -> torch.Tensor:
        leading = x.shape[:-1]
        out = x.new_empty((*leading, self._width))
        groups = (1, None) if counts is None else (len(counts), counts.data_ptr())
        check(
            library().tsllm_packed_multiply(
                self._handle, first, *groups, math.prod(leading), x.data_ptr(), out.data_ptr()
            )
        )
        return out


class TorchPackedWeights:
    """Quantized weights on any device, which are widened each time that they are used."""

    def __init__(
        self, weight: Weight, layout: Layout, runtime: Runtime | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.layout, self.device, self.dtype = layout, device, dtype
        if weight.bits in (5, 6):
            weight = weight.as_int8(layout.inputs)
        _, values, scales = zip(*weight.rows(runtime), strict=True)
        self._values = torch.cat([torch.from_numpy(part) for part in values]).to(device)
        self._scales = torch.cat([torch.from_numpy(part) for part in scales]).to(device)
        self._rotation = torch.from_numpy(rotation()).to(device) if weight.is_rotated else None
        self._pairs = None  # the two weights that each byte stands for
        if weight.quantization == "int4":
            pairs = [(weight.levels[byte & 15], weight.levels[byte >> 4]) for byte in range(256)]
            self._pairs = torch.tensor(pairs, dtype=torch.int8, device=device)

    def multiply(self, x: torch.Tensor, matrix: int) -> torch.Tensor:
        first, end = matrix * self.layout.outputs, (matrix + 1) * self.layout.outputs
        step = max(1, _DEQUANTIZED_AT_ONCE // self.layout.inputs)
        if self._rotation is not None:
            blocks = F.pad(x, (0, -self.layout.inputs % BLOCK)).unflatten(-1, (-1, BLOCK))
            x = (blocks.float() @ self._rotation).flatten(-2).to(x.dtype)
        spans = (slice(row, min(row + step, end)) for row in range(first, end, step))
        parts = [F.linear(x, self._widened(rows)[:, : x.shape[-1]].to(self.dtype)) for rows in spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def multiply_groups(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        groups = enumerate(x.split(counts.tolist()))
        parts = [self.multiply(rows, matrix) for matrix, rows in groups if len(rows)]
        return torch.cat(parts) if parts else x.new_empty((0, self.layout.outputs))

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._widened(ids)
        if self._rotation is not None:
            rows = (rows.unflatten(-1, (-1, BLOCK)) @ self._rotation.T).flatten(-2)
        return rows[..., : self.layout.inputs].to(self.dtype)

    def _widened(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """Whole blocks of float32, still rotated if they are stored so."""
        values, scales = self._values[rows], self._scales[rows]
        if self._pairs is not None:
            values = self._pairs[values.int()].flatten(-2)
        factors = scales.float() if self._scales.dim() == 3 else scales.float().unsqueeze(-1)
        blocks = values.unflatten(-1, (self._scales.shape[1], -1)) * factors[..., :1]
        if factors.shape[-1] == 2:
            blocks += factors[..., 1:]
        return blocks.flatten(-2)
