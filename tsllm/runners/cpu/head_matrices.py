"""Lays out a matrix for each head, and an adapter's change to it, as csrc/weights/head_products.h reads them."""

import numpy as np

from tsllm.checkpoints.quantization import Weight
from tsllm.models.blocks import HeadMatrices
from tsllm.models.weights import DescribedWeights, select_rows
from tsllm.native.abi import PANEL, round_up
from tsllm.native.objects import PackedWeights
from tsllm.native.runtime import Runtime


def pack_heads(matrix: HeadMatrices, weights: DescribedWeights, runtime: Runtime) -> PackedWeights:
    """A quantized matrix's scales run along its inputs, so its transpose takes 16-bit integers, which lose nothing."""
    weight, inputs = weights.slot(matrix.weight).matrices, matrix.layout.inputs
    is_widened = matrix.transposed and bool(weight.quantization)
    values, scales = _own_rows(matrix, weight, runtime)
    if is_widened:
        assert scales is not None
        values, scales = weight.widen(values, scales, inputs), None
    if matrix.transposed:
        inputs = matrix.outputs // matrix.heads
        values = values.reshape(matrix.heads, inputs, -1).swapaxes(1, 2).reshape(-1, inputs)
    values = _in_panels(values, matrix.heads)
    form = ("int16", 1, None) if is_widened else (weight.format, weight.group, weight.levels)
    packed = PackedWeights(runtime, form[0], 1, len(values), inputs, *form[1:])
    packed.set_rows(0, values, None if scales is None else _in_panels(scales, matrix.heads))
    return packed


def added_bytes(matrix: HeadMatrices, weights: DescribedWeights) -> int:
    """The most that pack_heads takes beyond the stored weights."""
    weight, count = weights.slot(matrix.weight).weight, matrix.outputs * matrix.layout.inputs
    return count * (16 - weight.bits) // 8 if matrix.transposed and weight.quantization else 0


def head_factors(matrix: HeadMatrices, down: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a change's factors, each with a padded row for each rank, to those that the heads' products take."""
    heads = up[:, : matrix.outputs].reshape(len(up), matrix.heads, -1)
    up = np.pad(heads, ((0, 0), (0, 0), (0, -heads.shape[2] % PANEL)))
    return (up.swapaxes(0, 1), down) if matrix.transposed else (down, up.reshape(len(up), -1))


def _own_rows(matrix: HeadMatrices, weight: Weight, runtime: Runtime) -> tuple[np.ndarray, np.ndarray | None]:
    values, scales = [], []
    for start, own_values, own_scales in weight.rows(runtime):
        values.append(select_rows(matrix.rows, start, own_values)[1])
        if own_scales is not None:
            scales.append(select_rows(matrix.rows, start, own_scales)[1])
    return np.concatenate(values), np.concatenate(scales) if scales else None


def _in_panels(rows: np.ndarray, heads: int) -> np.ndarray:
    """With zeros after each head's rows."""
    own = len(rows) // heads
    padded = np.zeros((heads, round_up(own, PANEL), *rows.shape[1:]), rows.dtype)
    padded[:, :own] = rows.reshape(heads, own, *rows.shape[1:])
    return padded.reshape(-1, *rows.shape[1:])
