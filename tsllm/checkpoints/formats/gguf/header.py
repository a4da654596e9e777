"""Reads a GGUF file's metadata and its table of tensors.

The gguf package's reader is not used: it takes a minute and two gigabytes for Gemma's vocabulary, and a damaged count
makes it read past the end of the file forever.
"""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf

from tsllm.errors import ModelError

MAX_HEADER_BYTES = 100_000_000  # the largest vocabularies take a sixth of this
_VERSIONS = (2, 3)
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # struct's letter for each other type of value


class StoredTensor(NamedTuple):
    name: str
    kind: Any  # gguf's GGMLQuantizationType
    shape: tuple[int, ...]  # with the inputs last, as in numpy
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return int(self.shape[-1] // block_size * block_bytes)


def read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    try:
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a whole GGUF file: {error}. Fetch it again.") from None


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size
        self._left = min(self._size, MAX_HEADER_BYTES)

    def header(self) -> tuple[dict[str, Any], list[StoredTensor]]:
        self._check_start(self._bytes(8))
        num_tensors, num_keys = self._numbers("Q", 2)
        metadata = {self._string(): self._values(self._number("I"), 1)[0] for _ in range(num_keys)}
        tensors = [self._tensor() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("its alignment is not a positive number")
        start = -(-self._file.tell() // alignment) * alignment
        for tensor in tensors:
            if start + tensor.offset + math.prod(tensor.shape[:-1]) * tensor.row_bytes > self._size:
                raise ValueError(f"it ends before {tensor.name} does")
        return metadata, [tensor._replace(offset=start + tensor.offset) for tensor in tensors]

    def _check_start(self, start: bytes) -> None:
        if start == b"version ":
            raise ModelError(f"{self._path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        if not start.startswith(b"GGUF"):
            raise ValueError("it does not start with GGUF")
        if int.from_bytes(start[4:], "big") in _VERSIONS:
            raise ModelError(f"{self._path} is for a big-endian processor. Use a little-endian file.")
        if (version := int.from_bytes(start[4:], "little")) not in _VERSIONS:
            raise ModelError(f"{self._path} is of GGUF version {version}, and tsllm reads versions 2 and 3.")

    def _tensor(self) -> StoredTensor:
        name = self._string()
        shape, number, offset = self._numbers("Q", self._number("I"))[::-1], self._number("I"), self._number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise ModelError(
                f"{name} in {self._path} is of type {number}, which the gguf package does not know. "
                "Upgrade that, or use a file of another type."
            )
        if not 1 <= len(shape) <= 4 or 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[number][0]:
            raise ValueError(f"the shape of {name} does not suit its type")
        return StoredTensor(name, gguf.GGMLQuantizationType(number), shape, self._path, offset)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            return [self._values(self._number("I"), self._number("Q")) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _number(self, letter: str) -> int:
        return int.from_bytes(self._bytes(struct.calcsize(letter)), "little")

    def _numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(letter))
        return struct.unpack(f"<{count}{letter}", data)

    def _bytes(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError("its header is longer than the file or than any model's")
        return self._file.read(count)
