"""Lookups and products with one packed matrix, outside a native model's step."""

import numpy as np

from tsllm.models.blocks import Matrix
from tsllm.native.abi import PANEL, check, library, round_up
from tsllm.native.objects import PackedWeights


class Linear:
    """A matrix, or several of one shape, with rows of float32 in and out."""

    def __init__(self, matrix: Matrix, packed: PackedWeights) -> None:
        self._layout, self._packed = matrix.layout, packed

    def rows(self, ids: np.ndarray) -> np.ndarray:
        ids = np.ascontiguousarray(ids, np.int64)
        out = np.empty((len(ids), round_up(self._layout.inputs, PANEL)), np.float32)
        check(library().tsllm_packed_read_rows(self._packed.handle, ids.ctypes.data, len(ids), out.ctypes.data))
        return out[:, : self._layout.inputs]

    def multiply(self, x: np.ndarray, matrices: np.ndarray | None = None) -> np.ndarray:
        """Of several matrices, `matrices` names one for each row, in ascending order."""
        if padding := -self._layout.inputs % PANEL:
            x = np.pad(x, ((0, 0), (0, padding)))
        x = np.ascontiguousarray(x, np.float32)
        counts = np.array([len(x)], np.int64) if matrices is None else np.bincount(matrices).astype(np.int64)
        out = np.empty((len(x), round_up(self._layout.outputs, PANEL)), np.float32)
        arguments = 0, len(counts), counts.ctypes.data, len(x), x.ctypes.data, out.ctypes.data
        check(library().tsllm_packed_multiply(self._packed.handle, *arguments))
        return out[:, : self._layout.outputs]
