"""Weights in blocks of 32 with a float16 scale each, laid out for any device. docs/archive.md gives the format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsllm.checkpoints.tensors import FLOAT_FORMATS, Tensor, TensorType
from tsllm.errors import ModelError, SettingsError, shown
from tsllm.native.abi import FORMATS, NativeError, check, library
from tsllm.native.runtime import Runtime

BLOCK = 32
SCALE_SUFFIX = "_scale"
INT4_LEVELS = (-127, -101, -80, -63, -48, -35, -23, -11, 0, 12, 24, 37, 51, 67, 86, 110)  # as in csrc/layout.h


def quantization_config(quantization: str) -> dict[str, Any]:
    """What marks config.json, so that no other program takes the integers for weights."""
    return {"quant_method": "tsllm", "format": quantization}


def stored_quantization(config: Mapping[str, Any]) -> str | None:
    marked = config.get("quantization_config") or config.get("quantization")
    if not marked and isinstance(text := config.get("text_config"), dict):
        marked = text.get("quantization_config")
    if not marked:
        return None
    if marked in (quantization_config("int8"), quantization_config("int4")):
        return str(marked["format"])
    method = marked.get("quant_method", marked) if isinstance(marked, dict) else marked
    raise ModelError(
        f"The weights are quantized with {shown(method)}, which tsllm cannot run. "
        "Use the original model, with --quantize int8 or int4."
    )


def wanted_quantization(stored: str | None, asked: str | None) -> str | None:
    if stored and asked not in (None, stored):
        raise SettingsError(f"These weights are already {stored}. For {asked}, start from the original.")
    return asked or stored


def quantized_types(shape: tuple[int, ...], quantization: str) -> tuple[TensorType, TensorType]:
    """The types of a matrix's values and of its scales."""
    rows, blocks = shape[0], -(-shape[1] // BLOCK)
    values = ("I8", (rows, blocks * BLOCK)) if quantization == "int8" else ("U8", (rows, blocks * BLOCK // 2))
    return TensorType(*values), TensorType("F16", (rows, blocks))


@dataclass(frozen=True)
class Weight:
    """A parameter on its way from a checkpoint to an archive or a runner."""

    name: str
    tensor: Tensor
    quantization: str | None = None  # that it is to have; the tensor is then a matrix with a row for each output
    scales: Tensor | None = None  # if it has that already

    @property
    def format(self) -> str:
        return self.quantization or FLOAT_FORMATS[self.tensor.dtype]

    @property
    def types(self) -> dict[str, TensorType]:
        """The tensors that will hold it."""
        if self.scales:
            return {self.name: self.tensor, self.name + SCALE_SUFFIX: self.scales}
        if self.quantization:
            values, scales = quantized_types(self.tensor.shape, self.quantization)
            return {self.name: values, self.name + SCALE_SUFFIX: scales}
        return {self.name: self.tensor}

    def rows(self, runtime: Runtime | None) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        """A few megabytes at a time: the first row's number, the values, and the scales if quantized."""
        for start, stop in self.tensor.chunks():
            if self.scales or not self.quantization:
                yield start, self.tensor.read(start, stop), self.scales.read(start, stop) if self.scales else None
                continue
            try:
                values, scales = quantize(runtime or Runtime(), self.tensor, start, stop, self.quantization)
            except NativeError as error:
                raise ModelError(f"Cannot quantize {self.name}: {error}.") from None
            yield start, values, scales


def quantize(runtime: Runtime, tensor: Tensor, start: int, stop: int, to: str) -> tuple[np.ndarray, np.ndarray]:
    """The values and scales of some rows."""
    rows = tensor.read(start, stop)
    value_type, scale_type = quantized_types(rows.shape, to)
    values = np.empty(value_type.shape, np.int8 if to == "int8" else np.uint8)
    scales = np.empty(scale_type.shape, np.float16)
    source = rows.ctypes.data, FORMATS[FLOAT_FORMATS[tensor.dtype]], *rows.shape
    check(library().tsllm_quantize(runtime.handle, *source, FORMATS[to], values.ctypes.data, scales.ctypes.data))
    return values, scales


def dequantize(values: np.ndarray, scales: np.ndarray, columns: int) -> np.ndarray:
    """The float32 weights that the values and scales stand for."""
    if values.dtype == np.uint8:
        values = np.array(INT4_LEVELS, np.int8)[np.stack([values & 15, values >> 4], axis=-1)]
    blocks = values.reshape(*scales.shape, BLOCK) * scales.astype(np.float32)[..., None]
    return np.asarray(blocks.reshape(len(scales), -1)[:, :columns])
