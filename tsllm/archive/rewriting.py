"""Writes an archive again with some entries changed, and all others byte for byte as they were."""

import contextlib
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tsllm.archive import layout
from tsllm.archive.files import ZIP_ERRORS, Files
from tsllm.archive.replacing import copy_access, flush_to_disk, keep_as_private, replacing
from tsllm.archive.writer import CHUNK_BYTES, Entry, Hashes, check_disk, write_entries
from tsllm.errors import ModelError, shown


@dataclass(frozen=True)
class Rewrite:
    files: Files
    new: list[Entry]  # added, or in place of the old entries of their names
    drops: Callable[[str], bool] = lambda name: False  # which other old entries to leave out
    manifest: Callable[[Hashes], Entry] | None = None  # is given the hash of each entry that was read or written

    @property
    def kept(self) -> list[str]:
        replaced = {entry.name for entry in self.new}
        return [name for name in self.files.names if name not in replaced and not self.drops(name)]

    def in_place(self) -> None:
        """If the path is a symbolic link, the link stays and what it points to is replaced."""
        target = self.files.path.resolve()
        if self.files.zipped:
            self._copy(target, zipped=True, finish=lambda new: copy_access(target, new))
            return
        check_disk(target, self.new)
        with replacing(target) as new:
            self._fill_folder(target, new)
            flush_to_disk(new)
            self.files.check_unchanged()
        if self.manifest:
            # Removing the old folder changed the ctime of the linked weights. Unless the manifest's is later, each
            # load would hash them.
            (target / layout.MANIFEST).chmod(stat.S_IMODE((target / layout.MANIFEST).stat().st_mode))

    def to(self, output: Path) -> None:
        """The output shares no bytes with the source. It is a zip if its name ends in .mar, and else a folder."""
        zipped = output.suffix == ".mar"

        def finish(new: Path) -> None:
            for name in () if zipped or self.files.zipped else self.kept:
                shutil.copymode(self.files.path / name, new / name)  # a handler may run a file of its own
            keep_as_private(self.files.path, new)

        self._copy(output, zipped=zipped, finish=finish)

    def _copy(self, target: Path, *, zipped: bool, finish: Callable[[Path], None]) -> None:
        entries = [*self.new, *map(self._old_entry, self.kept)]
        check_disk(target, entries)
        with replacing(target) as new:
            write_entries(new, entries, zipped=zipped, last=self.manifest)
            finish(new)
            if target.exists():
                flush_to_disk(new)
            self.files.check_unchanged()

    def _old_entry(self, name: str) -> Entry:
        def chunks() -> Iterator[bytes]:
            try:
                with self.files.open(name) as file:
                    yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            except ZIP_ERRORS as error:
                raise ModelError(f"{shown(name)} is damaged ({error}). Build or copy the archive again.") from None

        return Entry(name, self.files.sizes[name], chunks, None if self.files.zipped else self.files.path / name)

    def _fill_folder(self, old: Path, new: Path) -> None:
        """Kept files are hard links to the old folder's, which is removed afterwards, so no weights are copied."""
        hashes = write_entries(new, self.new, zipped=False)
        self._link_rest(old, new, "")
        written = [*self.new]
        if self.manifest:  # last, since a file that is newer than the manifest is hashed at every load
            written.append(self.manifest(hashes))
            write_entries(new, written[-1:], zipped=False)
        for name in {part for entry in written for part in (Path(entry.name), *Path(entry.name).parents)}:
            # What the old archive lacked is made like its other files and folders, whatever the umask is now.
            like = old if (new / name).is_dir() else old / layout.TORCHSERVE_MANIFEST
            copy_access(old / name if (old / name).exists() else like, new / name)

    def _link_rest(self, old: Path, new: Path, place: str) -> None:
        for path in old.iterdir():
            name, copy = place + path.name, new / path.name
            if path.name == "__pycache__" or self.drops(name + "/" * path.is_dir()) or copy.is_file():
                continue
            if path.is_dir() and (copy.is_dir() or not path.is_symlink()):
                copy.mkdir(exist_ok=True)
                self._link_rest(path, copy, f"{name}/")
                copy_access(path, copy)
            else:
                _link_or_copy(path, copy)


def _link_or_copy(path: Path, copy: Path) -> None:
    """A file that has a second name is copied: whoever wrote to that one would change the archive."""
    if path.is_symlink():
        copy.symlink_to(path.readlink())
        return
    if path.stat().st_nlink == 1:
        with contextlib.suppress(OSError):  # not every file system has hard links
            copy.hardlink_to(path)
            return
    shutil.copyfile(path, copy)
    copy_access(path, copy)
