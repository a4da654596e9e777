"""Archives that are not ours: any that torch-model-archiver made around a BaseHandler or a built-in handler."""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from tsllm.archive import layout
from tsllm.archive.files import Files, is_archive
from tsllm.archive.reader import Archive
from tsllm.errors import ModelError, SettingsError, TsllmError, shown

_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_VERSION = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_IMPORTS_OUR_HANDLERS = re.compile(rb"(?m)^[ \t]*((from|import) +tsllm\.handlers|from +tsllm +import +handlers)\b")
# The keys of a model YAML that TorchServe's frontend reads as whole numbers, each with its lowest value.
_NUMBERS = {
    "minWorkers": 0,
    "maxWorkers": 0,
    "batchSize": 1,
    "maxBatchDelay": 0,
    "responseTimeout": 1,
    "startupTimeout": 1,
    "jobQueueSize": 1,
    "clientTimeoutInMills": 0,
    "maxRetryTimeoutInSec": 0,
}


class OrdinaryArchive:
    """Reading one runs none of its code. `model` is the "model" object of its manifest."""

    def __init__(self, path: str | Path | Files, handler: str | None = None) -> None:
        self.files = path if isinstance(path, Files) else Files(path)
        self.path = self.files.path
        with self.files.reading():
            self.torchserve_manifest = _torchserve_manifest(self.files)
            self.model: dict[str, Any] = self.torchserve_manifest.get("model", {}) | (
                {"handler": handler} if handler else {}
            )
            self.yaml_file: str = self.model.get("configFile") or ""
            self.yaml: dict[str, Any] = self._read_yaml()
        # TorchServe's defaults for what the manifest leaves out.
        self.name = str(self.model.get("modelName") or re.sub(r"\W", "_", self.path.name.removesuffix(".mar")))
        self.version = "1.0" if self.model.get("modelVersion") is None else str(self.model["modelVersion"])
        _check_name_and_version(self.name, self.version)
        if not self.model.get("handler") or not isinstance(self.model["handler"], str):
            raise ModelError(f"{self.path} has no {layout.TORCHSERVE_MANIFEST} that names a handler.")

    @property
    def lora_names(self) -> list[str]:
        return []

    def served_as(self, name: str, given: Mapping[str, Any]) -> "OrdinaryArchive":
        """The same files under another name, with TorchServe's YAML keys laid over its own, or another `handler`."""
        _check_name_and_version(name, self.version)
        served = copy.copy(self)
        served.name = name
        served.yaml = self.yaml | {key: _number(key, value) for key, value in given.items() if key != "handler"}
        if handler := given.get("handler"):
            if not isinstance(handler, str):
                raise SettingsError(f"The handler of {name} must be a file or a built-in name, not {shown(handler)}.")
            served.model = self.model | {"handler": handler}
        return served

    def _read_yaml(self) -> dict[str, Any]:
        if not self.yaml_file:
            return {}
        if self.yaml_file not in self.files.sizes:
            raise ModelError(f"{self.path} lacks {shown(self.yaml_file)}, which its manifest names as its YAML.")
        values = yaml.safe_load(self.files.read(self.yaml_file)) or {}
        if not isinstance(values, dict):
            raise ModelError(f"{self.yaml_file} in {self.path} must hold `key: value` lines.")
        return values


AnyArchive: TypeAlias = Archive | OrdinaryArchive


@dataclass(frozen=True)
class StoreEntry:
    """Either `archive` or `error` is None."""

    path: Path
    archive: AnyArchive | None = None
    error: TsllmError | None = None


def open_archive(path: str | Path, handler: str | None = None, *, reads_model: bool = True) -> AnyArchive:
    """`handler` stands in for the one in an ordinary archive's manifest, which may then be missing.

    For `reads_model`, see Archive.
    """
    files = Files(path)
    return Archive(files, reads_model=reads_model) if _is_ours(files) else OrdinaryArchive(files, handler)


def list_store(folder: str | Path) -> list[StoreEntry]:
    """The archives directly in a folder, by name. Hidden ones, such as a build in progress, are left out."""
    return [open_entry(path) for path in store_paths(folder)]


def store_paths(folder: str | Path) -> list[Path]:
    try:
        paths = sorted(Path(folder).expanduser().iterdir())
    except OSError as error:
        raise ModelError(f"Cannot read the model store {folder}: {error.strerror}.") from None
    return [path for path in paths if not path.name.startswith(".") and is_archive(path)]


def open_entry(path: Path) -> StoreEntry:
    try:
        return StoreEntry(path, archive=open_archive(path))
    except TsllmError as error:
        return StoreEntry(path, error=error)


def _is_ours(files: Files) -> bool:
    """`tsllm build` made it, or its code builds on our handlers."""
    if layout.MANIFEST in files.sizes or layout.ENTRY in files.sizes:
        return True
    with files.reading():
        if _torchserve_manifest(files).get("model", {}).get("handler") == layout.ENTRY:
            return True
    code = (name for name, size in files.sizes.items() if name.endswith(".py") and "/" not in name and size < 1 << 20)
    with files.held_open():
        return any(_IMPORTS_OUR_HANDLERS.search(files.read(name)) for name in code)


def _torchserve_manifest(files: Files) -> dict[str, Any]:
    if layout.TORCHSERVE_MANIFEST not in files.sizes:
        return {}
    manifest = json.loads(files.read(layout.TORCHSERVE_MANIFEST), parse_float=str)  # a version of 1.10 stays 1.10
    if not isinstance(manifest, dict) or not isinstance(manifest.get("model", {}), dict):
        raise ValueError(f'{layout.TORCHSERVE_MANIFEST} must be an object with an object "model"')
    return manifest


def _check_name_and_version(name: str, version: str) -> None:
    """Both become parts of URLs and of file names."""
    if not _NAME.fullmatch(name) or ".." in name:
        raise SettingsError(
            f"A model cannot be named {shown(name)}. Give up to 200 letters, digits, '_', '-' and single dots."
        )
    if not _VERSION.fullmatch(version) or ".." in version:
        raise SettingsError(
            f"A version cannot be {shown(version)}. Give up to 100 letters, digits, '_', '-', '+' and single dots."
        )


def _number(key: str, value: Any) -> int:
    if key not in _NUMBERS:
        raise SettingsError(
            f"{shown(key)} cannot be set for an ordinary archive. These can: {', '.join(_NUMBERS)} and handler."
        )
    if not re.fullmatch(r"[0-9]{1,9}", str(value)) or int(value) < _NUMBERS[key]:
        raise SettingsError(f"{key} must be a whole number from {_NUMBERS[key]} to 999999999, not {shown(value)}.")
    return int(value)
