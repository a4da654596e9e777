"""The safetensors format, a few rows at a time.

The safetensors package needs torch for bfloat16 and holds whole tensors; with this, neither a build
nor a load has more than a few megabytes of a file in memory.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tsllm.errors import ModelError
from tsllm.utils.files import Stamp

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 4 << 20

FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}  # numpy has no bfloat16
_NUMPY_TYPES |= {"I8": "i1", "U8": "u1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "BOOL": "?"}
# Only a quantization scheme reads these.
_CODE_TYPES = dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), "u1") | {"U32": "<u4"}


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]

    @property
    def num_rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def is_readable(self) -> bool:
        return self.dtype in _NUMPY_TYPES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype((_NUMPY_TYPES | _CODE_TYPES)[self.dtype]).itemsize


@dataclass(frozen=True)
class Tensor(TensorType):
    """Its rows come from a file, or are worked out when they are asked for. A scalar is one row."""

    source: Callable[[int, int], np.ndarray]
    origin: str | None = field(default=None, kw_only=True)  # its format in a quantized checkpoint, such as Q6_K

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows as stored; bfloat16 comes as its bits."""
        return np.ascontiguousarray(self.source(start, self.num_rows if stop is None else stop))

    def read_floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        rows = self.read(start, stop)
        return (rows.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else rows.astype("<f4", copy=False)

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Ranges of rows that take a few megabytes each."""
        step = max(1, _CHUNK_BYTES * self.num_rows // max(1, self.nbytes))
        step = step // 64 * 64 or step
        return ((start, min(start + step, self.num_rows)) for start in range(0, self.num_rows, step))

    def equals(self, other: "Tensor") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return self is other or all(np.array_equal(self.read(*rows), other.read(*rows)) for rows in self.chunks())

    def part(self, axis: int, first: int, size: int) -> "Tensor":
        """A run of rows (axis 0) or of columns (axis 1)."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        if axis == 0:
            return Tensor(self.dtype, shape, lambda start, stop: self.read(first + start, first + stop))
        return Tensor(self.dtype, shape, lambda start, stop: self.read(start, stop)[:, first : first + size])


def as_bfloat16(tensor: Tensor) -> Tensor:
    if tensor.dtype == "BF16":
        return tensor
    return Tensor("BF16", tensor.shape, lambda start, stop: narrowed(tensor.read_floats(start, stop), "BF16"))


def tensor_of(floats: np.ndarray, dtype: str = "F32") -> Tensor:
    stored = narrowed(floats, dtype)
    return Tensor(dtype, floats.shape, lambda start, stop: stored[start:stop].copy())


def tensor_in_file(path: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> Tensor:
    stamp = Stamp.of(path)

    def read(start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, *shape[1:]), (_NUMPY_TYPES | _CODE_TYPES)[dtype])
        with path.open("rb") as file:
            file.seek(offset + start * TensorType(dtype, shape[1:]).nbytes)
            if file.readinto(rows.data) != rows.nbytes:
                raise ModelError(f"{path} was cut short while it was being read.")
        stamp.check(path)
        return rows

    return Tensor(dtype, shape, read)


def check_tensor(name: str, found: Tensor | None, expected: TensorType) -> None:
    if found is None:
        raise ModelError(f"The weights have no {name}, which config.json calls for.")
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise ModelError(
            f"{name} is {found.dtype} {list(found.shape)}, "
            f"but config.json calls for {expected.dtype} {list(expected.shape)}."
        )


def no_place_for(name: str) -> ModelError:
    return ModelError(
        f"The weights hold {name}, for which the architecture in config.json has no place. "
        "Running without it could give wrong answers."
    )


def narrowed(floats: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded to the nearest, in the form that `Tensor.read` gives."""
    if dtype != "BF16":
        return floats.astype(_NUMPY_TYPES[dtype])
    bits = floats.astype("<f4").view("<u4")
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, "<u2")


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            length = int.from_bytes(start, "little")
            if start == b"version ":
                raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
            if length > min(MAX_HEADER_BYTES, size - 8):
                raise ValueError("its header is longer than the file or the format allows")
            header = json.loads(file.read(length))
        tensors = {}
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            begin, end = entry["data_offsets"]
            tensor = tensors[name] = tensor_in_file(path, 8 + length + begin, entry["dtype"], tuple(entry["shape"]))
            if not 0 <= begin <= end <= size - 8 - length:
                raise ValueError(f"it ends before {name} does")
            if (tensor.is_readable or tensor.dtype in _CODE_TYPES) and tensor.nbytes != end - begin:
                raise ValueError(f"the size of {name} does not match its shape")
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} is not a whole safetensors file: {error}. Fetch it again.") from None
    return tensors


def saved_format(path: Path) -> object:
    """What the program that wrote a whole file calls its framework, such as pt or mlx."""
    with path.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")
    return metadata.get("format") if isinstance(metadata, dict) else None


def encode_header(tensors: Mapping[str, TensorType]) -> bytes:
    """The start of a file in which these tensors follow, in order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, offset + tensor.nbytes)}
        offset += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded
