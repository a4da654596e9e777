"""Turns the parts of a description into the native structures of the same names."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from tsllm.models.blocks import Matrix, Vector
from tsllm.models.rope import Rope
from tsllm.native import structs as native
from tsllm.native.objects import PackedWeights


@dataclass(frozen=True)
class Structures:
    """With the weights that the parts' matrices and vectors stand for."""

    matrices: Mapping[Matrix, PackedWeights]
    floats: Callable[[Vector], np.ndarray]

    def of(self, part: Any, **placed: Any) -> Any:
        """Each field of a structure comes from `placed`, or from the part's own. A plain value stays as it is."""
        if isinstance(part, Matrix):
            return self.matrices[part].handle
        if isinstance(part, Vector):
            return native_vector(self.floats(part))
        if not is_dataclass(part):
            return part
        kind = getattr(native, type(part).__name__)
        values = {name: self.of(getattr(part, name)) for name, _ in kind._fields_ if name not in placed}
        return kind(**{name: value for name, value in (values | placed).items() if value is not None})


def native_rope(rope: Rope) -> Any:
    return native.Rope(native_vector(rope.frequencies), rope.distance, rope.scale, native_vector(rope.axes))


def native_vector(values: np.ndarray | Sequence[float]) -> Any:
    if not len(values):
        return native.Vector()
    copy = (ctypes.c_float * len(values)).from_buffer_copy(np.array(values, np.float32).data)
    return native.Vector(copy, len(values))  # which keeps the copy alive
