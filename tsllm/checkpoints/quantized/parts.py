"""The tensors that make up one quantized matrix, and which scale belongs to which of its weights."""

from collections.abc import Iterable

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantized.scheme_options import (
    Options,
    is_in_activation_order,
    is_symmetric,
    stated_tiles,
)

Parts = dict[str, Tensor]  # a matrix's tensors, by the ends of their names


def require(tensor: Tensor, dtype: str, *shape: int) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(f"one is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")


def input_groups(listed: Tensor | None, inputs: int, count: int, options: Options, bits: int) -> np.ndarray:
    """The group of each input. A list that was never filled in is all -1 in compressed-tensors, and all 0 in GPTQ."""
    if listed is None or ((groups := listed.read()) == -1).all() or not groups.any():
        if count > 1 and is_in_activation_order(options, bits):
            raise ValueError("config.json says that its inputs are in activation order, and no g_idx gives that order")
        size = tile_size(inputs, count, [tile[1] for tile in stated_tiles(options)])
        return np.arange(inputs, dtype=np.int32) // size
    if groups.dtype.kind != "i" or groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= count:
        raise ValueError("its inputs are not all in a group")
    return groups


def tile_size(length: int, count: int, stated: Iterable[int]) -> int:
    """How much of a dimension each of `count` scales covers. If the last is cut short, only config.json can tell."""
    for size in stated:
        if size > 0 and -(-length // size) == count:
            return size
    if length % count:
        raise ValueError(f"{count} scales do not divide {length} weights")
    return length // count


def with_stated_zeros(parts: Parts, options: Options, bits: int) -> Parts:
    """compressed-tensors reads a zero point exactly where config.json says that a matrix is not symmetric."""
    symmetric = is_symmetric(options, bits)
    if symmetric is False and "zero_point" not in parts:
        raise ValueError("config.json says that it is not symmetric, and it has no zero_point")
    return {key: part for key, part in parts.items() if not (symmetric and key == "zero_point")}
