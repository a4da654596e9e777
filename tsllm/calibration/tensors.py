"""Reads each of a model's matrices when it is multiplied, and rounds it to int4 with the inputs that it gets."""

import os
from dataclasses import replace
from typing import IO

import numpy as np
import torch

from tsllm.calibration.rounding import Rounding, group_for
from tsllm.checkpoints.formats.safetensors import Tensor, TensorType
from tsllm.checkpoints.parameters import Slot
from tsllm.checkpoints.quantization import Weight, quantized_types
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights, select_rows
from tsllm.native.runtime import Runtime
from tsllm.runners.reference.tensors import Tensors

_LARGEST_WEIGHT = 65504.0  # so that its scale fits float16 at any level


class Rounded:
    """One slot's int4 values and scales, kept in a scratch file. An expert is written when tokens first meet it."""

    def __init__(self, slot: Slot, file: IO[bytes]) -> None:
        assert slot.layout
        self.slot, self.layout, self._file = slot, slot.layout, file
        self.missing = set(range(slot.layout.count))  # experts
        self._types = quantized_types(slot.weight.tensor.shape, "int4", group_for(slot.layout.inputs))
        start = file.seek(0, os.SEEK_END)
        self._starts = start, start + self._types[0].nbytes
        file.truncate(self._starts[1] + self._types[1].nbytes)

    def write(self, expert: int, values: np.ndarray, scales: np.ndarray) -> None:
        for start, part in zip(self._starts, (values, scales), strict=True):
            self._file.seek(start + expert * part.nbytes)
            self._file.write(part.tobytes())
        self.missing.discard(expert)

    def floats(self, expert: int) -> np.ndarray:
        weight, rows = self.weight(), (expert * self.layout.outputs, (expert + 1) * self.layout.outputs)
        assert weight.scales
        return weight.widen(weight.tensor.read(*rows), weight.scales.read(*rows), self.layout.inputs)

    def weight(self) -> Weight:
        values, scales = map(self._tensor, self._types, self._starts, (np.uint8, np.float16))
        return replace(self.slot.weight, tensor=values, scales=scales)

    def _tensor(self, kind: TensorType, offset: int, dtype: type) -> Tensor:
        row_bytes = kind.nbytes // kind.num_rows

        def read(start: int, stop: int) -> np.ndarray:
            self._file.seek(offset + start * row_bytes)
            return np.frombuffer(self._file.read((stop - start) * row_bytes), dtype).reshape(stop - start, -1)

        return Tensor(kind.dtype, kind.shape, read)


class CalibratingTensors(Tensors):
    """Products use the original weights. Each matrix that is to be int4 is rounded for the first inputs it meets."""

    def __init__(self, weights: DescribedWeights, file: IO[bytes]) -> None:
        super().__init__(weights)
        self._weights, self._runtime = weights, Runtime()
        self.rounded = {slot.names: Rounded(slot, file) for slot in weights.slots if slot.weight.quantization == "int4"}
        self.measured: Rounded | None = None  # the one matrix whose rounded weights are used, to measure their error
        self.used: list[Rounded] = []  # those that have been written to, in order
        self._last: tuple[torch.Tensor, Rounding] | None = None  # a block's first matrices share their input

    def linear(self, matrix: Matrix, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        slot = self._weights.slot(matrix.weight)
        if (rounded := self.rounded.get(slot.names)) and expert in rounded.missing:
            self._round(rounded, expert, x)
            if rounded not in self.used:
                self.used.append(rounded)
        return super().linear(matrix, x, expert)

    def matrix(self, matrix: Matrix, expert: int = 0) -> torch.Tensor:
        slot = self._weights.slot(matrix.weight)
        rows = self.measured.floats(expert) if self.measured and self.measured.slot is slot else _original(slot, expert)
        return torch.tensor(select_rows(matrix.rows, expert * len(rows), rows)[1])

    def look_up(self, table: Matrix, tokens: torch.Tensor) -> torch.Tensor:
        tensor, (distinct, places) = (
            self._weights.slot(table.weight).matrices.tensor,
            tokens.unique(return_inverse=True),
        )
        return torch.from_numpy(np.concatenate([tensor.read_floats(i, i + 1) for i in distinct.tolist()]))[places]

    def round_the_rest(self) -> None:
        """Experts that no token has chosen get the nearest levels."""
        self._last = None
        for rounded in self.rounded.values():
            for expert in sorted(rounded.missing):
                self._round_plainly(rounded, expert)

    def _round(self, rounded: Rounded, expert: int, x: torch.Tensor) -> None:
        original = torch.tensor(_original(rounded.slot, expert))
        if not (original.abs().max() < _LARGEST_WEIGHT and x.norm().isfinite()):
            return self._round_plainly(rounded, expert)  # which names the matrix if it is at fault
        if not self._last or self._last[0] is not x:
            self._last = None  # first, since it is large
            self._last = x, Rounding(x)
        return rounded.write(expert, *self._last[1].round(original, self._runtime))

    def _round_plainly(self, rounded: Rounded, expert: int) -> None:
        weight, size = rounded.slot.weight.in_groups_of(group_for(rounded.layout.inputs)), rounded.layout.outputs
        chunks = list(replace(weight, tensor=weight.tensor.part(0, expert * size, size)).rows(self._runtime))
        scales = [scales for _, _, scales in chunks if scales is not None]
        rounded.write(expert, np.concatenate([values for _, values, _ in chunks]), np.concatenate(scales))


def _original(slot: Slot, expert: int) -> np.ndarray:
    assert slot.layout
    return slot.matrices.tensor.read_floats(expert * slot.layout.outputs, (expert + 1) * slot.layout.outputs)
