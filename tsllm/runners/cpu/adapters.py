"""Lays adapters out for the native kernels."""

import math

import numpy as np

from tsllm.checkpoints.lora import Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.tensors import FLOAT_FORMATS, narrowed
from tsllm.models.blocks import Matrix
from tsllm.models.weights import select_rows
from tsllm.native.abi import STRIP, round_up
from tsllm.native.objects import Stack

_LINE = 64  # bytes


def _dtype(changes: Changes, base: Weights) -> str:
    """Beside rounded weights, float32 would double what a step reads of an adapter and add no accuracy."""
    stored = {factor.dtype for change in changes.values() for factor in (change.down, change.up)}
    if len(stored) == 1 and "F32" not in stored:
        return stored.pop()
    return "F16" if base.quantization or base.in_bfloat16 else "F32"


def adapter_bytes(changes: Changes, base: Weights) -> int:
    sizes = (
        each.rank * (round_up(each.down.shape[1], STRIP) + round_up(each.up.shape[0], STRIP))
        for each in changes.values()
    )
    return sum(sizes) * (4 if _dtype(changes, base) == "F32" else 2)


def load_adapter(number: int, changes: Changes, base: Weights, stacks: dict[Matrix, Stack]) -> np.ndarray:
    """Returns the memory that the stacks now point into: one piece, in the order that a step reads it."""
    dtype = _dtype(changes, base)
    downs: dict[str, int] = {}  # the parts of a fused matrix share theirs
    pieces: list[np.ndarray] = []
    uses = []
    for matrix, stack in stacks.items():
        if change := changes.get(name := matrix.weight.name):
            if name not in downs:
                downs[name] = len(pieces)
                pieces.append(narrowed(_padded(change.down.read_floats()), dtype))
            up = _padded(select_rows(matrix.rows, 0, change.up.read_floats())[1].T)
            uses.append((stack, downs[name], len(pieces), change.scale))
            pieces.append(narrowed(up.reshape(change.rank, -1, STRIP).swapaxes(0, 1), dtype))

    memory = np.empty(sum(piece.size for piece in pieces) + _LINE, pieces[0].dtype)
    at = -memory.ctypes.data % _LINE // memory.itemsize
    for index, piece in enumerate(pieces):
        pieces[index] = memory[at : (at := at + math.prod(piece.shape))].reshape(piece.shape)
        pieces[index][:] = piece
    for stack, down, up_index, scale in uses:
        stack.set_adapter(number, pieces[down], pieces[up_index], FLOAT_FORMATS[dtype], scale)
    return memory


def _padded(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % STRIP)))
