"""Decodes bitsandbytes' matrices: NF4 and FP4, with or without double quantization, and LLM.int8."""

import functools
import json
import math
import re
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantization import BLOCK
from tsllm.checkpoints.quantized.coded import Coded, Rows, as_matrices, coded
from tsllm.checkpoints.quantized.parts import Parts, require
from tsllm.checkpoints.quantized.scheme_options import Options

_PART = re.compile(r"(.*)\.((?:nested_)?(?:absmax|quant_map)|quant_state)(?:\.bitsandbytes__\w+)?")
_INT8_PART = re.compile(r"(.*)\.(SCB|weight_format)")
# bitsandbytes saves a copy of its table with each matrix, but decodes with these.
_TABLES = {
    "nf4": (
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
    "fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}
# transformers holds these families' matrices with a row for each input, but gives them to bitsandbytes transposed.
_CONV1D_FAMILIES, _CONV1D = ("gpt2", "openai-gpt"), re.compile(r".*\.(c_attn|c_proj|c_fc|q_attn)\.weight")


def part_of(name: str) -> tuple[str, str] | None:
    if match := _INT8_PART.fullmatch(name):
        return f"{match[1]}.weight", match[2]
    return (match[1], match[2]) if (match := _PART.fullmatch(name)) else None


def decode(name: str, weight: Tensor, parts: Parts, config: Options) -> Tensor:
    matrix = _int8(weight, parts) if "SCB" in parts else _four_bits(weight, parts)
    if config.get("model_type") not in _CONV1D_FAMILIES or not _CONV1D.fullmatch(name):
        return matrix
    flipped = replace(matrix, shape=matrix.shape[::-1], source=lambda start, stop: matrix.read().T[start:stop])
    return replace(flipped, flipped=True) if isinstance(flipped, Coded) else flipped


@functools.cache
def integer_levels(kind: str) -> tuple[tuple[int, ...], float]:
    """The bytes that come nearest to a multiple of the table, and that multiple."""
    table, multiples = np.array(_TABLES[kind]), np.arange(6400, 12750)[:, None] / 100
    best = float(multiples[np.square(np.rint(table * multiples) / multiples - table).sum(1).argmin(), 0])
    return tuple(np.rint(table * best).astype(int).tolist()), best


def _four_bits(weight: Tensor, parts: Parts) -> Tensor:
    """The blocks run over the flattened matrix, without regard to its rows. A byte has its high half first."""
    state = json.loads(parts["quant_state"].read().tobytes())
    kind, block, (*outer, inputs) = state["quant_type"], state["blocksize"], state["shape"]
    if kind not in _TABLES or len(outer) not in (1, 2) or min(block, inputs, *outer) < 1:
        raise ValueError(f"it is {kind} {state['shape']} in blocks of {block}")
    rows, count, width = math.prod(outer), math.prod(state["shape"]), weight.nbytes // weight.num_rows
    require(weight, weight.dtype, -(-count // 2) // width, 1)  # of any type, as bnb_4bit_quant_storage says
    peaks = _peaks(parts, state, -(-count // block))

    def octets(first: int, last: int) -> np.ndarray:
        return weight.read(first // width, -(-last // width)).view(np.uint8).ravel()[first % width :][: last - first]

    def floats(start: int, stop: int) -> np.ndarray:
        first, last = start * inputs, stop * inputs
        packed = octets(first // 2, -(-last // 2))
        indices = np.stack([packed >> 4, packed & 15], axis=-1).ravel()[first % 2 :][: last - first]
        factors = peaks(first // block, -(-last // block)).repeat(block)[first % block :][: last - first]
        return np.asarray(np.array(_TABLES[kind], np.float32)[indices] * factors).reshape(-1, inputs)

    size, (levels, multiple) = math.gcd(block, inputs), integer_levels(kind)

    def values(start: int, stop: int) -> np.ndarray:
        packed = octets(start * inputs // 2, stop * inputs // 2).reshape(-1, inputs // 2)
        return np.asarray(packed >> 4 | packed << 4)

    def scales(start: int, stop: int) -> np.ndarray:
        blocks = np.arange(start * inputs, stop * inputs, size) // block
        return np.asarray(peaks(blocks[0], blocks[-1] + 1)[blocks - blocks[0]] / multiple).reshape(stop - start, -1)

    matrix = Tensor("F32", (rows, inputs), floats, origin=kind.upper())
    if size % BLOCK == 0:  # as floats it stays exact, for an adapter to be merged in
        kept = coded((rows, inputs), values, scales, levels=levels, group_size=size, origin=matrix.origin)
        matrix = replace(kept, source=floats)
    return as_matrices(matrix, outer[0]) if len(outer) == 2 else matrix


def _peaks(parts: Parts, state: Options, count: int) -> Rows:
    """Each block's largest magnitude. Double quantization stores those as indices into a table, in blocks again."""
    stored = parts["absmax"]
    if "nested_offset" not in state:
        require(stored, "F32", count)
        return stored.read_floats
    block, offset = state["nested_blocksize"], np.float32(state["nested_offset"])
    table, outer = parts["nested_quant_map"], parts["nested_absmax"]
    require(stored, "U8", count)
    require(table, "F32", 256)
    require(outer, "F32", -(-count // block))

    def read(start: int, stop: int) -> np.ndarray:
        factors = outer.read()[np.arange(start, stop) // block]
        return np.asarray(table.read()[stored.read(start, stop)] * factors + offset)

    return read


def _int8(weight: Tensor, parts: Parts) -> Tensor:
    """Its threshold for outliers is about activations. All the weights are in the bytes."""
    rows, inputs = weight.shape
    require(weight, "I8", rows, inputs)
    require(peaks := parts["SCB"], "F32", rows)
    if "weight_format" in parts and parts["weight_format"].read().any():
        raise ValueError("its weight_format is one of the tiled layouts of an old bitsandbytes. Save it again")

    def scales(start: int, stop: int, count: int = inputs // BLOCK) -> np.ndarray:
        return np.asarray(peaks.read(start, stop)[:, None] / np.float32(127)).repeat(count, 1)

    if inputs % BLOCK:
        return Tensor("F32", weight.shape, lambda a, b: weight.read(a, b) * scales(a, b, 1), origin="LLM.int8")
    return coded((rows, inputs), weight.read, scales, levels=None, origin="LLM.int8")
