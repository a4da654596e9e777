"""Copies a described model's matrices into native packed weights."""

from collections import defaultdict

from tsllm.checkpoints.parameters import Slot
from tsllm.models.blocks import HeadMatrices, Matrix, Rows
from tsllm.models.weights import DescribedWeights, place_rows
from tsllm.native.objects import PackedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.cpu.head_matrices import pack_heads


def load_packed_weights(weights: DescribedWeights, runtime: Runtime) -> dict[Matrix, PackedWeights]:
    """Tied matrices share their packed weights, and a fused tensor is read once for all its parts."""
    packed_weights: dict[Matrix, PackedWeights] = {}
    parts: dict[Slot, dict[Rows | None, PackedWeights]] = defaultdict(dict)
    # In the order that a step reads them, which is then their order in memory.
    for matrix in weights.description.parts(Matrix):
        if isinstance(matrix, HeadMatrices):
            packed_weights[matrix] = pack_heads(matrix, weights, runtime)
            continue
        slot, layout = weights.slot(matrix.weight), matrix.layout
        if matrix.rows not in parts[slot]:
            weight, shape = slot.weight, (layout.count, layout.outputs, layout.inputs)
            packed = parts[slot][matrix.rows] = PackedWeights(
                runtime, weight.format, *shape, weight.group, weight.levels
            )
            if (bias := weights.bias(matrix)) is not None:
                packed.set_bias(bias)
        packed_weights[matrix] = parts[slot][matrix.rows]

    for slot, own in parts.items():
        total = slot.matrices.tensor.num_rows
        for start, values, scales in slot.matrices.rows(runtime):
            for rows, packed in own.items():
                own_scales = None if scales is None else place_rows(rows, total, start, scales)
                for piece, (first, own_values) in enumerate(place_rows(rows, total, start, values)):
                    packed.set_rows(first, own_values, own_scales[piece][1] if own_scales else None)
    return packed_weights
