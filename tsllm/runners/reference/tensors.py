"""A described model's weights as float32 tensors."""

import numpy as np
import torch
import torch.nn.functional as F

from tsllm.checkpoints.parameters import Slot
from tsllm.checkpoints.quantization import dequantize
from tsllm.models.blocks import Matrix, Norm, Vector
from tsllm.models.weights import DescribedWeights, select_rows
from tsllm.native.runtime import Runtime


class Tensors:
    """Every matrix and vector of a description, and the two operations that read them directly."""

    def __init__(self, weights: DescribedWeights, runtime: Runtime | None) -> None:
        self._vectors = {each: torch.from_numpy(weights.floats(each)) for each in weights.description.parts(Vector)}
        self._matrices: dict[Matrix, torch.Tensor] = {}
        self._biases: dict[Matrix, torch.Tensor] = {}
        last, rows = None, np.empty(0)  # a fused tensor's parts mostly come one after the other
        for matrix in weights.description.parts(Matrix):
            slot, layout = weights.slot(matrix.weight), matrix.layout
            if slot is not last:
                last, rows = slot, _widened(slot, runtime)
            own = torch.from_numpy(select_rows(matrix.rows, 0, rows)[1])
            self._matrices[matrix] = own.reshape(layout.count, layout.outputs, layout.inputs)
            if (bias := weights.bias(matrix)) is not None:
                self._biases[matrix] = torch.from_numpy(bias).reshape(layout.count, layout.outputs)

    def vector(self, vector: Vector) -> torch.Tensor:
        return self._vectors[vector]

    def matrix(self, matrix: Matrix) -> torch.Tensor:
        """[count, outputs, inputs]"""
        return self._matrices[matrix]

    def linear(self, matrix: Matrix, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        return F.linear(x, self._matrices[matrix][expert], self._biases[matrix][expert] if matrix.bias else None)

    def norm(self, norm: Norm | None, x: torch.Tensor) -> torch.Tensor:
        if norm is None:
            return x
        runs = x.unflatten(-1, (x.shape[-1] // norm.weight.size, norm.weight.size))
        return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps) * self.vector(norm.weight)).flatten(
            -2
        )


def _widened(slot: Slot, runtime: Runtime | None) -> np.ndarray:
    assert slot.layout
    weight, inputs = slot.matrices, slot.layout.inputs
    if not weight.quantization:
        return weight.tensor.read_floats()
    rows = weight.rows(runtime)
    parts = [dequantize(values, scales, inputs, weight.levels) for _, values, scales in rows if scales is not None]
    return np.concatenate(parts)
