"""An archive's entries by name, whether it is a zip (.mar), a .tar.gz or a folder."""

import contextlib
import hashlib
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import yaml

from tsllm.archive import layout, tars, zips
from tsllm.errors import ModelError, TsllmError
from tsllm.utils.files import Stamp, files_under
from tsllm.utils.sizes import format_size

MAX_METADATA_BYTES = 16 << 20
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeDecodeError)
_PARSE_ERRORS = (tarfile.TarError, yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError)
_TAR_SUFFIXES = (".tar.gz", ".tgz")
_WATCHED_FILES = (layout.MANIFEST, "*.safetensors", f"{layout.MODEL_FOLDER}/*")  # the second is torch-model-archiver's


def is_archive(model: str | Path) -> bool:
    """Whether a path is meant as an archive, and not as a checkpoint. It may still be missing or damaged."""
    path = Path(model).expanduser()
    with contextlib.suppress(OSError):
        return path.name.endswith((".mar", *_TAR_SUFFIXES)) or (_top_of(path) / layout.TORCHSERVE_MANIFEST).is_file()
    return False


def stamp_of(path: Path) -> tuple[int, tuple[Stamp, ...]] | None:
    """What changes when an archive is replaced, or while one is copied over a folder. None while there is none."""
    with contextlib.suppress(OSError):
        if not path.is_dir():
            return path.stat().st_ino, (Stamp.of(path),)
        top = _top_of(path)
        first = top / layout.TORCHSERVE_MANIFEST
        files = (each for pattern in _WATCHED_FILES for each in top.glob(pattern) if each.is_file())
        return first.stat().st_ino, tuple(map(Stamp.of, (first, *sorted(files))))
    return None


def _top_of(path: Path) -> Path:
    """Like TorchServe, look inside a folder that holds only the archive's folder, as an unpacked .tar.gz does."""
    if path.is_dir() and len(inside := list(path.iterdir())) == 1 and (inside[0] / layout.TORCHSERVE_MANIFEST).exists():
        return inside[0]
    return path


class Files:
    """No name in `sizes` leads outside the archive, and unpacking makes only plain files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._small: dict[str, bytes] = {}
        self._zip: zipfile.ZipFile | None = None
        with self.reading():
            self.path = _top_of(self.path)
            self.zipped = not self.path.is_dir()  # a .tar.gz too
            self.is_tar = self.zipped and self.path.name.endswith(_TAR_SUFFIXES)
            self.stamp = stamp_of(self.path)
            if not self.zipped:
                found = (path for path in files_under(self.path) if path.is_file())
                self.sizes = {path.relative_to(self.path).as_posix(): path.stat().st_size for path in found}
            elif self.path.exists() and not self.path.is_file():  # to open a pipe would block
                raise ModelError(f"{self.path} is neither a file nor a folder.")
            elif self.is_tar:
                self.sizes, self._small = tars.scan(self.path)
            else:
                self.sizes = zips.sizes_in(self.path)

    @property
    def names(self) -> list[str]:
        """In the order to copy them in: a file that is newer than the manifest must be hashed at every load."""
        return sorted(self.sizes, key=lambda name: name == layout.MANIFEST)

    def check_unchanged(self) -> None:
        """Call it after a copy, which could otherwise hold parts of two archives."""
        now = stamp_of(self.path)
        if not now or not self.stamp or now[1] != self.stamp[1]:
            raise ModelError(f"{self.path} changed while it was being read. Try again once it is whole.")

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """For many reads, each of which would otherwise parse a zip's whole directory."""
        with contextlib.ExitStack() as stack:
            if self.zipped and not self.is_tar and not self._zip:
                with self.reading():
                    self._zip = stack.enter_context(zipfile.ZipFile(self.path))
                stack.callback(setattr, self, "_zip", None)
            yield

    def each(self, names: Collection[str]) -> Iterator[tuple[str, IO[bytes]]]:
        """Open the entries one after another: in the given order, except that a .tar.gz has its own."""
        if self.is_tar:
            yield from tars.each(self.path, set(names))
            return
        with contextlib.ExitStack() as stack:
            archive = self._zip or (stack.enter_context(zipfile.ZipFile(self.path)) if self.zipped else None)
            for name in names:
                with zips.open_entry(archive, name) if archive else (self.path / name).open("rb") as file:
                    yield name, file

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        for _, file in self.each([name]):
            yield file
            return
        raise ModelError(f"{self.path} changed while it was being read. Try again once it is whole.")

    def read(self, name: str) -> bytes:
        if name not in self.sizes:
            raise ModelError(f"{self.path} has no {name}, so it is damaged or `tsllm build` did not make it.")
        if self.sizes[name] > MAX_METADATA_BYTES:
            raise ModelError(f"{name} in {self.path} is larger than the limit of {format_size(MAX_METADATA_BYTES)}.")
        if name in self._small:
            return self._small[name]
        with self.reading(), self.open(name) as file:
            return file.read(MAX_METADATA_BYTES)

    def sha256(self, name: str) -> str:
        digest = hashlib.sha256()
        with self.reading(), self.open(name) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        return digest.hexdigest()

    def unpack(self, folder: Path, names: list[str] | None = None) -> None:
        names = self.names if names is None else names
        folder.mkdir(parents=True, exist_ok=True)
        size, free = sum(self.sizes[name] for name in names), shutil.disk_usage(folder).free
        if size > free:
            raise ModelError(
                f"Unpacking {self.path} takes {format_size(size)}, and {folder.parent} has {format_size(free)} "
                "free. Set TMPDIR to a larger disk, or build with --format dir."
            )
        with self.reading():
            for name, source in self.each(names):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                # A .tar.gz may hold TorchServe's manifest twice, and the later one counts.
                with (folder / name).open("wb" if name == layout.TORCHSERVE_MANIFEST else "xb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)
        self.check_unchanged()

    def unpack_headers(self, folder: Path, names: list[str]) -> None:
        """Write safetensors files as sparse ones, with their headers and sizes and no weights."""
        with self.reading():
            for name, source in self.each(names):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("xb") as target:
                    target.write(length := source.read(8))
                    target.write(source.read(min(int.from_bytes(length, "little"), MAX_METADATA_BYTES)))
                    target.truncate(self.sizes[name])

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn what a library raises about a damaged archive into a ModelError."""
        try:
            yield
        except TsllmError:
            raise
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        except (*ZIP_ERRORS, *_PARSE_ERRORS) as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"{self.path} is damaged ({reason}). Build or copy it again.") from None
