"""Reads an archive, zipped or a folder, without running its code."""

import contextlib
import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import yaml

from tsllm.archive import layout, zips
from tsllm.archive.manifest import Manifest
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError
from tsllm.loading.selection import fetch_checkpoint
from tsllm.settings import Settings
from tsllm.sizes import format_size

MAX_METADATA_BYTES = 16 << 20
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeDecodeError)


def is_archive(model: str | Path) -> bool:
    path = Path(model).expanduser()
    with contextlib.suppress(OSError):
        return path.suffix == ".mar" or (path / layout.TORCHSERVE_MANIFEST).is_file()
    return False


class Files:
    """An archive's entries, by name."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.zipped = not self.path.is_dir()
        with self.reading():
            if self.zipped:
                self.sizes = zips.sizes_in(self.path)
            else:
                found = (path for path in self.path.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
                self.sizes = {path.relative_to(self.path).as_posix(): path.stat().st_size for path in found}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            if self.zipped:
                yield stack.enter_context(stack.enter_context(zipfile.ZipFile(self.path)).open(name))
            else:
                yield stack.enter_context((self.path / name).open("rb"))

    def read(self, name: str) -> bytes:
        if name not in self.sizes:
            raise ModelError(f"{self.path} has no {name}, so it is damaged or `tsllm build` did not make it.")
        if self.sizes[name] > MAX_METADATA_BYTES:
            raise ModelError(f"{name} in {self.path} is larger than the limit of {format_size(MAX_METADATA_BYTES)}.")
        with self.reading(), self.open(name) as file:
            return file.read(MAX_METADATA_BYTES)

    def unpack(self, folder: Path, names: list[str] | None = None) -> None:
        names = list(self.sizes) if names is None else names
        folder.mkdir(parents=True, exist_ok=True)
        size, free = sum(self.sizes[name] for name in names), shutil.disk_usage(folder).free
        if size > free:
            raise ModelError(
                f"Unpacking {self.path} takes {format_size(size)}, and {folder.parent} has {format_size(free)} "
                "free. Set TMPDIR to a larger disk, or build with --format dir."
            )
        with self.reading():
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with self.open(name) as source, (folder / name).open("xb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        except (*ZIP_ERRORS, yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"{self.path} is damaged ({reason}). Build or copy it again.") from None


class Archive:
    def __init__(self, path: str | Path) -> None:
        self.files = Files(path)
        self.path = self.files.path
        with self.files.reading():
            model = json.loads(self.files.read(layout.TORCHSERVE_MANIFEST))["model"]
            self.name: str = model["modelName"]
            self.version: str = model["modelVersion"]
            layout.check_name_and_version(self.name, self.version)
            self.manifest = Manifest.parse(self.files.read(layout.MANIFEST))
            self.yaml: dict[str, Any] = yaml.safe_load(self.files.read(layout.MODEL_YAML))
            self.settings = layout.settings_in(self.yaml)

    @contextlib.contextmanager
    def checkpoint(self, *, weights: bool = True) -> Iterator[Checkpoint]:
        if not self.files.zipped:
            yield Checkpoint(self.path / layout.MODEL_FOLDER)
            return
        names = [name for name in self.files.sizes if name.startswith(f"{layout.MODEL_FOLDER}/")]
        with tempfile.TemporaryDirectory(prefix="tsllm-") as folder:
            self.files.unpack(Path(folder), [name for name in names if weights or not name.endswith(".safetensors")])
            yield Checkpoint(Path(folder, layout.MODEL_FOLDER))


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
