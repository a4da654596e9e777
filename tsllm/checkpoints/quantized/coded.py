"""Another program's quantized matrix: floats to whatever reads it, and our own integers where those hold it as it is.

Renaming, stacking and merging thus need not know of quantization. A matrix whose integers do not survive them is
widened to int8.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantization import BLOCK, INT4_LEVELS, Weight, dequantize
from tsllm.errors import ModelError

Rows = Callable[[int, int], np.ndarray]

SIGNED_LEVELS = tuple(range(-8, 8))
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of E2M1


@dataclass(frozen=True)
class Coded(Tensor):
    codes: Weight  # with a row for each output, of all its matrices end to end
    flipped: bool = False  # as floats, each matrix has a row for each input


def coded(
    shape: tuple[int, int],
    values: Rows,
    scales: Rows,
    *,
    levels: tuple[int, ...] | None,
    group_size: int = BLOCK,
    has_offsets: bool = False,
    bits: int | None = None,
    origin: str | None = None,
) -> Coded:
    """`values` are int8, or packed indices if there are `levels`, or what pack_codes gives for five or six `bits`.

    `scales` may be floats of any width.
    """
    rows, columns = shape
    bits = bits or (4 if levels else 8)

    def halves(start: int, stop: int) -> np.ndarray:
        if not (np.abs(wide := scales(start, stop)) <= np.finfo(np.float16).max).all():
            raise ModelError("A scale of the quantized weights is NaN, or too large for float16.")
        return wide.astype(np.float16)

    stored = Tensor("I8" if bits == 8 else "U8", (rows, columns * bits // 8), values)
    factors = Tensor("F16", (rows, columns // group_size, *[2] * (has_offsets or bits == 6)), halves)
    codes = Weight("", stored, f"int{bits}", factors, levels or INT4_LEVELS)

    def floats(start: int, stop: int) -> np.ndarray:
        return dequantize(values(start, stop), scales(start, stop), columns, codes.levels)

    return Coded("F32", shape, floats, codes, origin=origin)


def power_of_two_scales(exponents: np.ndarray) -> np.ndarray:
    """MXFP4's scales, halved for FP4_LEVELS."""
    return np.asarray(np.ldexp(np.float32(1), exponents.astype(np.int32) - 128))


def as_rows(tensor: Tensor) -> Tensor:
    """All of its dimensions but the last as one."""
    each = math.prod(tensor.shape[1:-1])

    def read(start: int, stop: int) -> np.ndarray:
        first = start // each
        rows = tensor.read(first, -(-stop // each)).reshape(-1, tensor.shape[-1])
        return rows[start - first * each : stop - first * each]

    return replace(tensor, shape=(tensor.shape[0] * each, tensor.shape[-1]), source=read)


def as_matrices(rows: Tensor, count: int, *, flipped: bool = False) -> Tensor:
    """The rows as `count` matrices, each transposed if `flipped`."""
    outputs, inputs = rows.shape[0] // count, rows.shape[1]

    def read(start: int, stop: int) -> np.ndarray:
        matrices = rows.read(start * outputs, stop * outputs).reshape(-1, outputs, inputs)
        return matrices.swapaxes(1, 2) if flipped else matrices

    shape = (count, inputs, outputs) if flipped else (count, outputs, inputs)
    if isinstance(rows, Coded):
        return Coded(rows.dtype, shape, read, rows.codes, flipped, origin=rows.origin)
    return Tensor(rows.dtype, shape, read, origin=rows.origin)


def joined(parts: Sequence[Tensor], order: np.ndarray | None = None) -> Tensor:
    """The parts' rows end to end, or those of them that `order` lists."""
    floats = _joined(parts, order)
    codes = [part.codes for part in parts if isinstance(part, Coded)]
    if len(codes) < len(parts) or len({(each.format, each.group, each.levels) for each in codes}) > 1:
        return floats
    values = _joined([each.tensor for each in codes], order)
    scales = _joined([each.scales for each in codes if each.scales], order)
    return _with_codes(floats, replace(codes[0], tensor=values, scales=scales))


def with_columns(matrix: Tensor, order: np.ndarray) -> Tensor:
    """Its integers are kept if whole groups move."""

    def moved(tensor: Tensor, columns: np.ndarray) -> Tensor:
        return Tensor(tensor.dtype, tensor.shape, lambda *span: tensor.read(*span)[:, columns], origin=tensor.origin)

    floats = moved(matrix, order)
    if not (isinstance(matrix, Coded) and matrix.codes.scales):
        return floats
    codes, size = matrix.codes, BLOCK * matrix.codes.group
    groups, each = order[::size] // size, size * codes.bits // 8
    if not np.array_equal(order, (groups[:, None] * size + np.arange(size)).ravel()):
        return floats
    values = moved(codes.tensor, (groups[:, None] * each + np.arange(each)).ravel())
    scales = moved(matrix.codes.scales, groups)
    return _with_codes(floats, replace(codes, tensor=values, scales=scales))


def _with_codes(floats: Tensor, codes: Weight) -> Coded:
    return Coded(floats.dtype, floats.shape, floats.source, codes, origin=floats.origin)


def _joined(parts: Sequence[Tensor], order: np.ndarray | None) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"rows of the shapes {[list(part.shape) for part in parts]} cannot be joined")
    starts = np.cumsum([0, *(part.num_rows for part in parts)])
    is_mixed = len({part.dtype for part in parts}) > 1

    def read(start: int, stop: int) -> np.ndarray:
        wanted = np.arange(start, stop) if order is None else order[start:stop]
        owners = np.searchsorted(starts, wanted, side="right") - 1
        pieces = []
        for owner in np.unique(owners):
            own = wanted[owners == owner] - starts[owner]
            reader = parts[owner].read_floats if is_mixed else parts[owner].read
            pieces.append(reader(int(own.min()), int(own.max()) + 1)[own - own.min()])
        return np.asarray(np.concatenate(pieces)[np.argsort(np.argsort(owners, kind="stable"))])

    if order is not None and len(order) and order.max() >= starts[-1]:
        raise ValueError(f"a tensor has {starts[-1]} rows, not {order.max() + 1}")
    rows = int(starts[-1]) if order is None else len(order)
    origin = " beside ".join(sorted({part.origin for part in parts if part.origin})) or None
    return Tensor("F32" if is_mixed else parts[0].dtype, (rows, *parts[0].shape[1:]), read, origin=origin)
