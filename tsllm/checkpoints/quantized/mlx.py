"""Decodes mlx's matrices: integers of 2 to 8 bits with a scale and a bias for each group, MXFP4, MXFP8 and NVFP4."""

import re
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor
from tsllm.checkpoints.quantization import BLOCK, pack_codes, pack_nibbles
from tsllm.checkpoints.quantized.coded import Rows, as_matrices, as_rows, coded
from tsllm.checkpoints.quantized.floats import mxfp4, nvfp4, scaled
from tsllm.checkpoints.quantized.parts import Parts, require
from tsllm.checkpoints.quantized.scheme_options import MLX_WIDTHS, Options, scheme_options

_PART = re.compile(r"(.*)\.(scales|biases|global_scale)")
_NVFP4_RANGE = 6 * 448  # the largest weight times the largest scale


def part_of(name: str) -> tuple[str, str] | None:
    return (f"{match[1]}.weight", match[2]) if (match := _PART.fullmatch(name)) else None


def decode(name: str, weight: Tensor, parts: Parts, config: Options) -> Tensor:
    """With three dimensions, it is a matrix for each expert or head."""
    *outer, words = weight.shape
    require(weight, "U32", *outer, words)
    require(parts["scales"], parts["scales"].dtype, *outer, parts["scales"].shape[-1])
    rows, scales = as_rows(weight), as_rows(parts["scales"])
    octets = Tensor("U8", (rows.num_rows, 4 * words), lambda start, stop: rows.read(start, stop).view(np.uint8))
    if scales.dtype in FLOAT_FORMATS:
        require(parts["biases"], scales.dtype, *parts["scales"].shape)
        options = scheme_options(config)
        own = options.get(name.removesuffix(".weight"))
        size = own.get("group_size") or 64 if isinstance(own, dict) else options["group_size"]
        matrix = _affine(octets, scales, as_rows(parts["biases"]), size)
    else:
        matrix = _floats(octets, scales, parts.get("global_scale"), outer[-1])
    return as_matrices(matrix, outer[0]) if len(outer) > 1 else matrix


def _affine(octets: Tensor, scales: Tensor, biases: Tensor, size: int) -> Tensor:
    """scale * integer + bias. The shapes give the number of bits, as they do in mlx-lm."""
    shape = octets.num_rows, scales.shape[1] * size
    bits, rest = divmod(8 * octets.shape[1], shape[1])
    if rest or bits not in MLX_WIDTHS:
        raise ValueError(f"{octets.shape[1]} bytes do not hold {scales.shape[1]} groups of {size}")
    origin = f"{bits}-bit integers"

    def integers(start: int, stop: int) -> np.ndarray:
        return _fields(octets.read(start, stop), bits)

    def factors(start: int, stop: int) -> np.ndarray:
        return np.stack([scales.read_floats(start, stop), biases.read_floats(start, stop)], axis=-1)

    if bits > 5 or size % BLOCK:

        def floats(start: int, stop: int) -> np.ndarray:
            both, groups = factors(start, stop), integers(start, stop).reshape(stop - start, -1, size)
            return np.asarray(groups * both[..., :1] + both[..., 1:]).reshape(stop - start, -1)

        return Tensor("F32", shape, floats, origin=origin)
    if bits == 5:  # our format has a scale and an offset for every block
        return coded(
            shape,
            lambda start, stop: pack_codes(integers(start, stop), 5),
            lambda start, stop: factors(start, stop).repeat(size // BLOCK, 1),
            levels=None,
            bits=5,
            has_offsets=True,
            origin=origin,
        )
    values: Rows = octets.read if bits == 4 else lambda start, stop: pack_nibbles(integers(start, stop))
    return coded(shape, values, factors, levels=tuple(range(16)), group_size=size, has_offsets=True, origin=origin)


def _fields(octets: np.ndarray, bits: int) -> np.ndarray:
    """A row is one stream of bits, the lowest first, so every `bits` bytes hold eight integers."""
    if bits == 8:
        return octets
    words = np.zeros((len(octets), octets.shape[1] // bits, 8), np.uint8)
    words[..., :bits] = octets.reshape(len(octets), -1, bits)
    fields = words.view("<u8") >> np.arange(0, 8 * bits, bits, dtype=np.uint64)
    return np.asarray(fields.astype(np.uint8) & (1 << bits) - 1).reshape(len(octets), -1)


def _floats(octets: Tensor, scales: Tensor, peaks: Tensor | None, outputs: int) -> Tensor:
    """The three modes differ in how many bytes share a scale. `peaks` has each matrix's largest magnitude."""
    require(scales, "U8", *scales.shape)
    run = octets.shape[1] / scales.shape[1]
    if run == 8:
        count = octets.num_rows // outputs
        overall = peaks.read_floats().reshape(count) / _NVFP4_RANGE if peaks else np.ones(count, np.float32)
        return nvfp4(octets, replace(scales, dtype="F8_E4M3"), lambda *span: overall[np.arange(*span) // outputs, None])
    if peaks or run not in (16, 32):
        raise ValueError("it is not in mxfp4, mxfp8 or nvfp4")
    if run == 16:
        return mxfp4(octets, scales)
    return scaled(replace(octets, dtype="F8_E4M3"), {"scale": scales}, {"quant_method": "fp8"})
