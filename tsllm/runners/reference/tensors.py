"""A described model's weights as float32 tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from tsllm.checkpoints.lora import Changes
from tsllm.checkpoints.parameters import Slot
from tsllm.models.blocks import LayerNorm, Matrix, Norm, Vector
from tsllm.models.weights import DescribedWeights, select_rows
from tsllm.native.runtime import Runtime
from tsllm.runners.adapters import in_memory, num_parameters


class Tensors(ABC):
    """Every matrix and vector of a description, and the operations that read them directly."""

    def __init__(self, weights: DescribedWeights) -> None:
        self._vectors = {each: torch.from_numpy(weights.floats(each)) for each in weights.description.parts(Vector)}
        self.hashes = weights.hashes
        self._biases = {
            matrix: torch.from_numpy(bias).reshape(matrix.layout.count, matrix.outputs)
            for matrix in weights.description.parts(Matrix)
            if (bias := weights.bias(matrix)) is not None
        }

    @abstractmethod
    def matrix(self, matrix: Matrix, expert: int = 0) -> torch.Tensor:
        """[outputs, inputs]"""

    def look_up(self, table: Matrix, tokens: torch.Tensor) -> torch.Tensor:
        return self.matrix(table)[tokens]

    def vector(self, vector: Vector) -> torch.Tensor:
        return self._vectors[vector]

    def linear(self, matrix: Matrix, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        return F.linear(x, self.matrix(matrix, expert), self._biases[matrix][expert] if matrix.bias else None)

    def norm(self, norm: Norm | LayerNorm | None, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(norm, Norm):
            return self.layer_norm(norm, x)
        runs = x.unflatten(-1, (x.shape[-1] // norm.weight.size, norm.weight.size))
        normed = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps)
        return (normed * self.vector(norm.weight)).flatten(-2)

    def layer_norm(self, norm: LayerNorm | None, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:], self.vector(norm.weight), self.vector(norm.bias), norm.eps) if norm else x


class AdaptedTensors(Tensors):
    """With adapters, and the reference runner's AdapterHost. `row_adapters` has each row's adapter number."""

    def __init__(self, weights: DescribedWeights, adapters: Sequence[Changes]) -> None:
        super().__init__(weights)
        self.row_adapters, self._adapters = torch.zeros(0), dict(enumerate(adapters, 1))

    def adapter_bytes(self, changes: Changes) -> int:
        return 4 * num_parameters(changes)

    def prepare_adapter(self, changes: Changes) -> Changes:
        return in_memory(changes)

    def add_adapter(self, number: int, prepared: Changes) -> None:
        self._adapters[number] = prepared

    def remove_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)

    def linear(self, matrix: Matrix, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        out = super().linear(matrix, x, expert)
        for number, changes in self._adapters.items():
            if (change := changes.get(matrix.weight.name)) and (rows := self.row_adapters == number).any():
                up = select_rows(matrix.rows, 0, change.up.read_floats())[1] * change.scale
                out[rows] += x[rows] @ torch.tensor(change.down.read_floats()).T @ torch.tensor(up).T
        return out


class LoadedTensors(AdaptedTensors):
    """Holds all the matrices in memory."""

    def __init__(self, weights: DescribedWeights, runtime: Runtime | None, adapters: Sequence[Changes] = ()) -> None:
        super().__init__(weights, [in_memory(each) for each in adapters])
        self._matrices: dict[Matrix, torch.Tensor] = {}
        last, rows = None, np.empty(0)  # a fused tensor's parts mostly come one after the other
        for matrix in weights.description.parts(Matrix):
            slot, layout = weights.slot(matrix.weight), matrix.layout
            if slot is not last:
                last, rows = slot, _widened(slot, runtime, 0, slot.matrices.tensor.num_rows)
            own = torch.from_numpy(select_rows(matrix.rows, 0, rows)[1])
            self._matrices[matrix] = own.reshape(layout.count, layout.outputs, layout.inputs)

    def matrix(self, matrix: Matrix, expert: int = 0) -> torch.Tensor:
        return self._matrices[matrix][expert]


class LazyTensors(AdaptedTensors):
    """Reads a matrix each time that it is used, and of a table only the tokens' rows."""

    def __init__(self, weights: DescribedWeights, runtime: Runtime | None, adapters: Sequence[Changes] = ()) -> None:
        super().__init__(weights, adapters)
        self._weights, self._runtime = weights, runtime

    def matrix(self, matrix: Matrix, expert: int = 0) -> torch.Tensor:
        whole = matrix.weight.layout
        assert whole
        return self.rows(matrix, expert * whole.outputs, (expert + 1) * whole.outputs)

    def look_up(self, table: Matrix, tokens: torch.Tensor) -> torch.Tensor:
        distinct, places = tokens.unique(return_inverse=True)
        return torch.cat([self.rows(table, token, token + 1) for token in distinct.tolist()])[places]

    def rows(self, matrix: Matrix, start: int, stop: int) -> torch.Tensor:
        """Of these rows of a tensor, which may be fused, those that belong to the matrix."""
        widened = _widened(self._weights.slot(matrix.weight), self._runtime, start, stop)
        return torch.from_numpy(select_rows(matrix.rows, start, widened)[1])


def _widened(slot: Slot, runtime: Runtime | None, start: int, stop: int) -> np.ndarray:
    assert slot.layout
    weight, inputs = slot.matrices, slot.layout.inputs
    if not weight.quantization:
        return weight.tensor.read_floats(start, stop)
    tensor, scales = (whole and whole.part(0, start, stop - start) for whole in (weight.tensor, weight.scales))
    assert tensor
    rows = replace(weight, tensor=tensor, scales=scales).rows(runtime)
    return np.concatenate([weight.widen(values, scales, inputs) for _, values, scales in rows if scales is not None])
