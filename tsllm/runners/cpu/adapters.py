"""Lays adapters out for the native kernels."""

import numpy as np

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, TensorType, narrowed
from tsllm.checkpoints.lora import Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.models.blocks import Matrix
from tsllm.models.weights import select_rows
from tsllm.native.abi import PANEL, round_up
from tsllm.native.objects import PackedWeights

_LINE = 64  # bytes


def adapter_bytes(changes: Changes, base: Weights) -> int:
    widths = (
        (each.rank, round_up(each.down.shape[1], PANEL) + round_up(each.up.shape[0], PANEL))
        for each in changes.values()
    )
    return TensorType(_dtype(changes, base), (sum(rank * width for rank, width in widths),)).nbytes


def load_adapter(
    number: int, changes: Changes, base: Weights, packed_weights: dict[Matrix, PackedWeights]
) -> np.ndarray:
    """Returns the memory that the packed weights now point into: one piece, in the order that a step reads it."""
    dtype = _dtype(changes, base)
    downs: dict[str, tuple[int, np.ndarray]] = {}  # the parts of a fused matrix share theirs
    pieces: list[np.ndarray] = []
    uses = []
    for matrix, packed in packed_weights.items():
        if not (change := changes.get(name := matrix.weight.name)):
            continue
        if name not in downs:
            down, down_scales = _rounded(change.down.read_floats(), dtype)
            downs[name] = len(pieces), down_scales
            pieces.append(down)
        down_index, down_scales = downs[name]
        up, up_scales = _rounded(select_rows(matrix.rows, 0, change.up.read_floats())[1].T, dtype)
        uses.append((packed, down_index, len(pieces)))
        scales = (down_scales * up_scales * change.scale).astype(np.float32)
        pieces += [scales, up.reshape(change.rank, -1, PANEL).swapaxes(0, 1)]

    memory, placed = _end_to_end(pieces)
    for packed, down_index, at in uses:
        packed.set_adapter(number, placed[down_index], placed[at + 1], placed[at], FLOAT_FORMATS.get(dtype, "int8"))
    return memory


def _dtype(changes: Changes, base: Weights) -> str:
    """A step reads all of each adapter in it, so one is held no finer than the base, whose rounding would hide it."""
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


def _end_to_end(pieces: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Copies that each start a cache line, and the memory that they lie in."""
    memory = np.empty(sum(round_up(piece.nbytes, _LINE) for piece in pieces) + _LINE, np.uint8)
    at, placed = -memory.ctypes.data % _LINE, []
    for piece in pieces:
        placed.append(memory[at : at + piece.nbytes].view(piece.dtype).reshape(piece.shape))
        placed[-1][:] = piece
        at += round_up(piece.nbytes, _LINE)
    return memory, placed
