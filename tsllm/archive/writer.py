"""Writes entries as a .mar or a folder, so that the target is either whole or untouched."""

import contextlib
import hashlib
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tsllm.archive.copies import reflink
from tsllm.archive.replacing import replacing
from tsllm.errors import TsllmError
from tsllm.utils.files import Stamp
from tsllm.utils.sizes import format_size

Chunk = bytes | memoryview
Progress = Callable[["Entry", int], None]  # told of each chunk's size
Hashes = dict[str, dict[str, Any]]

CHUNK_BYTES = 512 << 10  # stays in the cache between reading, hashing and writing


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    chunks: Callable[[], Iterable[Chunk]]
    source: Path | None = None  # the file that it is a copy of

    @classmethod
    def of_text(cls, name: str, text: str) -> "Entry":
        data = text.encode()
        return cls(name, len(data), lambda: [data])

    @classmethod
    def of_file(cls, name: str, path: Path) -> "Entry":
        stamp = Stamp.of(path)

        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            stamp.check(path)

        return cls(name, stamp.size, chunks, path)


def write_archive(
    target: Path,
    entries: list[Entry],
    progress: Progress,
    *,
    zipped: bool,
    last: Callable[[Hashes], Entry] | None = None,
) -> None:
    """`last` makes the closing entry from the hashes of the others."""
    check_disk(target, entries)
    with replacing(target) as new:
        write_entries(new, entries, progress, zipped=zipped, last=last)


def write_entries(
    path: Path,
    entries: list[Entry],
    progress: Progress = lambda entry, size: None,
    *,
    zipped: bool,
    last: Callable[[Hashes], Entry] | None = None,
) -> Hashes:
    """Writes a new zip at `path`, or new files in a folder there."""
    with contextlib.ExitStack() as stack:
        hasher = stack.enter_context(ThreadPoolExecutor(1))
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(_unnamed(path)), "w")) if zipped else None

        def write(entry: Entry) -> dict[str, Any]:
            with _open_in_zip(archive, entry) if archive else _open_in_folder(path, entry) as out:
                is_cloned = not archive and entry.source and reflink(entry.source, out)
                return {"size": entry.size, "sha256": _copy(entry, None if is_cloned else out, hasher, progress)}

        hashes = {entry.name: write(entry) for entry in entries}
        if last:
            write(last(hashes))
    return hashes


def check_disk(target: Path, entries: list[Entry]) -> None:
    existing = next(folder for folder in target.absolute().parents if folder.exists())
    size = sum(entry.size for entry in entries)
    if size > (free := shutil.disk_usage(existing).free):
        raise TsllmError(f"{target} needs {format_size(size)}, and its disk has {format_size(free)} free.")


def _copy(entry: Entry, out: IO[bytes] | None, hasher: ThreadPoolExecutor, progress: Progress) -> str:
    """Each chunk is hashed on a second thread while it is written and the next is read."""
    digest, size = hashlib.sha256(), 0
    hashing: Future[None] | None = None
    for chunk in entry.chunks():
        if hashing:
            hashing.result()
        hashing = hasher.submit(digest.update, chunk)
        if out:
            out.write(chunk)
        size += len(chunk)
        progress(entry, len(chunk))
    if size != entry.size:
        raise TsllmError(f"The source of {entry.name} changed while it was being read.")
    return hasher.submit(digest.hexdigest).result()


@contextlib.contextmanager
def _unnamed(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it is whole, so that even a killed build frees its space at once."""
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    except (OSError, AttributeError):  # not every file system has them
        with path.open("xb") as file:
            yield file
        return
    with os.fdopen(descriptor, "r+b") as file:
        yield file
        file.flush()
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)  # a descriptor makes it follow the link


def _open_in_zip(archive: zipfile.ZipFile, entry: Entry) -> IO[bytes]:
    """Stored, because weights hardly compress; and undated, so that the same inputs give the same bytes."""
    info = zipfile.ZipInfo(entry.name)
    info.file_size = entry.size  # decides whether the entry needs ZIP64
    info.external_attr = 0o100644 << 16
    return archive.open(info, "w")


def _open_in_folder(folder: Path, entry: Entry) -> IO[bytes]:
    """A new file, and never a link: whoever wrote over the source would change the archive too."""
    path = folder / entry.name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("xb")
