"""Reads an archive, zipped or a folder, without running its code."""

import contextlib
import copy
import functools
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tsllm.archive import layout, overrides
from tsllm.archive.checks import check_unaltered
from tsllm.archive.files import Files, is_archive
from tsllm.archive.manifest import Manifest
from tsllm.archive.stock import stock_manifest
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError, SettingsError
from tsllm.loading.draft import DRAFT_FOLDER
from tsllm.loading.loras import LORA_FOLDER
from tsllm.loading.selection import fetch_checkpoint
from tsllm.settings import KEYS, Settings
from tsllm.text.templates.template_files import template_source
from tsllm.utils.files import text_encoding
from tsllm.utils.findings import enforce
from tsllm.utils.scratch import scratch_folder

logger = logging.getLogger(__name__)


class Archive:
    """One that `tsllm build` made, or torch-model-archiver around a tsllm handler (`is_stock`).

    A stock archive's manifest is worked out from its model, which takes seconds. Without `reads_model`, that waits
    until the manifest is first used.
    """

    def __init__(self, path: str | Path | Files, *, reads_model: bool = True) -> None:
        self.files = path if isinstance(path, Files) else Files(path)
        self.path = self.files.path
        with self.files.reading():
            model = json.loads(self.files.read(layout.TORCHSERVE_MANIFEST))["model"]
            self.name: str = model["modelName"]
            self.version: str = model.get("modelVersion", "1.0")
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
            if reads_model:
                _ = self.manifest  # raises now for a model that cannot be run

    @functools.cached_property
    def manifest(self) -> Manifest:
        with self.checkpoint(weights=False) as checkpoint:
            return stock_manifest(checkpoint, self.settings, self.handler_file)

    def read_text(self, name: str) -> str:
        with self.files.reading():
            return (data := self.files.read(name)).decode(text_encoding(data))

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
        """Without `weights`, the model's safetensors files have only their headers and their sizes."""
        place = "" if self.is_stock else f"{layout.MODEL_FOLDER}/"
        if not self.files.zipped:
            yield Checkpoint(self.path / place, has_final_tokenizer=not self.is_stock)
            return
        names = [name for name in self.files.sizes if name.startswith(place)]
        large = (place.rstrip("/"), f"{place}{DRAFT_FOLDER}")  # adapters and an embedder's last layers stay whole
        hollow = [name for name in names if name.endswith(".safetensors") and name.rpartition("/")[0] in large]
        hollow = [] if weights else hollow
        with scratch_folder() as folder:
            self.files.unpack(folder, [name for name in names if name not in hollow])
            self.files.unpack_headers(folder, hollow)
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
        if settings.mmproj:
            raise SettingsError("mmproj changes the weights, so it cannot be set for an archive. Build it again.")
        enforce(() if archive.files.zipped else check_unaltered(archive.manifest, archive.path))
        with archive.checkpoint() as checkpoint:
            disk = overrides.disk_settings(archive.settings, given, logger.warning)
            # An archive cannot vouch for its own code.
            yield checkpoint, Settings.parse(archive.settings, {"trust_remote_code": False}, given, disk)
    else:
        yield fetch_checkpoint(model, settings, revision), settings
