"""From a model to an archive."""

import hashlib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from tsllm.archive import contents, layout
from tsllm.archive.reader import Archive, is_archive
from tsllm.archive.writer import Entry, Progress, write_archive
from tsllm.checkpoints.hub import find_adapter, revision_of
from tsllm.engine.defaults import Defaults
from tsllm.engine.memory import model_length
from tsllm.engine.selection import fetch_checkpoint, open_weights
from tsllm.errors import ModelError, TsllmError
from tsllm.settings import Settings
from tsllm.text.chat_template import ChatTemplate, template_source
from tsllm.text.tokenizer import Tokenizer


def default_name(model: str) -> str:
    last = Path(os.path.abspath(model)).name  # noqa: PTH100 - resolve() would follow links to a hash
    last = last.removesuffix(".bin")
    return re.sub(r"[^A-Za-z0-9_-]+", "-", last).strip("-_")[:100] or "llm"


@dataclass(frozen=True)
class Recipe:
    model: str
    name: str
    version: str = "1.0"
    store: Path = Path("model_store")
    zipped: bool = True
    handler: str = "text"
    settings: Settings = field(default_factory=Settings)
    revision: str | None = None
    adapter: str | None = None

    @property
    def target(self) -> Path:
        return self.store / (f"{self.name}.mar" if self.zipped else self.name)

    def check_target(self, *, force: bool) -> None:
        if not os.path.lexists(self.target):
            return
        if not force:
            raise TsllmError(f"{self.target} exists. Pass --force to replace it, or give another --name.")
        if self.target.is_dir() and not (self.target / layout.TORCHSERVE_MANIFEST).exists():
            raise TsllmError(f"{self.target} is a folder but not an archive, so --force leaves it alone.")


class Build:
    """Making one fetches the model and checks all that can be checked without reading weights."""

    def __init__(self, recipe: Recipe) -> None:
        layout.check_name_and_version(recipe.name, recipe.version)
        if is_archive(recipe.model):
            raise ModelError(f"{recipe.model} is an archive already. Give a hub id or a model folder.")
        module, handler_files = contents.handler_entries(recipe.handler)
        settings = recipe.settings
        if settings.chat_template:  # a path means nothing on the serving host
            settings = replace(settings, chat_template=template_source(settings.chat_template))
        if recipe.handler == "classifier":
            settings.check_for_classifier()

        self.recipe = recipe
        adapter = find_adapter(recipe.adapter) if recipe.adapter else None
        self.checkpoint = fetch_checkpoint(recipe.model, settings, recipe.revision)
        self.weights = open_weights(self.checkpoint, settings, adapter)
        model_length(settings, self.weights.max_positions)
        tokenizer = Tokenizer(self.checkpoint.folder)
        ChatTemplate(self.checkpoint.folder, tokenizer, settings.chat_template)
        Defaults.read(self.checkpoint, tokenizer, settings.override_generation_config, self.weights.vocab_size)

        engine = contents.engine_entries()
        local = Path(recipe.model).expanduser().exists()
        inputs = [*handler_files, *(Entry.of_file(path.name, path) for path in (adapter.files if adapter else ()))]
        source = _public_name(recipe.model)
        self._manifest: dict[str, object] = {
            "source": source,
            "revision": None if local else revision_of(self.checkpoint),
            "adapter": recipe.adapter and _public_name(recipe.adapter),
            "handler": module,
            "recipe": _fingerprint((source, module, recipe.version, settings.changed()), inputs),
            "engine": _fingerprint(None, engine),
        }
        self.entries = [
            *contents.metadata_entries(recipe.name, recipe.version, settings, self._manifest),
            *handler_files,
            *engine,
            *contents.model_entries(
                self.checkpoint, self.weights, merged=bool(adapter), code=settings.trust_remote_code
            ),
        ]

    def is_current(self) -> bool:
        """Whether the target is what this build would write. A local folder may have changed in any way."""
        return self._manifest["revision"] is not None and self._target_has("recipe", "revision", "engine")

    def is_rebuild(self) -> bool:
        """Whether the target came from this same recipe, so that replacing it loses nobody's choices."""
        return self._target_has("recipe")

    def _target_has(self, *keys: str) -> bool:
        try:
            found = Archive(self.recipe.target).manifest
        except ModelError:
            return False
        return all(found.get(key) == self._manifest[key] for key in keys)

    def write(self, progress: Progress = lambda entry, size: None) -> Path:
        write_archive(self.recipe.target, self.entries, progress, zipped=self.recipe.zipped)
        return self.recipe.target


def _public_name(source: str) -> str:
    """A hub id, or only the last part of a path."""
    return default_name(source) if Path(source).expanduser().exists() else source


def _fingerprint(identity: object, code: list[Entry]) -> str:
    digest = hashlib.sha256(repr(identity).encode())
    for entry in code:
        for chunk in entry.chunks():
            digest.update(chunk)
    return digest.hexdigest()
