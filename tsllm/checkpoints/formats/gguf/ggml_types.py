"""Reads GGUF's quantization types. Those that our kernels support keep their integers; `gguf` dequantizes the rest."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import gguf
import numpy as np

from tsllm.checkpoints.formats.gguf.header import StoredTensor
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, tensor_in_file
from tsllm.checkpoints.quantization import pack_codes, pack_nibbles
from tsllm.checkpoints.quantized.coded import FP4_LEVELS, SIGNED_LEVELS, coded, power_of_two_scales
from tsllm.errors import ModelError

Reader = Callable[[np.ndarray], np.ndarray]  # of some blocks' bytes, a block in each row

_UNSIGNED_LEVELS = tuple(range(16))
_IQ4_LEVELS = tuple(gguf.quants.IQ4_NL.kvalues)


class _Kept(NamedTuple):
    values: Reader
    scales: Reader
    levels: tuple[int, ...] | None
    has_offsets: bool = False
    bits: int | None = None


def _halves(blocks: np.ndarray, count: int = 1) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, : 2 * count]).view(np.float16).astype(np.float32)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each run of bytes holds that many inputs in its lowest bits, the next so many in the next bits, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _nibbles(start: int, run: int = 16) -> Reader:
    return lambda blocks: pack_nibbles(_fields(blocks[:, start:], 4, run))


def _five_bits(start: int, low_run: int = 16, high_run: int = 1) -> Reader:
    """A block's fifth bits come first, and take a fifth of its codes' bytes."""

    def read(blocks: np.ndarray) -> np.ndarray:
        middle = start + (blocks.shape[1] - start) // 5
        return pack_codes(
            _fields(blocks[:, middle:], 4, low_run) | _fields(blocks[:, start:middle], 1, high_run) << 4, 5
        )

    return read


def _q6_k_codes(blocks: np.ndarray) -> np.ndarray:
    return pack_codes(_fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4, 6)


def _q6_k_scales(blocks: np.ndarray) -> np.ndarray:
    return np.asarray(_halves(blocks[:, 208:]) * blocks[:, 192:208].astype(np.int8))


def _q4_k_scales(blocks: np.ndarray) -> np.ndarray:
    factors, (scales, minima) = _halves(blocks, 2), gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return np.stack([factors[:, :1] * scales, -factors[:, 1:] * minima], axis=-1)


def _iq4_xs_scales(blocks: np.ndarray) -> np.ndarray:
    high = np.ascontiguousarray(blocks[:, 2:4]).view(np.uint16) >> np.arange(0, 16, 2) & 3
    low = (blocks[:, 4:8, None] >> np.array([0, 4]) & 15).reshape(-1, 8)
    return np.asarray(_halves(blocks) * ((low | high << 4) - 32), np.float32)


_KEPT = {
    "Q8_0": _Kept(lambda blocks: blocks[:, 2:].astype(np.int8), _halves, None),
    "Q4_0": _Kept(_nibbles(2), _halves, SIGNED_LEVELS),
    "Q4_1": _Kept(_nibbles(4), lambda blocks: _halves(blocks, 2), _UNSIGNED_LEVELS, has_offsets=True),
    "Q4_K": _Kept(_nibbles(16, 32), _q4_k_scales, _UNSIGNED_LEVELS, has_offsets=True),
    "Q5_0": _Kept(_five_bits(2), _halves, None, bits=5),
    "Q5_1": _Kept(_five_bits(4), lambda blocks: _halves(blocks, 2), None, has_offsets=True, bits=5),
    "Q5_K": _Kept(_five_bits(16, 32, 32), _q4_k_scales, None, has_offsets=True, bits=5),
    "Q6_K": _Kept(_q6_k_codes, _q6_k_scales, None, bits=6),
    "IQ4_NL": _Kept(_nibbles(2), _halves, _IQ4_LEVELS),
    "IQ4_XS": _Kept(_nibbles(8), _iq4_xs_scales, _IQ4_LEVELS),
    "MXFP4": _Kept(_nibbles(1), lambda blocks: power_of_two_scales(blocks[:, :1]), FP4_LEVELS),
}


def read_tensor(stored: StoredTensor) -> Tensor:
    """A vector, or else all dimensions but the last as rows."""
    kind, (*others, columns) = stored.kind, stored.shape
    shape = math.prod(others), columns
    if kind.name in FLOAT_FORMATS:
        floats = tensor_in_file(stored.path, stored.offset, kind.name, shape if others else (columns,))
        return replace(floats, origin=FLOAT_FORMATS[kind.name])
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    rows = tensor_in_file(stored.path, stored.offset, "U8", (shape[0], stored.row_bytes))
    if kept := _KEPT.get(kind.name):

        def by_rows(read: Reader, *last: int) -> Callable[[int, int], np.ndarray]:
            def source(start: int, stop: int) -> np.ndarray:
                blocks = rows.read(start, stop).reshape(-1, block_bytes)
                return read(blocks).reshape(stop - start, -1, *last)

            return source

        values, scales = by_rows(kept.values), by_rows(kept.scales, *[2] * (kept.has_offsets or kept.bits == 6))
        return coded(
            shape, values, scales, levels=kept.levels, has_offsets=kept.has_offsets, bits=kept.bits, origin=kind.name
        )
    try:
        gguf.dequantize(rows.read(0, 1), kind)
    except NotImplementedError:
        raise ModelError(f"{stored.name} is of the type {kind.name}, which the gguf package cannot read.") from None
    return Tensor("F32", shape, lambda start, stop: gguf.dequantize(rows.read(start, stop), kind), origin=kind.name)
