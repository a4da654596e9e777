"""The schemes in which safetensors checkpoints are published: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tsllm.checkpoints.coded import (
    FP4_LEVELS,
    SIGNED_LEVELS,
    Rows,
    as_matrices,
    as_rows,
    coded,
    power_of_two_scales,
)
from tsllm.checkpoints.quantization import (
    BLOCK,
    pack_nibbles,
    quantization_section,
    stored_quantization,
    unpack_nibbles,
)
from tsllm.checkpoints.tensors import Tensor
from tsllm.errors import ModelError, shown

Options = Mapping[str, Any]
Parts = dict[str, Tensor]  # a matrix's tensors, by the ends of their names

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
# For each scheme, the values of its options that can be read. An option that is absent always can.
_SCHEMES: dict[str, dict[str, tuple[Any, ...]]] = {
    "gptq": {"bits": (2, 4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")}
    | {"pack_dtype": ("int32",), "is_marlin_format": (False,)},
    "awq": {"bits": (4,), "version": ("gemm", "GEMM"), "format": ("gemm",), "backend": ("autoawq", "auto")},
    "compressed-tensors": {"format": _COMPRESSED_FORMATS, "transform_config": ({},)},
    "fp8": {},
    "fbgemm_fp8": {},
    "mxfp4": {},
}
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
    if not isinstance(name, str) or name not in _SCHEMES:
        known = ", ".join(_SCHEMES)
        raise ModelError(f"The weights are quantized with {shown(name)}, and tsllm reads {known} and GGUF. {advice}")
    wrong = {key: options[key] for key, known in _SCHEMES[name].items() if options.get(key) not in (None, *known)}
    if isinstance(sparsity := options.get("sparsity_config"), dict) and sparsity.get("format", "dense") != "dense":
        wrong["sparsity_config"] = sparsity["format"]
    for key, value in wrong.items():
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
            result[name] = tensor
    read_whole = functools.lru_cache(2)(Tensor.read)  # for a matrix whose rows are its inputs
    for name, parts in matrices.items():
        try:
            if "qweight" in parts:
                result[name] = (_awq if options["quant_method"] == "awq" else _gptq)(parts, options, read_whole)
            elif "blocks" in parts:
                result[name] = _mxfp4_experts(parts)
            elif "packed" in parts:
                result[name] = _packed_floats(parts) if parts["packed"].dtype == "U8" else _packed_integers(parts)
            else:
                result[name] = _scaled(result[name], parts, options)
        except ModelError:
            raise
        except (KeyError, ValueError, IndexError, ArithmeticError) as error:
            raise ModelError(f"The tensors of {name} do not fit {options['quant_method']}: {error!r}.") from None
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
    size = int((groups == 0).sum())
    is_in_order = size % BLOCK == 0 and size and np.array_equal(groups, np.arange(shape[1]) // size)
    if bits > 4 or not is_in_order or shape[1] % size:

        def floats(*span: int) -> np.ndarray:
            return np.asarray((integers(*span).astype(np.float32) - zeros(*span)[:, groups]) * scales(*span)[:, groups])

        return Tensor("F32", shape, floats)

    def values(start: int, stop: int) -> np.ndarray:
        return pack_nibbles(integers(start, stop))

    def with_offsets(start: int, stop: int) -> np.ndarray:
        own = scales(start, stop)
        return np.stack([own, own * (8 - zeros(start, stop).astype(np.float32))], axis=-1)

    has_offsets = bool((zeros(0, shape[0]) != 8).any())
    factors = with_offsets if has_offsets else scales
    return coded(shape, values, factors, levels=SIGNED_LEVELS, group_size=size, has_offsets=has_offsets)


def _groups(listed: Tensor | None, inputs: int, count: int, size: int = 0) -> np.ndarray:
    groups = listed.read() if listed else np.arange(inputs) // (size if size > 0 and count > 1 else -(-inputs // count))
    if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= count:
        raise ValueError("its inputs are not all in a group")
    return groups


def _gptq(parts: Parts, options: Options, read_whole: Callable[[Tensor], np.ndarray]) -> Tensor:
    count, outputs = parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // outputs  # which may differ from one matrix to the next
    if bits not in (2, 4, 8):
        raise ValueError(f"it has {bits} bits")
    inputs = parts["qweight"].shape[0] * 32 // bits
    _require(parts["qweight"], "I32", inputs * bits // 32, outputs)
    _require(parts["qzeros"], "I32", count, outputs * bits // 32)
    is_first_version = "gptq_v2" not in (options.get("checkpoint_format"), options.get("format"))
    ones = np.uint32(is_first_version * 0xFFFFFFFF // ((1 << bits) - 1))  # it stores each zero less one
    return _affine(
        (outputs, inputs),
        bits,
        lambda start, stop: _unpacked(read_whole(parts["qweight"])[:, start:stop].T, bits),
        lambda start, stop: parts["scales"].read_floats().T[start:stop],
        lambda start, stop: _unpacked(parts["qzeros"].read().view(np.uint32) + ones, bits).T[start:stop],
        _groups(parts.get("g_idx"), inputs, count, options.get("group_size") or 0),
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
        _groups(None, inputs, count),
    )


def _packed_integers(parts: Parts) -> Tensor:
    """compressed-tensors adds half their range to values and to zeros."""
    outputs, inputs = map(int, parts["shape"].read())
    words, count = parts["packed"].shape[1], parts["scale"].shape[-1]
    bits = next((bits for bits in (4, 8, 2) if -(-inputs * bits // 32) == words), None)
    if not bits:
        raise ValueError("it does not have 2, 4 or 8 bits")
    _require(parts["packed"], "I32", outputs, words)

    def scales(start: int, stop: int) -> np.ndarray:
        return np.broadcast_to(parts["scale"].read_floats(), (outputs, count))[start:stop]

    def zeros(start: int, stop: int) -> np.ndarray:
        if "zero_point" not in parts:
            return np.full((stop - start, count), 1 << bits - 1, np.uint8)
        stored = parts["zero_point"].read()
        unsigned = (
            _unpacked(stored.T, bits).T if stored.dtype == np.int32 else stored.astype(np.int16) + (1 << bits - 1)
        )
        return np.asarray(unsigned[start:stop])

    def integers(start: int, stop: int) -> np.ndarray:
        return _unpacked(parts["packed"].read(start, stop), bits)[:, :inputs]

    return _affine((outputs, inputs), bits, integers, scales, zeros, _groups(parts.get("g_idx"), inputs, count))


def _packed_floats(parts: Parts) -> Tensor:
    """MXFP4, or NVFP4, whose scales are for 16 inputs and so do not fit our blocks."""
    values, scales = parts["packed"], parts["scale"]
    shape = values.shape[0], 2 * values.shape[1]
    if "global_scale" not in parts:
        _require(scales, "U8", shape[0], shape[1] // BLOCK)
        return coded(shape, values.read, lambda *span: power_of_two_scales(scales.read(*span)), levels=FP4_LEVELS)
    _require(scales, "F8_E4M3", shape[0], shape[1] // 16)

    def floats(start: int, stop: int) -> np.ndarray:
        factors = _floats(scales, start, stop) / (2 * parts["global_scale"].read_floats())
        return np.asarray(
            np.array(FP4_LEVELS, np.float32)[unpack_nibbles(values.read(start, stop))] * factors.repeat(16, 1)
        )

    return Tensor("F32", shape, floats)


def _mxfp4_experts(parts: Parts) -> Tensor:
    count, outputs, blocks = parts["scales"].shape
    _require(parts["blocks"], "U8", count, outputs, blocks, BLOCK // 2)
    stored, exponents = parts["blocks"], as_rows(parts["scales"])
    shape = (count, outputs, blocks * BLOCK // 2)
    values = as_rows(Tensor("U8", shape, lambda start, stop: stored.read(start, stop).reshape(-1, *shape[1:])))
    rows = coded(
        (count * outputs, blocks * BLOCK),
        values.read,
        lambda start, stop: power_of_two_scales(exponents.read(start, stop)),
        levels=FP4_LEVELS,
    )
    return as_matrices(rows, count, flipped=True)


def _scaled(weight: Tensor, parts: Parts, options: Options) -> Tensor:
    """Bytes or 8-bit floats, with a scale for the whole matrix, for each row, or for each tile."""
    if weight.dtype not in ("I8", "F8_E4M3", "F8_E5M2"):
        return weight  # it was calibrated, and saved before it was compressed
    scale = parts.get("scale_inv") or parts["scale"]
    grid = (*scale.shape, *[1] * (len(weight.shape) - len(scale.shape)))
    stated = [[1, *group["weights"]["block_structure"]] for group in _block_groups(options)]
    tile = next(iter(stated), [1, *(options.get("weight_block_size") or (0, 0))])[-len(grid) :]
    # A stated size counts where the last tile is cut short, since the shapes alone would then mislead.
    sizes = [
        given if given and math.ceil(size / given) == count else math.ceil(size / count)
        for size, count, given in zip(weight.shape, grid, tile, strict=True)
    ]
    groups = _groups(parts.get("g_idx"), weight.shape[-1], grid[-1], sizes[-1])

    def spread(tensor: Tensor, start: int, stop: int) -> np.ndarray:
        middle = [np.arange(size) // each for size, each in zip(weight.shape[1:-1], sizes[1:-1], strict=True)]
        return np.asarray(_floats(tensor).reshape(grid)[np.ix_(np.arange(start, stop) // sizes[0], *middle, groups)])

    def floats(start: int, stop: int) -> np.ndarray:
        zeros = spread(parts["zero_point"], start, stop) if "zero_point" in parts else 0
        return np.asarray((_floats(weight, start, stop) - zeros) * spread(scale, start, stop))

    return Tensor("F32", weight.shape, floats)


def _block_groups(options: Options) -> list[Options]:
    groups = (options.get("config_groups") or {}).values()
    return [group for group in groups if isinstance((group.get("weights") or {}).get("block_structure"), list)]


def _floats(tensor: Tensor, start: int = 0, stop: int | None = None) -> np.ndarray:
    if not tensor.dtype.startswith("F8"):
        return tensor.read_floats(start, stop)
    return np.asarray(_byte_floats(tensor.dtype)[tensor.read(start, stop)])


@functools.cache
def _byte_floats(dtype: str) -> np.ndarray:
    """The value of each byte."""
    import torch

    kind = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}[dtype]
    return np.asarray(torch.arange(256, dtype=torch.uint8).view(kind).float().numpy())
