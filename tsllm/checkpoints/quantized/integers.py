"""Decodes matrices of integers that are packed into 32-bit words: GPTQ, AWQ and compressed-tensors."""

import math
from collections.abc import Callable

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantization import (
    BLOCK,
    pack_nibbles,
)
from tsllm.checkpoints.quantized.coded import (
    SIGNED_LEVELS,
    Rows,
    coded,
)
from tsllm.checkpoints.quantized.parts import Parts, input_groups, require, tile_size, with_stated_zeros
from tsllm.checkpoints.quantized.scheme_options import (
    WIDTHS,
    Options,
    may_be_symmetric,
    stated_tiles,
    stores_zeros_less_one,
)

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's outputs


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


def gptq(parts: Parts, options: Options, read_whole: Callable[[Tensor], np.ndarray]) -> Tensor:
    count, outputs = parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // outputs  # which may differ from one matrix to the next
    if bits not in WIDTHS:
        raise ValueError(f"it has {bits} bits")
    inputs = parts["qweight"].shape[0] * 32 // bits
    require(parts["qweight"], "I32", inputs * bits // 32, outputs)
    require(parts["qzeros"], "I32", count, outputs * bits // 32)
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
        input_groups(parts.get("g_idx"), inputs, count, options, bits),
    )


def awq(parts: Parts, options: Options, read_whole: Callable[[Tensor], np.ndarray]) -> Tensor:
    (count, outputs), inputs = parts["scales"].shape, parts["qweight"].shape[0]
    require(parts["qweight"], "I32", inputs, outputs // 8)
    require(parts["qzeros"], "I32", count, outputs // 8)

    def columns(words: np.ndarray, start: int, stop: int) -> np.ndarray:
        fields = _unpacked(words[:, start // 8 : -(-stop // 8)], 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER]
        return fields.reshape(len(words), -1).T[start % 8 :][: stop - start]

    return _affine(
        (outputs, inputs),
        4,
        lambda start, stop: columns(read_whole(parts["qweight"]), start, stop),
        lambda start, stop: parts["scales"].read_floats().T[start:stop],
        lambda start, stop: columns(parts["qzeros"].read(), start, stop),
        input_groups(None, inputs, count, options, 4),
    )


def packed_integers(parts: Parts, options: Options) -> Tensor:
    """compressed-tensors adds half their range to values and to zeros."""
    outputs, inputs = map(int, parts["shape"].read())
    words, (rows, count) = parts["packed"].shape[1], (*parts["scale"].shape, 1, 1)[:2]
    bits = next((bits for bits in (4, 8, 2) if -(-inputs * bits // 32) == words), None)
    if not bits:
        raise ValueError("it does not have 2, 4 or 8 bits")
    require(parts["packed"], "I32", outputs, words)
    parts = with_stated_zeros(parts, options, bits)
    height = tile_size(outputs, rows, [tile[0] for tile in stated_tiles(options)])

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

    groups = input_groups(parts.get("g_idx"), inputs, count, options, bits)
    return _affine((outputs, inputs), bits, integers, scales, zeros, groups)
