"""Reads an archive, zipped or a folder, without running its code."""

import contextlib
import copy
import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import yaml

from tsllm.archive import layout, overrides, zips
from tsllm.archive.checks import check_unaltered
from tsllm.archive.manifest import Manifest
from tsllm.archive.stock import stock_manifest
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError
from tsllm.loading.loras import LORA_FOLDER
from tsllm.loading.selection import fetch_checkpoint
from tsllm.settings import KEYS, Settings
from tsllm.text.templates.template_files import template_source
from tsllm.utils.files import Stamp, files_under
from tsllm.utils.findings import enforce
from tsllm.utils.scratch import scratch_folder
from tsllm.utils.sizes import format_size

MAX_METADATA_BYTES = 16 << 20
_TELLING_FILES = (layout.MANIFEST, "*.safetensors", f"{layout.MODEL_FOLDER}/*")  # the second, of torch-model-archiver
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeDecodeError)


def is_archive(model: str | Path) -> bool:
    path = Path(model).expanduser()
    with contextlib.suppress(OSError):
        return path.suffix == ".mar" or (path / layout.TORCHSERVE_MANIFEST).is_file()
    return False


def stamp_of(path: Path) -> tuple[int, tuple[Stamp, ...]] | None:
    """What changes when an archive is replaced, or while one is copied over a folder. None while there is none."""
    with contextlib.suppress(OSError):
        if not path.is_dir():
            return path.stat().st_ino, (Stamp.of(path),)
        first = path / layout.TORCHSERVE_MANIFEST
        files = (each for pattern in _TELLING_FILES for each in path.glob(pattern) if each.is_file())
        return first.stat().st_ino, tuple(map(Stamp.of, (first, *sorted(files))))
    return None


class Files:
    """An archive's entries, by name."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.zipped = not self.path.is_dir()
        self.stamp = stamp_of(self.path)
        with self.reading():
            if self.zipped:
                self.sizes = zips.sizes_in(self.path)
            else:
                found = (path for path in files_under(self.path) if path.is_file())
                self.sizes = {path.relative_to(self.path).as_posix(): path.stat().st_size for path in found}

    @property
    def names(self) -> list[str]:
        """In the order to copy them in: a file that is newer than the manifest must be hashed at every load."""
        return sorted(self.sizes, key=lambda name: name == layout.MANIFEST)

    def check_unchanged(self) -> None:
        """After a copy, which would otherwise hold parts of two archives."""
        now = stamp_of(self.path)
        if not now or not self.stamp or now[1] != self.stamp[1]:
            raise ModelError(f"{self.path} changed while it was being read. Try again once it is whole.")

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
        names = self.names if names is None else names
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
        self.check_unchanged()

    def unpack_header(self, folder: Path, name: str) -> None:
        """Write a safetensors file as a sparse one."""
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self.reading(), self.open(name) as source, (folder / name).open("xb") as target:
            target.write(length := source.read(8))
            target.write(source.read(min(int.from_bytes(length, "little"), MAX_METADATA_BYTES)))
            target.truncate(self.sizes[name])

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
    """One that `tsllm build` made, or torch-model-archiver around a tsllm handler (`is_stock`)."""

    def __init__(self, path: str | Path) -> None:
        self.files = Files(path)
        self.path = self.files.path
        with self.files.reading():
            model = json.loads(self.files.read(layout.TORCHSERVE_MANIFEST))["model"]
            self.name: str = model["modelName"]
            self.version: str = model["modelVersion"]
            layout.check_name_and_version(self.name, self.version)
            self.is_stock = layout.MANIFEST not in self.files.sizes and model.get("handler") != layout.ENTRY
            self.handler_file: str = str(model.get("handler")) if self.is_stock else layout.USER_HANDLER
            self.yaml_file: str = model.get("configFile", "") if self.is_stock else layout.MODEL_YAML
            if "/" in self.yaml_file:
                raise ValueError("its YAML is not at its top")
            if not self.is_stock:
                self.manifest = Manifest.parse(self.files.read(layout.MANIFEST))
            self.yaml: dict[str, Any] = (self.yaml_file and yaml.safe_load(self.files.read(self.yaml_file))) or {}
            self.settings = layout.settings_in(self.yaml, is_stock=self.is_stock)
        if self.is_stock:
            if self.yaml.get("continuousBatching") is not True or "config.json" not in self.files.sizes:
                raise ModelError(
                    f"`tsllm build` did not make {self.path}, and it is not of a tsllm handler either: that needs a "
                    "model's files, and a YAML with `continuousBatching: true`. See docs/handlers.md."
                )
            with self.checkpoint(weights=False) as checkpoint:
                self.manifest = stock_manifest(checkpoint, self.settings, self.handler_file)

    @property
    def lora_names(self) -> list[str]:
        """Its own adapters, and those of its settings."""
        place = f"{layout.MODEL_FOLDER}/{LORA_FOLDER}/"
        stored = [name.removeprefix(place).partition("/")[0] for name in self.files.sizes if name.startswith(place)]
        return list(dict.fromkeys([*sorted(stored), *(Settings.parse(self.settings).lora_modules or ())]))

    def served_as(self, name: str, given: Mapping[str, Any]) -> "Archive":
        """The same files under another name and settings. TorchServe's own keys follow those settings."""
        layout.check_name_and_version(name, self.version)
        before, after = Settings.parse(self.settings), overrides.applied(self.settings, given)
        old, new = layout.frontend_keys(before), layout.frontend_keys(after)
        served = copy.copy(self)
        served.name, served.settings = name, after.changed()
        if given.get("chat_template"):  # a path means nothing in the worker's folder
            served.settings["chat_template"] = template_source(given["chat_template"])
        if self.is_stock and after.handler:  # where a setting may stand there too, and would win
            served.settings["handler"] = {k: getattr(after, k, v) if k in KEYS else v for k, v in after.handler.items()}
        kept = {key: value for key, value in self.yaml.items() if key not in KEYS and (key in new or key not in old)}
        served.yaml = kept | {key: value for key, value in new.items() if value != old.get(key)} | served.settings
        return served

    @contextlib.contextmanager
    def checkpoint(self, *, weights: bool = True) -> Iterator[Checkpoint]:
        """Without `weights`, the safetensors have their headers and their sizes, and nothing else."""
        place = "" if self.is_stock else f"{layout.MODEL_FOLDER}/"
        if not self.files.zipped:
            yield Checkpoint(self.path / place, has_final_tokenizer=not self.is_stock)
            return
        names = [name for name in self.files.sizes if name.startswith(place)]
        hollow = [] if weights else [name for name in names if name.endswith(".safetensors")]
        with scratch_folder() as folder:
            self.files.unpack(folder, [name for name in names if name not in hollow])
            for name in hollow:
                self.files.unpack_header(folder, name)
            yield Checkpoint(folder / place, has_final_tokenizer=not self.is_stock)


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
        enforce(() if archive.files.zipped else check_unaltered(archive.manifest, archive.path))
        with archive.checkpoint() as checkpoint:
            # An archive cannot vouch for its own code.
            yield checkpoint, Settings.parse(archive.settings, {"trust_remote_code": False}, given)
    else:
        yield fetch_checkpoint(model, settings, revision), settings
