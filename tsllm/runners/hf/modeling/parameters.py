"""Any checkpoint's tensors, checked against its architecture and laid out as they will be stored and run."""

import functools
import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from transformers.pytorch_utils import Conv1D

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.quantization import (
    SCALE_SUFFIX,
    Weight,
    quantized_types,
    stored_quantization,
    wanted_quantization,
)
from tsllm.checkpoints.tensors import FLOAT_FORMATS, Tensor, TensorType, check_tensor, no_place_for
from tsllm.errors import ModelError
from tsllm.runners.hf.modeling.architecture import Architecture
from tsllm.runners.hf.modeling.names import model_named

logger = logging.getLogger(__name__)

CONVERTED = "tsllm_converted"  # in config.json: the tensors have the model's own names and shapes
_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_NEVER_QUANTIZED = re.compile(r"router|\.gate\.weight|position|\.wpe\.")  # small, and they decide much


@dataclass(frozen=True)
class Layout:
    """A parameter as `count` matrices with a row for each output."""

    count: int
    outputs: int
    inputs: int
    flipped: bool = False  # the model holds each with a row for each input


@dataclass(frozen=True)
class Slot:
    """A parameter or a saved buffer, and what goes there."""

    names: tuple[str, ...]  # several, if tied
    shape: tuple[int, ...]
    layout: Layout | None  # if it is made of matrices
    weight: Weight

    @functools.cached_property
    def matrices(self) -> Weight:
        """With the rows of all its matrices end to end."""
        assert self.layout
        weight = self.weight
        return weight if weight.quantization else Weight(weight.name, _as_rows(weight.tensor, self.layout))


class Parameters:
    """Making one reads only the files' headers."""

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        quantization: str | None,
        adapter: Adapter | None = None,
    ) -> None:
        self.architecture, self._model = architecture, architecture.model
        self.vocab_size, self.max_positions = architecture.vocab_size, architecture.max_positions
        self.stored_quantization = stored_quantization(checkpoint.config)
        self.quantization = wanted_quantization(self.stored_quantization, quantization)
        self._tensors = model_named(self._model, checkpoint.tensors, converted=bool(checkpoint.config.get(CONVERTED)))

        ties: dict[int, list[str]] = defaultdict(list)
        self._empty = self._model.state_dict(keep_vars=True)
        for name, empty in self._empty.items():
            ties[id(empty)].append(name)
        for names in ties.values():
            if stored := next((self._tensors[name] for name in names if name in self._tensors), None):
                self._tensors |= {name: stored for name in names if name not in self._tensors}
        if adapter:
            self._tensors = adapter.merged_into(self._tensors, tuple(architecture.dropped))
        self.slots = [slot for names in ties.values() for slot in self._slots(names)]
        self._check_leftovers()
        formats = {slot.weight.tensor.dtype for slot in self.slots if slot.layout}
        self.layer_format = self.quantization or (FLOAT_FORMATS[formats.pop()] if len(formats) == 1 else "float32")

    @property
    def nbytes(self) -> int:
        """As stored."""
        return sum(kind.nbytes for slot in self.slots for kind in slot.weight.types.values())

    def working_bytes(self, tokens: int, logits: int) -> int:
        """An estimate for a step on the CPU: a few copies of the widest activations, and the logits."""
        widths = [max(slot.layout.outputs, slot.layout.inputs) for slot in self.slots if slot.layout]
        widest = max((width for width in widths if width < self.vocab_size), default=self.vocab_size)
        return 4 * (8 * tokens * widest + 2 * logits * self.vocab_size)

    def for_archive(self) -> tuple[list[Weight], dict[str, Any]]:
        """The weights, and what config.json must say of them."""
        return [slot.weight for slot in self.slots], {CONVERTED: True}

    def _slots(self, names: list[str]) -> list[Slot]:
        """As transformers does, keep a tie only where the tensors are equal."""
        first = names[0]
        if first not in self._tensors:
            if self._empty[first].is_meta:
                raise ModelError(f"The weights have no {first}, which config.json calls for.")
            return []  # a buffer that the model has filled
        tied = [
            name
            for name in names
            if self._tensors[name].is_readable and self._tensors[name].equals(self._tensors[first])
        ]
        if not tied:
            raise ModelError(
                f"{first} is {self._tensors[first].dtype}, which tsllm cannot run. Use the original model."
            )
        rest = [name for name in names if name not in tied]
        return [self._slot(tuple(tied)), *(self._slots(rest) if rest else ())]

    def _slot(self, names: tuple[str, ...]) -> Slot:
        name = next((name for name in names if name + SCALE_SUFFIX in self._tensors), names[0])
        tensor, shape = self._tensors[name], tuple(self._empty[name].shape)
        owner, _, own = name.rpartition(".")
        module = self._model.get_submodule(owner)
        layout = _layout(module, own, shape)
        if layout and self.stored_quantization and tensor.dtype in ("I8", "U8"):
            stored, scales = "int8" if tensor.dtype == "I8" else "int4", self._tensors.get(name + SCALE_SUFFIX)
            expected = quantized_types((layout.count * layout.outputs, layout.inputs), stored)
            check_tensor(name, tensor, expected[0])
            check_tensor(name + SCALE_SUFFIX, scales, expected[1])
            return Slot(names, shape, layout, Weight(name, tensor, stored, scales))

        plain = tensor.dtype in FLOAT_FORMATS or not (layout or isinstance(self._empty[name], nn.Parameter))
        plain = plain or not self._empty[name].is_floating_point()
        check_tensor(name, tensor, TensorType(tensor.dtype if plain else "F32, F16 or BF16", shape))
        if not layout or not self.quantization or self.stored_quantization or _NEVER_QUANTIZED.search(name):
            return Slot(names, shape, layout, Weight(name, tensor))
        # The head decides every token directly, and four bits there cost far more than they save.
        vocabulary = isinstance(module, nn.Embedding) or module is self._model.get_output_embeddings()
        weight = Weight(name, _as_rows(tensor, layout), "int8" if vocabulary else self.quantization)
        return Slot(names, shape, layout, weight)

    def _check_leftovers(self) -> None:
        """Whole modules may be left over, such as towers and extra prediction layers, but no part of one that runs."""
        used = {name for slot in self.slots for name in (*slot.names, *slot.weight.types)}
        ignored = "|".join(["inv_freq$", *(self._model._keys_to_ignore_on_load_unexpected or ())])
        left = [name for name in self._tensors if name not in used and not re.search(ignored, name)]
        for name in left:
            if f"{name.rpartition('.')[0]}.weight" in used:
                raise no_place_for(name)
        if left := [name for name in left if not name.startswith(tuple(self.architecture.dropped))]:
            logger.info("%s has no use for %d of the tensors, such as %s", self.architecture.name, len(left), left[0])


def _layout(module: nn.Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    if not math.prod(shape):
        return None
    if name == "weight" and len(shape) == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        count, flipped = 1, isinstance(module, Conv1D)
    elif name in _EXPERT_MATRICES and len(shape) == 3:
        count, flipped = shape[0], getattr(module, "is_transposed", True)
    else:
        return None
    return Layout(count, shape[-1], shape[-2], True) if flipped else Layout(count, shape[-2], shape[-1])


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

    return Tensor(tensor.dtype, (layout.count * layout.outputs, layout.inputs), read)
