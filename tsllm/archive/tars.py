"""Reads the .tar.gz archives of torch-model-archiver. They have no directory, so each read is a pass over the file."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tsllm.archive import layout, zips
from tsllm.errors import ModelError, shown

_SMALL_FILE_BYTES = 256 << 10
_ALL_SMALL_FILES_BYTES = 16 << 20


def scan(path: Path) -> tuple[dict[str, int], dict[str, bytes]]:
    """The size of each file, and the bytes of the small ones, which saves a pass for the manifest and the YAML."""
    sizes: dict[str, int] = {}
    small: dict[str, bytes] = {}
    total, room = 0, _ALL_SMALL_FILES_BYTES
    for name, size, file in _members(path):
        zips.add_entry(path, sizes, name, size)
        zips.check_expansion(path, total := total + size)
        small.pop(name, None)
        if size <= min(_SMALL_FILE_BYTES, room):
            small[name], room = file.read(), room - size
    return sizes, small


def each(path: Path, names: set[str]) -> Iterator[tuple[str, IO[bytes]]]:
    return ((name, file) for name, _, file in _members(path) if name in names)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Like TorchServe, drop the first folder of each name."""
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            if member.isdir():
                continue
            if not member.isfile() or (file := archive.extractfile(member)) is None:
                raise ModelError(f"{path} holds {shown(member.name)}, which is a link or a device and not a file.")
            layout.check_entry_name(member.name.removeprefix("./"))
            yield member.name.split("/", 1)[-1], member.size, file
        while archive.fileobj.read(1 << 20):  # gzip compares its checksum at the end of the file
            pass
