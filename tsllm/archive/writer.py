"""Writes entries as a .mar or a folder, so that the target is either whole or untouched."""

import contextlib
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tsllm.errors import TsllmError
from tsllm.sizes import format_size

Chunk = bytes | memoryview
Progress = Callable[["Entry", int], None]  # told of each chunk's size

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    chunks: Callable[[], Iterable[Chunk]]

    @classmethod
    def of_text(cls, name: str, text: str) -> "Entry":
        data = text.encode()
        return cls(name, len(data), lambda: [data])

    @classmethod
    def of_file(cls, name: str, path: Path) -> "Entry":
        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

        return cls(name, path.stat().st_size, chunks)


def write_archive(target: Path, entries: list[Entry], progress: Progress, *, zipped: bool) -> None:
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        size, free = sum(entry.size for entry in entries), shutil.disk_usage(target.parent).free
        if size > free:
            raise TsllmError(f"{target} needs {format_size(size)}, and its disk has {format_size(free)} free.")
        with zipfile.ZipFile(partial, "x") if zipped else contextlib.nullcontext() as archive:
            for entry in entries:
                with _open_in_zip(archive, entry) if archive else _open_in_folder(partial, entry) as out:
                    for chunk in entry.chunks():
                        out.write(chunk)
                        progress(entry, len(chunk))
        _replace(partial, target)
    except OSError as error:
        raise TsllmError(f"Cannot write {target}: {error}.") from None
    finally:
        _remove(partial)


def _open_in_zip(archive: zipfile.ZipFile, entry: Entry) -> IO[bytes]:
    """Stored, because weights hardly compress; and undated, so that the same inputs give the same bytes."""
    info = zipfile.ZipInfo(entry.name)
    info.file_size = entry.size  # decides whether the entry needs ZIP64
    info.external_attr = 0o100644 << 16
    return archive.open(info, "w")


def _open_in_folder(folder: Path, entry: Entry) -> IO[bytes]:
    path = folder / entry.name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("xb")


def _replace(partial: Path, target: Path) -> None:
    if not (partial.is_dir() and target.exists()):
        partial.replace(target)
        return
    old = target.rename(partial.with_suffix(".old"))  # a rename cannot replace a folder
    try:
        partial.rename(target)
    except BaseException:
        old.rename(target)
        raise
    _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()
