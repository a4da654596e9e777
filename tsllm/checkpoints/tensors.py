"""The safetensors format, a few rows at a time.

The safetensors package needs torch for bfloat16 and holds whole tensors; with this, neither a build
nor a load has more than a few megabytes of a file in memory.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tsllm.errors import ModelError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 4 << 20

FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "U8": "u1"}  # numpy has no bfloat16


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_NUMPY_TYPES[self.dtype]).itemsize


@dataclass(frozen=True)
class Tensor(TensorType):
    path: Path
    offset: int

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows as stored; bfloat16 comes as its bits."""
        stop = self.shape[0] if stop is None else stop
        rows = np.empty((stop - start, *self.shape[1:]), _NUMPY_TYPES[self.dtype])
        with self.path.open("rb") as file:
            file.seek(self.offset + start * (self.nbytes // self.shape[0]))
            if file.readinto(rows.data) != rows.nbytes:
                raise ModelError(f"{self.path} was cut short while it was being read.")
        return rows

    def read_floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        rows = self.read(start, stop)
        return (rows.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else rows.astype("<f4", copy=False)

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Ranges of rows that take a few megabytes each."""
        step = max(1, _CHUNK_BYTES * self.shape[0] // self.nbytes // 64) * 64
        return ((start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step))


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
            tensor = tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), path, 8 + length + begin)
            if not 0 <= begin <= end <= size - 8 - length:
                raise ValueError(f"it ends before {name} does")
            if tensor.dtype in _NUMPY_TYPES and tensor.nbytes != end - begin:
                raise ValueError(f"the size of {name} does not match its shape")
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} is not a whole safetensors file: {error}. Fetch it again.") from None
    return tensors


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
