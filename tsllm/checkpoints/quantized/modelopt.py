"""Decodes the matrices that NVIDIA's ModelOpt exports: FP8, int8, NVFP4, MXFP4 and MXFP8."""

import re
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantized.floats import mxfp4, nvfp4, scaled
from tsllm.checkpoints.quantized.parts import Parts
from tsllm.checkpoints.quantized.scheme_options import Options, scheme_options

_PART = re.compile(r"(.*\.weight)_(scale(?:_2)?)")


def part_of(name: str) -> tuple[str, str] | None:
    return (match[1], match[2]) if (match := _PART.fullmatch(name)) else None


def decode(name: str, weight: Tensor, parts: Parts, config: Options) -> Tensor:
    """Its tensors show each matrix's format, also where a model mixes several."""
    scale = parts["scale"]
    if weight.dtype == "U8" and scale.dtype == "U8":
        return mxfp4(weight, _reshaped(scale, weight.shape[0], weight.shape[1] // 16))
    if weight.dtype == "U8":
        overall = parts["scale_2"].read_floats().item()
        return nvfp4(weight, scale, lambda start, stop: np.float32(overall))
    if "scale_2" in parts:
        raise ValueError(f"it has a second scale, and its weights are {weight.dtype}")
    if len(scale.shape) == 4:  # square tiles, with an axis of 1 after each of the two
        scale = _reshaped(scale, *scale.shape[::2])
    size = scheme_options(config).get("group_size") or 128
    is_tiled = len(scale.shape) == 2 and scale.dtype != "U8"
    return scaled(weight, {"scale": scale}, {"quant_method": "fp8", "weight_block_size": is_tiled and [size, size]})


def _reshaped(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape == shape:
        return tensor
    if np.prod(tensor.shape) != np.prod(shape):
        raise ValueError(f"its scales are {list(tensor.shape)}, not {list(shape)}")
    return replace(tensor, shape=shape, source=lambda start, stop: tensor.read().reshape(shape)[start:stop])
