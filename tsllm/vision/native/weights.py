"""A described tower's tensors: their names, the formats in which they run, and their packed form."""

import re
from collections.abc import Mapping

import numpy as np

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, TensorType, as_bfloat16, check_tensor
from tsllm.checkpoints.parameters import Parameter, Precision
from tsllm.checkpoints.quantization import ROTATED_GROUP, Weight, largest_group
from tsllm.models.blocks import Matrix, Vector
from tsllm.models.towers.description import TowerDescription
from tsllm.models.weights import select_rows
from tsllm.native.objects import PackedWeights
from tsllm.native.runtime import Runtime

_NESTING = re.compile(r"^model\.(language_model\.)?|(?<=vision_tower\.)vision_model\.")  # in published names


class _Int16Weight(Weight):
    """The core rounds it as it is packed, from float32 rows."""

    @property
    def format(self) -> str:
        return "int16"

    @property
    def types(self) -> dict[str, TensorType]:
        return {self.name: TensorType("I16", self.tensor.shape)}


def own_names(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names of transformers' modules, without the tables that those work out for themselves."""
    kept = (name for name in stored if not name.endswith(("position_ids", "inv_freq")))
    return {f"model.{_NESTING.sub('', name)}": stored[name] for name in kept}


def check_tensors(description: TowerDescription, tensors: Mapping[str, Tensor]) -> None:
    for parameter in description.parts(Parameter):
        found = tensors.get(parameter.name)
        dtype = found.dtype if found and found.dtype in FLOAT_FORMATS else "F32, F16 or BF16"
        check_tensor(parameter.name, found, TensorType(dtype, parameter.shape))


def running_weight(matrix: Matrix, tensor: Tensor, dtype: str) -> Weight:
    """The matrix's rows, on their way to the format in which they run. For float32 products they stay as stored."""
    name, layout = matrix.weight.name, matrix.layout

    def read(start: int, stop: int) -> np.ndarray:
        if matrix.weight.layout and matrix.weight.layout.flipped:
            return tensor.read().T[start:stop]
        first = matrix.rows.first if matrix.rows else 0
        return tensor.read(first + start, first + stop).reshape(-1, layout.inputs)

    rows = Tensor(tensor.dtype, (layout.outputs, layout.inputs), read)
    if dtype == "float32" or matrix.weight.precision is Precision.EXACT:
        return Weight(name, rows)
    if dtype == "int16":
        return _Int16Weight(name, Tensor("F32", rows.shape, rows.read_floats))
    if dtype == "bfloat16":
        return Weight(name, as_bfloat16(rows), rounds_inputs=True)
    return Weight(name, rows, "int8", wanted_group=largest_group(layout.inputs, ROTATED_GROUP), wants_rotation=True)


class LoadedWeights:
    """Making one reads the tensors."""

    def __init__(
        self, description: TowerDescription, tensors: Mapping[str, Tensor], dtype: str, runtime: Runtime
    ) -> None:
        def floats(parameter: Parameter) -> np.ndarray:
            return tensors[parameter.name].read_floats().reshape(-1)

        self.vectors: dict[Vector, np.ndarray] = {
            vector: floats(vector.stored) + np.float32(vector.offset)
            for vector in description.parts(Vector)
            if vector.stored
        }
        self.matrices: dict[Matrix, PackedWeights] = {}
        for matrix in description.parts(Matrix):
            weight = running_weight(matrix, tensors[matrix.weight.name], dtype)
            outputs, inputs = weight.tensor.shape
            packed = self.matrices[matrix] = PackedWeights(runtime, weight.format, 1, outputs, inputs, weight.group)
            for start, values, scales in weight.rows(runtime):
                packed.set_rows(start, values, scales)
            if matrix.bias:
                packed.set_bias(select_rows(matrix.rows, 0, floats(matrix.bias))[1])
