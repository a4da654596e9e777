"""One block as a file: a header, and then the block's bytes as they are in memory. Nothing in it is parsed."""

import os
import struct
import zlib

import numpy as np

from tsllm.disk_cache.folder import descriptor, status_of

_MAGIC = b"tsllmKV1"
_HEADER = struct.Struct("<8s32sI20x")  # the magic, the key that also names the file, and the CRC-32 of the rest


class DamagedFileError(Exception):
    """A file has a block's name, and not that block."""


class BlockBuffer:
    """Room for the file of one block of a cache group. `memory` is the group's arrays, each with a row for a block.

    Blocks pass through it both ways, so a damaged file never reaches the KV cache, where a NaN would outlive it.
    """

    def __init__(self, memory: list[np.ndarray]) -> None:
        self.file = np.empty(file_bytes(memory), np.uint8)
        self._header, self._body = self.file[: _HEADER.size], self.file[_HEADER.size :]
        ends = np.cumsum([part.shape[1] for part in memory])
        self._parts = list(zip(memory, np.split(self._body, ends[:-1]), strict=True))

    def copy_from(self, block: int, key: bytes) -> None:
        for rows, part in self._parts:
            part[:] = rows[block]
        self._header.data[:] = self._header_for(key)

    def copy_to(self, block: int) -> None:
        for rows, part in self._parts:
            rows[block] = part

    def read(self, folder: int, key: bytes) -> bool:
        """False if there is no such file, as after an eviction by another worker."""
        if not status_of(key.hex(), folder):
            return False
        try:
            with descriptor(key.hex(), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder) as file:
                done = 0
                while done < len(self.file) and (count := os.readv(file, [self.file[done:].data])):
                    done += count
        except FileNotFoundError:
            return False
        if done < len(self.file) or self._header.tobytes() != self._header_for(key):
            raise DamagedFileError
        return True

    def _header_for(self, key: bytes) -> bytes:
        return _HEADER.pack(_MAGIC, key, zlib.crc32(self._body.data))


def file_bytes(memory: list[np.ndarray]) -> int:
    return _HEADER.size + sum(int(part.shape[1]) for part in memory)
