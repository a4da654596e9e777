"""Decodes matrices of 4-bit floats (MXFP4, NVFP4), and of scaled bytes (FP8, int8)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantization import (
    BLOCK,
    FP8_COLUMNS,
    Weight,
    byte_floats,
    unpack_nibbles,
)
from tsllm.checkpoints.quantized.coded import (
    FP4_LEVELS,
    Coded,
    as_matrices,
    as_rows,
    coded,
    power_of_two_scales,
)
from tsllm.checkpoints.quantized.parts import Parts, input_groups, require, tile_size, with_stated_zeros
from tsllm.checkpoints.quantized.scheme_options import (
    Options,
    stated_tiles,
)


def packed_floats(parts: Parts) -> Tensor:
    """compressed-tensors' MXFP4 and NVFP4. It divides by the scale of the whole matrix."""
    if "global_scale" not in parts:
        return mxfp4(parts["packed"], parts["scale"])
    overall = np.float32(1 / parts["global_scale"].read_floats().item())
    return nvfp4(parts["packed"], parts["scale"], lambda start, stop: overall)


def nvfp4(values: Tensor, scales: Tensor, overall: Callable[[int, int], np.ndarray | np.float32]) -> Tensor:
    """Its scales are for 16 inputs, and so do not fit our blocks. `overall` gives a further factor for some rows."""
    shape = values.shape[0], 2 * values.shape[1]
    require(scales, "F8_E4M3", shape[0], shape[1] // 16)

    def floats(start: int, stop: int) -> np.ndarray:
        factors = _floats(scales, start, stop) * overall(start, stop) / 2
        return np.asarray(
            np.array(FP4_LEVELS, np.float32)[unpack_nibbles(values.read(start, stop))] * factors.repeat(16, 1)
        )

    return Tensor("F32", shape, floats, origin="NVFP4")


def mxfp4(values: Tensor, exponents: Tensor) -> Tensor:
    rows, inputs = values.shape[0], 2 * values.shape[1]
    require(exponents, "U8", rows, inputs // BLOCK)

    def scales(start: int, stop: int) -> np.ndarray:
        return power_of_two_scales(exponents.read(start, stop))

    return coded((rows, inputs), values.read, scales, levels=FP4_LEVELS, origin="MXFP4")


def mxfp4_experts(parts: Parts) -> Tensor:
    count, outputs, blocks = parts["scales"].shape
    require(parts["blocks"], "U8", count, outputs, blocks, BLOCK // 2)
    stored, exponents = parts["blocks"], as_rows(parts["scales"])
    shape = (count, outputs, blocks * BLOCK // 2)
    values = as_rows(Tensor("U8", shape, lambda start, stop: stored.read(start, stop).reshape(-1, *shape[1:])))
    return as_matrices(mxfp4(values, exponents), count, flipped=True)


def scaled(weight: Tensor, parts: Parts, options: Options) -> Tensor:
    """Bytes or 8-bit floats, with a scale for the whole matrix, for each row, or for each tile."""
    if weight.dtype not in ("I8", "F8_E4M3", "F8_E5M2"):
        return weight  # it was calibrated, and saved before it was compressed
    scale = parts.get("scale_inv") or parts["scale"]
    if scale.dtype == "U8":  # MXFP8's exponents
        scale = replace(scale, dtype="F8_E8M0")
    grid = (*scale.shape, *[1] * (len(weight.shape) - len(scale.shape)))
    if len(grid) != len(weight.shape):
        raise ValueError(f"its scales are {list(grid)} and its weights {list(weight.shape)}")
    heights = [tile[0] for tile in stated_tiles(options)]
    sizes = [tile_size(length, count, heights) for length, count in zip(weight.shape[:-1], grid, strict=False)]
    groups = input_groups(parts.get("g_idx"), weight.shape[-1], grid[-1], options, 8)
    parts = with_stated_zeros(parts, options, 8)
    if "zero_point" in parts:
        require(parts["zero_point"], parts["zero_point"].dtype, *scale.shape)

    def spread(tensor: Tensor, start: int, stop: int, columns: np.ndarray = groups) -> np.ndarray:
        middle = [np.arange(size) // each for size, each in zip(weight.shape[1:-1], sizes[1:], strict=True)]
        return np.asarray(_floats(tensor).reshape(grid)[np.ix_(np.arange(start, stop) // sizes[0], *middle, columns)])

    def floats(start: int, stop: int) -> np.ndarray:
        zeros = spread(parts["zero_point"], start, stop) if "zero_point" in parts else 0
        return np.asarray((_floats(weight, start, stop) - zeros) * spread(scale, start, stop))

    origin, runs = "8-bit integers" if weight.dtype == "I8" else "FP8", groups[::FP8_COLUMNS]
    if weight.dtype != "F8_E4M3" or "zero_point" in parts or not np.array_equal(groups, runs.repeat(FP8_COLUMNS)):
        return Tensor("F32", weight.shape, floats, origin=origin)
    scales = Tensor("F32", (*weight.shape[:-1], len(runs)), lambda start, stop: spread(scale, start, stop, runs))
    return Coded("F32", weight.shape, floats, Weight("", as_rows(weight), "fp8", as_rows(scales)), origin=origin)


def _floats(tensor: Tensor, start: int = 0, stop: int | None = None) -> np.ndarray:
    if not tensor.dtype.startswith("F8"):
        return tensor.read_floats(start, stop)
    return np.asarray(byte_floats(tensor.dtype)[tensor.read(start, stop)])
