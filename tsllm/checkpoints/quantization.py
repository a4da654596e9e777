"""Weights in blocks of 32, with a float16 scale for each group of blocks. docs/archive.md gives the format."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, TensorType
from tsllm.errors import ModelError, SettingsError
from tsllm.native.abi import FORMATS, NativeError, check, library
from tsllm.native.runtime import Runtime

BLOCK = 32
ROTATED_GROUP = 2  # blocks of rotated int8 that share a scale, unless a row has an odd number
FP8_COLUMNS = 128  # that share a float32 scale, in FP8 weights that are kept for a GPU
BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8}  # tsllm reads five and six bits, and never rounds to them
SCALE_SUFFIX, LEVELS_SUFFIX = "_scale", "_levels"
INT4_LEVELS = (-127, -101, -80, -63, -48, -35, -23, -11, 0, 12, 24, 37, 51, 67, 86, 110)  # where an archive has none
ROUNDING_LEVELS = (-22, -17, -13, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 11, 14, 18)  # as in csrc/weights/layout.h
_ROTATION_SIGNS = 0xA3F2C9BF  # likewise


def quantization_config(quantization: str) -> dict[str, Any]:
    """What marks config.json, so that no other program takes the integers for weights."""
    return {"quant_method": "tsllm", "format": quantization}


def quantization_section(config: Mapping[str, Any]) -> Any:
    marked = config.get("quantization_config") or config.get("quantization")
    if not marked and isinstance(text := config.get("text_config"), dict):
        marked = text.get("quantization_config")
    return marked


def stored_quantization(config: Mapping[str, Any]) -> str | None:
    """The format of weights that tsllm has quantized; None for all others."""
    marked = quantization_section(config)
    return str(marked["format"]) if marked in map(quantization_config, (*BITS, "fp8")) else None


def wanted_quantization(stored: str | None, asked: str | None) -> str | None:
    if stored and asked not in (None, stored):
        raise SettingsError(f"These weights are already {stored}. For {asked}, start from the original.")
    return asked or stored


def largest_group(inputs: int, most: int) -> int:
    """How many blocks, up to `most`, divide a row evenly."""
    return next(group for group in range(most, 0, -1) if -(-inputs // BLOCK) % group == 0)


@functools.cache
def rotation() -> np.ndarray:
    """The orthogonal matrix R for which `block @ R` is the rotated block. It spreads an outlier over all 32 places."""
    places = range(BLOCK)
    flips = [[(i & j).bit_count() + (_ROTATION_SIGNS >> i & 1) for j in places] for i in places]
    return np.asarray((-1.0) ** np.array(flips) / BLOCK**0.5, np.float32)


def quantized_types(shape: tuple[int, ...], form: str, group: int = 1) -> tuple[TensorType, TensorType]:
    """The types of a matrix's values and of its scales, in one of BITS or in int8_rotated."""
    rows, blocks, bits = shape[0], -(-shape[1] // BLOCK), BITS.get(form, 8)
    values = TensorType("I8" if bits == 8 else "U8", (rows, blocks * BLOCK * bits // 8))
    return values, TensorType("F16", (rows, blocks // group, *{"int8_rotated": [1], "int6": [2]}.get(form, [])))


@dataclass(frozen=True)
class Weight:
    """A parameter on its way from a checkpoint to an archive or a runner."""

    name: str
    tensor: Tensor
    quantization: str | None = None  # its target format; if set, the tensor is a matrix with a row for each output
    # If it is already quantized: [rows, groups], plus a last axis of 1 if rotated or 2 with offsets or in int6.
    scales: Tensor | None = None
    levels: tuple[int, ...] = ROUNDING_LEVELS  # what each 4-bit index stands for
    rounds_inputs: bool = False  # to bfloat16, which the tensor is too
    wanted_group: int = 1  # if it has no scales yet
    wants_rotation: bool = False  # likewise

    def widen(self, values: np.ndarray, scales: np.ndarray, columns: int) -> np.ndarray:
        """The float32 weights that some of its rows stand for."""
        is_fp8 = self.quantization == "fp8"
        return dequantize(byte_floats("F8_E4M3")[values] if is_fp8 else values, scales, columns, self.levels)

    @property
    def scale_columns(self) -> int:
        """How many inputs share a scale."""
        return BLOCK * self.group

    @property
    def format(self) -> str:
        """The name of the kernels' format."""
        if self.rounds_inputs:
            return "bfloat16_dot"
        if self.is_rotated:
            return "int8_rotated"
        if self.scales and self.scales.shape[2:] == (2,) and self.quantization != "int6":
            return f"{self.quantization}_offset"
        return self.quantization or FLOAT_FORMATS.get(self.tensor.dtype, self.tensor.dtype)  # integers keep theirs

    @property
    def bits(self) -> int:
        """Of each value, if it is quantized."""
        return BITS.get(self.quantization or "", 8)

    @property
    def is_rotated(self) -> bool:
        return self.wants_rotation if self.scales is None else self.scales.shape[2:] == (1,)

    def unrotated(self, columns: int) -> "Weight":
        """Rotated, five and six bits, which only the CPU's kernels read, become plain int8 with a scale for each block.

        Stored weights are rounded a second time for that.
        """
        return self.as_int8(columns) if self.is_rotated or self.bits in (5, 6) else self

    def as_int8(self, columns: int) -> "Weight":
        if not (scales := self.scales):
            return Weight(self.name, self.tensor, "int8")

        def read(start: int, stop: int) -> np.ndarray:
            return np.ascontiguousarray(self.widen(self.tensor.read(start, stop), scales.read(start, stop), columns))

        return Weight(self.name, Tensor("F32", (self.tensor.num_rows, columns), read), "int8")

    @property
    def group(self) -> int:
        """How many blocks share a scale."""
        if self.scales is None:
            return self.wanted_group
        return self.tensor.shape[1] * 8 // self.bits // BLOCK // self.scales.shape[1]

    def in_groups_of(self, group: int) -> "Weight":
        """With a scale for each so many blocks, which must divide its own group."""
        if not (scales := self.scales):
            return replace(self, wanted_group=group)
        times = self.group // group
        shape = (scales.shape[0], scales.shape[1] * times, *scales.shape[2:])
        return replace(self, scales=Tensor(scales.dtype, shape, lambda *span: scales.read(*span).repeat(times, 1)))

    @property
    def types(self) -> dict[str, TensorType]:
        """The tensors that will hold it."""
        has_table = self.quantization == "int4" and self.levels != INT4_LEVELS
        table = {self.name + LEVELS_SUFFIX: TensorType("I8", (16,))} if has_table else {}
        if self.scales:
            return {self.name: self.tensor, self.name + SCALE_SUFFIX: self.scales, **table}
        if self.quantization:
            values, scales = quantized_types(self.tensor.shape, self.format, self.group)
            return {self.name: values, self.name + SCALE_SUFFIX: scales, **table}
        return {self.name: self.tensor}

    def rows(self, runtime: Runtime | None) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        """A few megabytes at a time: the first row's number, the values, and the scales if quantized."""
        for start, stop in self.tensor.chunks():
            if self.scales or not self.quantization:
                yield start, self.tensor.read(start, stop), self.scales.read(start, stop) if self.scales else None
                continue
            try:
                values, scales = quantize(runtime or Runtime(), self.tensor, start, stop, self.format, self.group)
            except NativeError as error:
                raise ModelError(f"Cannot quantize {self.name}: {error}.") from None
            yield start, values, scales


def quantize(
    runtime: Runtime, tensor: Tensor, start: int, stop: int, to: str, group: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The values and scales of some rows. In int4, the values are indices into ROUNDING_LEVELS."""
    rows = tensor.read(start, stop)
    value_type, scale_type = quantized_types(rows.shape, to, group)
    values = np.empty(value_type.shape, np.uint8 if to == "int4" else np.int8)
    scales = np.empty(scale_type.shape, np.float16)
    source = rows.ctypes.data, FORMATS[FLOAT_FORMATS[tensor.dtype]], *rows.shape
    results = values.ctypes.data, scales.ctypes.data
    check(library().tsllm_quantize(runtime.handle, *source, FORMATS[to], group, *results))
    return values, scales


def dequantize(values: np.ndarray, scales: np.ndarray, columns: int, levels: Sequence[int] = INT4_LEVELS) -> np.ndarray:
    """The float32 weights that the values and scales stand for."""
    bits = 8 * values.shape[1] // scales.shape[1] // BLOCK  # five and six bits have scales for every block
    if values.dtype == np.uint8 and bits in (5, 6):
        scales = scales.reshape(len(scales), -1) if bits == 6 else scales
        values = unpack_codes(values, bits).astype(np.int8) - (0 if scales.ndim == 3 else 1 << bits - 1)
    elif values.dtype == np.uint8:
        values = np.array(levels, np.int8)[unpack_nibbles(values)]
    factors = scales.astype(np.float32).reshape(*scales.shape[:2], -1)
    groups = values.reshape(*scales.shape[:2], -1) * factors[..., :1]
    if scales.shape[2:] == (2,):
        groups += factors[..., 1:]
    elif scales.shape[2:] == (1,):
        groups = groups.reshape(-1, BLOCK) @ rotation().T
    return np.asarray(groups.reshape(len(scales), -1)[:, :columns])


@functools.cache
def byte_floats(dtype: str) -> np.ndarray:
    """The value of each byte, in one of safetensors' 8-bit floats."""
    import torch

    kind = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}[dtype]
    return np.asarray(torch.arange(256, dtype=torch.uint8).view(kind).float().numpy())


def unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    """Each byte as two, its low half first."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def pack_nibbles(indices: np.ndarray) -> np.ndarray:
    return np.asarray(indices[..., ::2] | indices[..., 1::2] << 4, np.uint8)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of unsigned codes of five or six bits, as csrc/tsllm.h lays them out."""
    blocks, shifts = codes.reshape(-1, BLOCK), _high_shifts(bits)
    high = np.bitwise_or.reduce((blocks >> 4).reshape(len(blocks), -1, len(shifts), 4) << shifts, axis=2)
    return np.concatenate([pack_nibbles(blocks & 15), high.reshape(len(blocks), -1)], axis=1).reshape(len(codes), -1)


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    blocks = packed.reshape(-1, BLOCK * bits // 8)
    high = blocks[:, BLOCK // 2 :].reshape(len(blocks), -1, 1, 4) >> _high_shifts(bits) & (1 << bits - 4) - 1
    return np.asarray(unpack_nibbles(blocks[:, : BLOCK // 2]) | high.reshape(-1, BLOCK) << 4).reshape(len(packed), -1)


def _high_shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits - 4, dtype=np.uint8)[:, None]
