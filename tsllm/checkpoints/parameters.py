"""Matches a checkpoint's tensors to a model's parameters, and decides the format in which each is stored and run.

The parameters come from a model's description, or from transformers' modules. Only headers are read here, except for
small tables and to compare tied tensors.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, TensorType, as_bfloat16, check_tensor
from tsllm.checkpoints.quantization import (
    BITS,
    FP8_COLUMNS,
    INT4_LEVELS,
    LEVELS_SUFFIX,
    ROTATED_GROUP,
    SCALE_SUFFIX,
    Weight,
    largest_group,
    quantized_types,
    stored_quantization,
    wanted_quantization,
)
from tsllm.checkpoints.quantized.coded import Coded, as_matrices
from tsllm.errors import ModelError, SettingsError

CONVERTED = "tsllm_converted"  # in config.json: the tensors have the model's own names and shapes


class Precision(Enum):
    """What quantizing a model does to one of its matrices."""

    LOW = auto()  # it takes the format that was asked for
    INT8 = auto()  # it gets int8 even in an int4 model, because it is sensitive, as the LM head is
    EXACT = auto()  # it stays unquantized, because it is small and sensitive, as a router is


@dataclass(frozen=True)
class Layout:
    """A parameter as `count` matrices with a row for each output."""

    count: int
    outputs: int
    inputs: int
    flipped: bool = False  # the model holds each with a row for each input


@dataclass(frozen=True)
class Parameter:
    """The name and shape of a tensor that the model needs."""

    name: str
    shape: tuple[int, ...]
    layout: Layout | None = None  # if it is made of matrices
    precision: Precision = Precision.LOW
    floats_only: bool = True


@dataclass(frozen=True)
class Slot:
    """A parameter, and the weight that fills it."""

    names: tuple[str, ...]  # several, if tied
    shape: tuple[int, ...]
    layout: Layout | None
    weight: Weight

    @functools.cached_property
    def matrices(self) -> Weight:
        """The weight, with the rows of all its matrices end to end."""
        assert self.layout
        weight = self.weight
        return weight if weight.quantization else replace(weight, tensor=_as_rows(weight.tensor, self.layout))


class Weights:
    """A slot for each parameter. Each of `ties` is a list of parameters that share a tensor, and most have one.

    `in_bfloat16` has unquantized matrices and their inputs rounded to that; if None, only where no matrix needs
    rounding for it. Published quantized weights are kept as they are where our formats hold them, and all their other
    matrices become int8, as five and six bits do if int8 is asked for. With `keeps_fp8`, for a GPU that multiplies
    those, FP8 weights are kept too, and beside them the matrices that were never quantized.
    """

    vocab_size: int
    max_positions: int
    task = "generate"

    def __init__(
        self,
        ties: Iterable[list[Parameter]],
        tensors: Mapping[str, Tensor],
        checkpoint: Checkpoint,
        quantization: str | None,
        *,
        in_bfloat16: bool | None = False,
        keeps_fp8: bool = False,
    ) -> None:
        self.scheme = checkpoint.scheme
        self.stored_quantization = stored_quantization(checkpoint.config)
        is_foreign = bool(self.scheme) or self.stored_quantization == "fp8"
        self.quantization = "int8" if is_foreign else wanted_quantization(self.stored_quantization, quantization)
        has_fp8 = self.stored_quantization == "fp8" or any(map(_is_fp8, tensors.values()))
        if keeps_fp8 and has_fp8 and not quantization:
            self.quantization = "fp8"
        ties = list(ties)
        if in_bfloat16 is None:
            matrices = (each for tie in ties for each in tie if each.layout and each.precision is not Precision.EXACT)
            in_bfloat16 = all(tensors[each.name].dtype == "BF16" for each in matrices if each.name in tensors)
        self.in_bfloat16 = in_bfloat16 and not self.quantization
        self._tensors, self._wants_int8 = tensors, quantization == "int8"
        self.slots = [slot for tie in ties for slot in self._slots(tie)]
        if is_foreign:
            if (fewest := min(slot.weight.bits for slot in self.slots)) < 8:
                self.quantization = f"int{fewest}"
            if quantization not in (None, self.quantization):
                raise SettingsError(
                    f"These weights are already quantized with {self.scheme or 'FP8'}, and run as {self.quantization}. "
                    f"Leave out --quantize, or for {quantization} start from the original."
                )

    @property
    def nbytes(self) -> int:
        """The size of the weights as they are stored."""
        return sum(kind.nbytes for slot in self.slots for kind in slot.weight.types.values())

    @property
    def is_rounded(self) -> bool:
        """Whether products are coarser than float32's, so that what runs beside them may be too."""
        return bool(self.quantization) or self.in_bfloat16

    @property
    def formats(self) -> set[str]:
        """Every format that a matrix has."""
        return {slot.weight.format for slot in self.slots if slot.layout}

    @property
    def layer_format(self) -> str:
        """One name for the weights' format. Mixed ones count as float32, which holds each of them exactly."""
        formats = self.formats
        if self.in_bfloat16:
            return "bfloat16"
        return self.quantization or (formats.pop() if len(formats) == 1 else "float32")

    def adapted_name(self, published: str) -> str | None:
        """The name here of what an adapter changes, or None if that is in a part that does not run."""
        return published

    def for_archive(self) -> tuple[list[Weight], dict[str, Any]]:
        """The weights, and what config.json must say of them."""
        return [slot.weight for slot in self.slots], {CONVERTED: True}

    def _used_names(self) -> set[str]:
        used = {name for slot in self.slots for name in (*slot.names, *slot.weight.types)}
        if self.stored_quantization == "fp8":  # which may have been widened
            used |= {name + SCALE_SUFFIX for name in used}
        widened = [slot.weight.name for slot in self.slots if not slot.layout and self._is_stored(slot.weight.name)]
        used |= {name + suffix for name in widened for suffix in (SCALE_SUFFIX, LEVELS_SUFFIX)}
        # AutoGPTQ gives a bias of zeros to each matrix that has none.
        spare = {name: self._tensors[name] for name in self._tensors.keys() - used if name.endswith(".bias")}
        zeros = (name for name, bias in spare.items() if bias.dtype in FLOAT_FORMATS and not bias.read_floats().any())
        return used.union(zeros) if self.scheme else used

    def _slots(self, tie: list[Parameter]) -> list[Slot]:
        """The slots for a group of tied parameters.

        As in transformers, they stay tied only if their tensors are equal.
        """
        name = tie[0].name
        first = self._tensors.get(name)
        if first is None:
            raise ModelError(f"The weights have no {name}, which config.json calls for.")
        if not first.is_readable and (first.dtype, self.stored_quantization) != ("F8_E4M3", "fp8"):
            raise ModelError(f"{name} is {first.dtype}, which tsllm cannot run. Use the original model.")
        equal = [parameter for parameter in tie if self._are_equal(name, parameter.name)]
        rest = [parameter for parameter in tie if parameter not in equal]
        stored = next((each for each in equal if each.name + SCALE_SUFFIX in self._tensors), equal[0])
        slot = Slot(tuple(each.name for each in equal), stored.shape, stored.layout, self._weight(stored))
        return [slot, *(self._slots(rest) if rest else ())]

    def _are_equal(self, one: str, other: str) -> bool:
        pairs = [(self._tensors.get(one + suffix), self._tensors.get(other + suffix)) for suffix in ("", SCALE_SUFFIX)]
        return all(first.equals(second) for first, second in pairs if first and second)

    def _is_stored(self, name: str) -> bool:
        """Whether it is one of an archive's quantized matrices."""
        return bool(self.stored_quantization) and self._tensors[name].dtype in ("I8", "U8")

    def _weight(self, parameter: Parameter) -> Weight:
        name, layout = parameter.name, parameter.layout
        tensor = self._tensors[name]
        is_stored = self._is_stored(name)
        if is_stored and not layout and len(parameter.shape) == 2 and parameter.floats_only:
            # An archive that was built for transformers' modules may have quantized a layer of a classifier's head.
            matrix = self._weight(replace(parameter, layout=Layout(1, *parameter.shape)))
            return Weight(name, matrix.as_int8(parameter.shape[1]).tensor)
        if is_stored and layout:
            shape, scales = (layout.count * layout.outputs, layout.inputs), self._tensors.get(name + SCALE_SUFFIX)
            fitting = (form for form in BITS if quantized_types(shape, form)[0].shape == tensor.shape)
            stored = "int8" if tensor.dtype == "I8" else next(fitting, "int4")
            value_type, scale_type = quantized_types(shape, stored)
            check_tensor(name, tensor, value_type)
            if scales and stored != "int6" and scales.shape[1:2] > (0,) and scale_type.shape[1] % scales.shape[1] == 0:
                groups = scale_type.shape[1] if stored == "int5" else scales.shape[1]
                scale_type = TensorType("F16", (scale_type.shape[0], groups, *[2] * (len(scales.shape) > 2)))
            if scales and stored == "int8" and len(scales.shape) > 2:
                scale_type = quantized_types(shape, "int8_rotated", largest_group(layout.inputs, ROTATED_GROUP))[1]
            check_tensor(name + SCALE_SUFFIX, scales, scale_type)
            return Weight(name, tensor, stored, scales, _levels(name, self._tensors.get(name + LEVELS_SUFFIX)))

        if layout and tensor.dtype == "F8_E4M3":
            tensor = _stored_fp8(name, tensor, self._tensors.get(name + SCALE_SUFFIX), layout)

        suits = tensor.dtype in FLOAT_FORMATS or not parameter.floats_only
        check_tensor(name, tensor, TensorType(tensor.dtype if suits else "F32, F16 or BF16", parameter.shape))
        if layout and self.in_bfloat16 and parameter.precision is not Precision.EXACT:
            return Weight(name, as_bfloat16(tensor), rounds_inputs=True)
        is_final = self.stored_quantization not in (None, "fp8")
        if not layout or not self.quantization or is_final or parameter.precision is Precision.EXACT:
            return Weight(name, tensor)
        if isinstance(tensor, Coded) and tensor.flipped == layout.flipped and self._keeps(tensor.codes):
            return replace(tensor.codes, name=name)
        was_plain = self.stored_quantization or tensor.origin in FLOAT_FORMATS.values()
        if self.quantization == "fp8" and was_plain:
            return Weight(name, tensor)
        rows = _as_rows(tensor, layout)
        if self.scheme or self.stored_quantization:  # not rotated, since it may share its input with one that is kept
            return Weight(name, rows, "int8")
        if self.quantization != "int8":
            return Weight(name, rows, "int8" if parameter.precision is Precision.INT8 else self.quantization)
        return Weight(name, rows, "int8", wanted_group=largest_group(layout.inputs, ROTATED_GROUP), wants_rotation=True)

    def _keeps(self, codes: Weight) -> bool:
        if codes.quantization == "fp8":
            return self.quantization == "fp8"
        return not (self._wants_int8 and codes.bits in (5, 6))


def _is_fp8(tensor: Tensor) -> bool:
    return isinstance(tensor, Coded) and tensor.codes.quantization == "fp8"


def _stored_fp8(name: str, values: Tensor, scales: Tensor | None, layout: Layout) -> Tensor:
    """An archive's FP8 matrix, as a published one is read."""
    shape = layout.count * layout.outputs, layout.inputs
    check_tensor(name, values, TensorType("F8_E4M3", shape))
    check_tensor(name + SCALE_SUFFIX, scales, TensorType("F32", (shape[0], shape[1] // FP8_COLUMNS)))
    assert scales
    codes = Weight(name, values, "fp8", scales)
    rows = Coded(
        "F32", shape, lambda *span: codes.widen(values.read(*span), scales.read(*span), shape[1]), codes, origin="FP8"
    )
    return as_matrices(rows, layout.count) if layout.count > 1 else rows


def _levels(name: str, stored: Tensor | None) -> tuple[int, ...]:
    if stored is None:
        return INT4_LEVELS
    check_tensor(name + LEVELS_SUFFIX, stored, TensorType("I8", (16,)))
    return tuple(stored.read().tolist())


def with_ties_filled(tensors: Mapping[str, Tensor], ties: Iterable[list[Parameter]]) -> dict[str, Tensor]:
    """The tensors, with one that is stored standing in for those tied to it that are not."""
    filled = dict(tensors)
    for tie in ties:
        if stored := next((tensors[parameter.name] for parameter in tie if parameter.name in tensors), None):
            filled |= {parameter.name: stored for parameter in tie if parameter.name not in tensors}
    return filled


def _as_rows(tensor: Tensor, layout: Layout) -> Tensor:
    if len(tensor.shape) == 2 and not layout.flipped:
        return tensor
    held: dict[int, np.ndarray] = {}  # the matrix that is being read

    def matrix(index: int) -> np.ndarray:
        if index not in held:
            held.clear()
            whole = tensor.read() if len(tensor.shape) == 2 else tensor.read(index, index + 1)[0]
            held[index] = whole.T if layout.flipped else whole
        return held[index]

    def read(start: int, stop: int) -> np.ndarray:
        size = layout.outputs
        firsts = range(start // size * size, stop, size)
        rows = np.concatenate([matrix(first // size)[max(0, start - first) : stop - first] for first in firsts])
        if stop % size == 0:
            held.clear()
        return rows

    return Tensor(tensor.dtype, (layout.count * layout.outputs, layout.inputs), read, origin=tensor.origin)
