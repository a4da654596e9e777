"""The schemes in which safetensors checkpoints are published: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor
from tsllm.checkpoints.quantization import (
    BLOCK,
    FP8_COLUMNS,
    Weight,
    byte_floats,
    pack_nibbles,
    quantization_section,
    stored_quantization,
    unpack_nibbles,
)
from tsllm.checkpoints.quantized.coded import (
    FP4_LEVELS,
    SIGNED_LEVELS,
    Coded,
    Rows,
    as_matrices,
    as_rows,
    coded,
    power_of_two_scales,
)
from tsllm.checkpoints.quantized.scheme_options import (
    SCHEMES,
    WIDTHS,
    Options,
    is_in_activation_order,
    is_symmetric,
    may_be_symmetric,
    stated_tiles,
    stores_zeros_less_one,
    unreadable_options,
)
from tsllm.errors import ModelError, shown

Parts = dict[str, Tensor]  # a matrix's tensors, by the ends of their names

_PART = re.compile(
    r"(.*)\.(qweight|qzeros|scales|g_idx)|(.*?)_(packed|shape|zero_point|g_idx|blocks|scales|(?:global_)?scale|scale_inv)"
)
# These round activations or the KV cache, which we do in our own way.
_FOR_ACTIVATIONS = re.compile(r".*[._]((input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|input_scale_ub)")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's outputs


def published_scheme(config: Options) -> str | None:
    """The name of another program's scheme. One that cannot be read is refused, from config.json alone."""
    options = quantization_section(config)
    if not options or stored_quantization(config):
        return None
    name = options.get("quant_method", options) if isinstance(options, dict) else options
    advice = "Use the original model, with --quantize int8 or int4."
    if not isinstance(name, str) or name not in SCHEMES:
        known = ", ".join(SCHEMES)
        raise ModelError(f"The weights are quantized with {shown(name)}, and tsllm reads {known} and GGUF. {advice}")
    try:
        wrong = next(unreadable_options(options), None)
    except (AttributeError, TypeError):
        raise ModelError(f"config.json's quantization_config is not in the form that {name} writes.") from None
    if wrong:
        key, value = wrong
        raise ModelError(
            f"The weights are quantized with {name} and {key} {shown(value)}, which tsllm cannot read. {advice}"
        )
    return name


def decoded(tensors: Mapping[str, Tensor], config: Options) -> dict[str, Tensor]:
    """The tensors, with each matrix's parts replaced by one float tensor under its usual name."""
    options, result = quantization_section(config), {}
    matrices: dict[str, Parts] = {}
    for name, tensor in tensors.items():
        if _FOR_ACTIVATIONS.fullmatch(name):
            continue
        match = _PART.fullmatch(name)
        if match and match[1]:
            matrices.setdefault(f"{match[1]}.weight", {})[match[2]] = tensor
        elif match and any(match[3] + end in tensors for end in ("", "_packed", "_blocks")):
            matrices.setdefault(match[3], {})[match[4]] = tensor
        else:
            result[name] = replace(tensor, origin=FLOAT_FORMATS.get(tensor.dtype))
    read_whole = functools.lru_cache(2)(Tensor.read)  # for a matrix whose rows are its inputs
    for name, parts in matrices.items():
        try:
            if "qweight" in parts:
                result[name] = (_awq if options["quant_method"] == "awq" else _gptq)(parts, options, read_whole)
            elif "blocks" in parts:
                result[name] = _mxfp4_experts(parts)
            elif "packed" in parts:
                is_floats = parts["packed"].dtype == "U8"
                result[name] = _packed_floats(parts) if is_floats else _packed_integers(parts, options)
            else:
                result[name] = _scaled(result[name], parts, options)
        except ModelError:
            raise
        except (KeyError, ValueError, IndexError, TypeError, ArithmeticError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"The tensors of {name} do not fit {options['quant_method']}: {reason}.") from None
    return result


def _require(tensor: Tensor, dtype: str, *shape: int) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(f"one is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """Each 32-bit word of the last axis as its fields, the lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    fields = (octets[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return np.asarray(fields.reshape(*words.shape[:-1], -1))


def _affine(shape: tuple[int, int], bits: int, integers: Rows, scales: Rows, zeros: Rows, groups: np.ndarray) -> Tensor:
    """scale * (integer - zero), where `groups` says which scale and zero each input has."""
    # The longest runs of inputs that each lie within one group. A last group that is cut short makes them shorter.
    size = math.gcd(shape[1], *(np.flatnonzero(np.diff(groups)) + 1).tolist())
    origin, middle = f"{bits}-bit integers", 1 << bits - 1
    has_offsets = bool((zeros(0, shape[0]) != middle).any())  # which also shows that the zeros have their shape
    if bits > 4 or size % BLOCK:
        if bits <= 4:
            is_shuffled = (np.diff(groups) < 0).any()
            origin += " in activation order" if is_shuffled else f" in groups of {(groups == groups[0]).sum()}"

        def floats(*span: int) -> np.ndarray:
            return np.asarray((integers(*span).astype(np.float32) - zeros(*span)[:, groups]) * scales(*span)[:, groups])

        return Tensor("F32", shape, floats, origin=origin)

    def values(start: int, stop: int) -> np.ndarray:
        return pack_nibbles(integers(start, stop) + (8 - middle))

    def factors(start: int, stop: int) -> np.ndarray:
        own = scales(start, stop)
        if has_offsets:
            own = np.stack([own, own * (middle - zeros(start, stop).astype(np.float32))], axis=-1)
        return own[:, runs]

    runs = groups[::size].copy()
    return coded(shape, values, factors, levels=SIGNED_LEVELS, group_size=size, has_offsets=has_offsets, origin=origin)


def _groups(listed: Tensor | None, inputs: int, count: int, options: Options, bits: int) -> np.ndarray:
    """The group of each input. A list that was never filled in is all -1 in compressed-tensors, and all 0 in GPTQ."""
    if listed is None or ((groups := listed.read()) == -1).all() or not groups.any():
        if count > 1 and is_in_activation_order(options, bits):
            raise ValueError("config.json says that its inputs are in activation order, and no g_idx gives that order")
        size = _tile_size(inputs, count, [tile[1] for tile in stated_tiles(options)])
        return np.arange(inputs, dtype=np.int32) // size
    if groups.dtype.kind != "i" or groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= count:
        raise ValueError("its inputs are not all in a group")
    return groups


def _tile_size(length: int, count: int, stated: Iterable[int]) -> int:
    """How much of a dimension each of `count` scales covers. If the last is cut short, only config.json can tell."""
    for size in stated:
        if size > 0 and -(-length // size) == count:
            return size
    if length % count:
        raise ValueError(f"{count} scales do not divide {length} weights")
    return length // count


def _gptq(parts: Parts, options: Options, read_whole: Callable[[Tensor], np.ndarray]) -> Tensor:
    count, outputs = parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // outputs  # which may differ from one matrix to the next
    if bits not in WIDTHS:
        raise ValueError(f"it has {bits} bits")
    inputs = parts["qweight"].shape[0] * 32 // bits
    _require(parts["qweight"], "I32", inputs * bits // 32, outputs)
    _require(parts["qzeros"], "I32", count, outputs * bits // 32)
    words, each = parts["qzeros"].read().view(np.uint32), 0xFFFFFFFF // ((1 << bits) - 1)  # a 1 in each field
    # A symmetric matrix's zero is the middle of the range. Tools store that, one less or nothing, under either format.
    is_fixed = may_be_symmetric(options) and words.flat[0] % each == 0 and (words == words.flat[0]).all()
    ones = np.uint32(each * stores_zeros_less_one(options))

    def zeros(start: int, stop: int) -> np.ndarray:
        if is_fixed:
            return np.full((stop - start, count), 1 << bits - 1, np.uint8)
        return _unpacked(parts["qzeros"].read().view(np.uint32) + ones, bits).T[start:stop]

    return _affine(
        (outputs, inputs),
        bits,
        lambda start, stop: _unpacked(read_whole(parts["qweight"])[:, start:stop].T, bits),
        lambda start, stop: parts["scales"].read_floats().T[start:stop],
        zeros,
        _groups(parts.get("g_idx"), inputs, count, options, bits),
    )


def _awq(parts: Parts, options: Options, read_whole: Callable[[Tensor], np.ndarray]) -> Tensor:
    (count, outputs), inputs = parts["scales"].shape, parts["qweight"].shape[0]
    _require(parts["qweight"], "I32", inputs, outputs // 8)
    _require(parts["qzeros"], "I32", count, outputs // 8)

    def columns(words: np.ndarray, start: int, stop: int) -> np.ndarray:
        fields = _unpacked(words[:, start // 8 : -(-stop // 8)], 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER]
        return fields.reshape(len(words), -1).T[start % 8 :][: stop - start]

    return _affine(
        (outputs, inputs),
        4,
        lambda start, stop: columns(read_whole(parts["qweight"]), start, stop),
        lambda start, stop: parts["scales"].read_floats().T[start:stop],
        lambda start, stop: columns(parts["qzeros"].read(), start, stop),
        _groups(None, inputs, count, options, 4),
    )


def _with_stated_zeros(parts: Parts, options: Options, bits: int) -> Parts:
    """compressed-tensors reads a zero point exactly where config.json says that a matrix is not symmetric."""
    symmetric = is_symmetric(options, bits)
    if symmetric is False and "zero_point" not in parts:
        raise ValueError("config.json says that it is not symmetric, and it has no zero_point")
    return {key: part for key, part in parts.items() if not (symmetric and key == "zero_point")}


def _packed_integers(parts: Parts, options: Options) -> Tensor:
    """compressed-tensors adds half their range to values and to zeros."""
    outputs, inputs = map(int, parts["shape"].read())
    words, (rows, count) = parts["packed"].shape[1], (*parts["scale"].shape, 1, 1)[:2]
    bits = next((bits for bits in (4, 8, 2) if -(-inputs * bits // 32) == words), None)
    if not bits:
        raise ValueError("it does not have 2, 4 or 8 bits")
    _require(parts["packed"], "I32", outputs, words)
    parts = _with_stated_zeros(parts, options, bits)
    height = _tile_size(outputs, rows, [tile[0] for tile in stated_tiles(options)])

    def scales(start: int, stop: int) -> np.ndarray:
        return parts["scale"].read_floats().reshape(rows, count)[np.arange(start, stop) // height]

    def zeros(start: int, stop: int) -> np.ndarray:
        if "zero_point" not in parts:
            return np.full((stop - start, count), 1 << bits - 1, np.uint8)
        stored = parts["zero_point"].read()
        is_packed = stored.dtype == np.int32
        unsigned = _unpacked(stored.T, bits).T[:rows] if is_packed else stored.astype(np.int16) + (1 << bits - 1)
        return np.asarray(unsigned.reshape(rows, count)[np.arange(start, stop) // height])

    def integers(start: int, stop: int) -> np.ndarray:
        return _unpacked(parts["packed"].read(start, stop), bits)[:, :inputs]

    groups = _groups(parts.get("g_idx"), inputs, count, options, bits)
    return _affine((outputs, inputs), bits, integers, scales, zeros, groups)


def _packed_floats(parts: Parts) -> Tensor:
    """MXFP4, or NVFP4, whose scales are for 16 inputs and so do not fit our blocks."""
    values, scales = parts["packed"], parts["scale"]
    shape = values.shape[0], 2 * values.shape[1]
    if "global_scale" not in parts:
        return _mxfp4(values, scales)
    _require(scales, "F8_E4M3", shape[0], shape[1] // 16)
    overall = parts["global_scale"].read_floats().item()

    def floats(start: int, stop: int) -> np.ndarray:
        factors = _floats(scales, start, stop) / (2 * overall)
        return np.asarray(
            np.array(FP4_LEVELS, np.float32)[unpack_nibbles(values.read(start, stop))] * factors.repeat(16, 1)
        )

    return Tensor("F32", shape, floats, origin="NVFP4")


def _mxfp4(values: Tensor, exponents: Tensor) -> Tensor:
    rows, inputs = values.shape[0], 2 * values.shape[1]
    _require(exponents, "U8", rows, inputs // BLOCK)

    def scales(start: int, stop: int) -> np.ndarray:
        return power_of_two_scales(exponents.read(start, stop))

    return coded((rows, inputs), values.read, scales, levels=FP4_LEVELS, origin="MXFP4")


def _mxfp4_experts(parts: Parts) -> Tensor:
    count, outputs, blocks = parts["scales"].shape
    _require(parts["blocks"], "U8", count, outputs, blocks, BLOCK // 2)
    stored, exponents = parts["blocks"], as_rows(parts["scales"])
    shape = (count, outputs, blocks * BLOCK // 2)
    values = as_rows(Tensor("U8", shape, lambda start, stop: stored.read(start, stop).reshape(-1, *shape[1:])))
    return as_matrices(_mxfp4(values, exponents), count, flipped=True)


def _scaled(weight: Tensor, parts: Parts, options: Options) -> Tensor:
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
    sizes = [_tile_size(length, count, heights) for length, count in zip(weight.shape[:-1], grid, strict=False)]
    groups = _groups(parts.get("g_idx"), weight.shape[-1], grid[-1], options, 8)
    parts = _with_stated_zeros(parts, options, 8)
    if "zero_point" in parts:
        _require(parts["zero_point"], parts["zero_point"].dtype, *scale.shape)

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
