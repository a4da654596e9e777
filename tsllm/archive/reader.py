"""Reads an archive, zipped or a folder, without running its code."""

import contextlib
import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from tsllm.archive import layout
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.selection import fetch_checkpoint
from tsllm.errors import ModelError, shown
from tsllm.settings import Settings
from tsllm.sizes import format_size

MAX_METADATA_BYTES = 16 << 20


def is_archive(model: str | Path) -> bool:
    path = Path(model).expanduser()
    with contextlib.suppress(OSError):
        return path.suffix == ".mar" or (path / layout.TORCHSERVE_MANIFEST).is_file()
    return False


class Archive:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        with self._reading():
            model = json.loads(self._read(layout.TORCHSERVE_MANIFEST))["model"]
            self.name: str = model["modelName"]
            self.version: str = model["modelVersion"]
            self.manifest: dict[str, Any] = json.loads(self._read(layout.MANIFEST))
            if (version := self.manifest["format_version"]) > layout.FORMAT_VERSION:
                raise ModelError(
                    f"{self.path} has format version {version}, and this tsllm reads up to {layout.FORMAT_VERSION}. "
                    "Upgrade tsllm."
                )
            self.settings = layout.settings_in(yaml.safe_load(self._read(layout.MODEL_YAML)))

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[Checkpoint]:
        if self.path.is_dir():
            yield Checkpoint(self.path / layout.MODEL_FOLDER)
            return
        with tempfile.TemporaryDirectory(prefix="tsllm-") as folder:
            with self._reading():
                self._unpack_model(Path(folder))
            yield Checkpoint(Path(folder, layout.MODEL_FOLDER))

    def _unpack_model(self, folder: Path) -> None:
        with zipfile.ZipFile(self.path) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename.startswith(f"{layout.MODEL_FOLDER}/")]
            for entry in entries:
                if ".." in PurePosixPath(entry.filename).parts:
                    raise ModelError(f"{self.path} has an entry that points outside it: {shown(entry.filename)}.")
            size, free = sum(entry.file_size for entry in entries), shutil.disk_usage(folder).free
            if size > free:
                raise ModelError(
                    f"Unpacking {self.path} takes {format_size(size)}, and {folder.parent} has {format_size(free)} "
                    "free. Set TMPDIR to a larger disk, or build with --format dir."
                )
            archive.extractall(folder, entries)

    def _read(self, name: str) -> bytes:
        with contextlib.ExitStack() as stack:
            root = self.path if self.path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(self.path)))
            if not (root / name).is_file():
                raise ModelError(f"{self.path} has no {name}, so `tsllm build` did not make it.")
            data: bytes = stack.enter_context((root / name).open("rb")).read(MAX_METADATA_BYTES + 1)
        if len(data) > MAX_METADATA_BYTES:
            raise ModelError(f"{name} in {self.path} is larger than the limit of {format_size(MAX_METADATA_BYTES)}.")
        return data

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        damage = (zipfile.BadZipFile, zlib.error, EOFError, yaml.YAMLError, RecursionError)
        try:
            yield
        except ModelError:
            raise
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from None
        except (*damage, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{self.path} is damaged ({error}). Build or copy it again.") from None


@contextlib.contextmanager
def open_model(
    model: str | Path | Checkpoint, given: Mapping[str, Any], revision: str | None = None
) -> Iterator[tuple[Checkpoint, Settings]]:
    """The checkpoint of an archive, a folder, a file or a hub id, and the given settings over an archive's."""
    settings = Settings.parse(given)  # a typo should not wait for a download
    if isinstance(model, Checkpoint):
        yield model, settings
    elif is_archive(model):
        archive = Archive(model)
        with archive.checkpoint() as checkpoint:
            # An archive cannot vouch for its own code.
            yield checkpoint, Settings.parse(archive.settings, {"trust_remote_code": False}, given)
    else:
        yield fetch_checkpoint(model, settings, revision), settings
