"""Lays adapters out for the native kernels."""

import functools
import hashlib
import mmap
from dataclasses import dataclass

import numpy as np

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, TensorType, narrowed
from tsllm.checkpoints.lora import Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.models.blocks import HeadMatrices, Matrix
from tsllm.models.weights import select_rows
from tsllm.native.abi import FORMATS, PANEL, NativeAdapter, round_up
from tsllm.native.objects import PackedWeights
from tsllm.runners.cpu.head_matrices import head_factors

_LINE = 64  # bytes


@dataclass(frozen=True)
class PackedAdapter:
    memory: np.ndarray  # one piece, in the order that a step reads it
    changes: list[tuple[PackedWeights, NativeAdapter]]  # which point into `memory`
    layout: str  # which matrices those are, with their ranks and format

    @functools.cached_property
    def digest(self) -> bytes:
        """The same only for adapters that compute the same."""
        digest = hashlib.sha256(self.layout.encode())
        digest.update(self.memory.data)
        return digest.digest()


class CpuAdapters:
    """The native runner's AdapterHost."""

    def __init__(self, base: Weights, packed_weights: dict[Matrix, PackedWeights]) -> None:
        self._base, self._packed_weights = base, packed_weights
        self.loaded: dict[int, PackedAdapter] = {}

    def adapter_bytes(self, changes: Changes) -> int:
        return adapter_bytes(changes, self._base)

    def prepare_adapter(self, changes: Changes) -> PackedAdapter:
        dtype = _dtype(changes, self._base)
        changed = {matrix: each for matrix in self._packed_weights if (each := changes.get(matrix.weight.name))}
        most_floats = sum(
            each.rank * (round_up(each.down.shape[1], PANEL) + _padded_outputs(matrix) + 1) + 3 * _LINE
            for matrix, each in changed.items()
        )
        arena, native_changes = _Arena(4 * most_floats), []
        downs: dict[str, int] = {}  # the parts of a fused matrix share theirs
        for matrix, change in changed.items():
            down, down_scales = _rounded(change.down.read_floats(), dtype)
            up, up_scales = _rounded(select_rows(matrix.rows, 0, change.up.read_floats())[1].T, dtype)
            if isinstance(matrix, HeadMatrices):
                down, up = head_factors(matrix, down, up)
                down_address = arena.place(down)
            elif not (down_address := downs.get(matrix.weight.name, 0)):
                down_address = downs[matrix.weight.name] = arena.place(down)
            scales_address = arena.place((down_scales * up_scales * change.scale).astype(np.float32))
            up_address = arena.place(up.reshape(change.rank, -1, PANEL).swapaxes(0, 1))
            weight_format = FORMATS[FLOAT_FORMATS.get(dtype, "int8")]
            native = NativeAdapter(down_address, up_address, scales_address, weight_format, change.rank)
            native_changes.append((self._packed_weights[matrix], native))
        layout = dtype, [(matrix.weight.name, matrix.rows, change.rank) for matrix, change in changed.items()]
        return PackedAdapter(arena.used, native_changes, repr(layout))

    def add_adapter(self, number: int, prepared: PackedAdapter) -> None:
        self.loaded[number] = prepared
        for packed, change in prepared.changes:
            packed.set_adapter(number, change)

    def remove_adapter(self, number: int) -> None:
        if removed := self.loaded.pop(number, None):
            for packed, _ in removed.changes:
                packed.set_adapter(number, None)


class _Arena:
    """A mapping of its own, which goes back to the system when it is dropped. What is not written costs nothing."""

    def __init__(self, most_bytes: int) -> None:
        try:
            mapping = mmap.mmap(-1, max(1, most_bytes), mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        self._memory, self._size = np.frombuffer(mapping, np.uint8), 0

    @property
    def used(self) -> np.ndarray:
        return self._memory[: self._size]

    def place(self, piece: np.ndarray) -> int:
        """Copy it to the start of a cache line, and return that address."""
        placed = self._memory[self._size : self._size + piece.nbytes]
        placed.view(piece.dtype).reshape(piece.shape)[:] = piece
        self._size += round_up(piece.nbytes, _LINE)
        return int(placed.ctypes.data)


def _padded_outputs(matrix: Matrix) -> int:
    heads = matrix.heads if isinstance(matrix, HeadMatrices) else 1
    return heads * round_up(matrix.outputs // heads, PANEL)


def adapter_bytes(changes: Changes, base: Weights) -> int:
    widths = (
        (each.rank, round_up(each.down.shape[1], PANEL) + round_up(each.up.shape[0], PANEL))
        for each in changes.values()
    )
    return TensorType(_dtype(changes, base), (sum(rank * width for rank, width in widths),)).nbytes


def _dtype(changes: Changes, base: Weights) -> str:
    """A step reads each of its adapters whole, so they get no more precision than the base model has."""
    if base.quantization:
        return "I8"
    stored = {factor.dtype for change in changes.values() for factor in (change.down, change.up)}
    if len(stored) == 1 and "F32" not in stored:
        return stored.pop()
    return "F16" if base.in_bfloat16 else "F32"


def _rounded(rows: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """A factor with a row for each rank, padded to whole panels, and what multiplies each row."""
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % PANEL)))
    if dtype != "I8":
        return narrowed(rows, dtype), np.ones(len(rows))
    scales = np.maximum(np.abs(rows).max(1), 1e-15) / 127
    return np.rint(rows / scales[:, None]).astype(np.int8), scales
