"""Which model a job runs, and a fingerprint by which a later run, or another host, knows that it has the same."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tsllm.archive import layout
from tsllm.archive.files import is_archive
from tsllm.archive.reader import Archive, open_model
from tsllm.archive.recipe import default_name
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError
from tsllm.settings import Settings
from tsllm.text.templates.template_files import template_source

# These say where and how fast a model runs, so a job may resume with others. Every other setting is part of the job.
_FREE_SETTINGS = frozenset(
    (
        *("device", "runner", "instruction_set", "num_threads", "numa_node", "tensor_parallel_size", "enforce_eager"),
        *("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization"),
        *("enable_prefix_caching", "prefix_cache_bytes", "prefix_cache_dir", "prefix_cache_dir_bytes"),
        *("speculation", "speculative_model", "num_speculative_tokens", "image_cache_bytes", "allow_fallbacks"),
        *("job_queue_size", "startup_timeout", "handler"),
    )
)
_HASHERS = 4


@dataclass(frozen=True)
class ModelSource:
    """The arguments of `tsllm.LLM`."""

    model: str
    revision: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    ignore_handler: bool = False

    def name(self) -> str:
        """As the server would call it, unless served_model_name is set."""
        return Archive(self.model, reads_model=False).name if is_archive(self.model) else default_name(self.model)

    def merged_settings(self) -> Settings:
        """The given ones over an archive's."""
        stored = Archive(self.model, reads_model=False).settings if is_archive(self.model) else {}
        return Settings.parse(stored, self.settings)

    def check_handler(self) -> None:
        """A handler may redact prompts or replies, so its results must not be taken for the bare model's."""
        if self.ignore_handler or not is_archive(self.model):
            return
        archive = Archive(self.model, reads_model=False)
        if archive.is_stock or not archive.manifest.handler.startswith("tsllm.handlers."):
            raise ModelError(
                f"{self.model} has a handler of its own, which a batch job does not run, so its results could differ "
                "from the server's. To run the model without it, give --ignore-handler (ignore_handler=True in Python)."
            )

    def absolute(self) -> "ModelSource":
        """For a process with another working folder."""
        settings = dict(self.settings)
        for key in settings.keys() & {"speculative_model", "mmproj", "prefix_cache_dir"}:
            settings[key] = settings[key] and _absolute(str(settings[key]))
        parsed = Settings.parse(settings)
        if parsed.lora_modules:
            settings["lora_modules"] = {name: _absolute(place) for name, place in parsed.lora_modules.items()}
        if parsed.chat_template:
            settings["chat_template"] = template_source(parsed.chat_template)
        return replace(self, model=_absolute(self.model), settings=settings)

    def fingerprint(self) -> str:
        """A hash of the model's files, wherever they lie, and of the settings that change its replies."""
        settings, mmproj = self.merged_settings(), None
        if is_archive(self.model) and not (archive := Archive(self.model, reads_model=False)).is_stock:
            entries, place = archive.manifest.files, f"{layout.MODEL_FOLDER}/"
            files = sorted(entry["sha256"] for name, entry in entries.items() if name.startswith(place))
        else:
            with open_model(self.model, self.settings, self.revision) as (checkpoint, _):
                files, mmproj = _hashes(self._files(checkpoint, settings)), checkpoint.mmproj
        facts = {key: value for key, value in settings.changed().items() if key not in _FREE_SETTINGS}
        if settings.lora_modules:
            facts["lora_modules"] = {name: _adapter(place) for name, place in settings.lora_modules.items()}
        if settings.chat_template:
            facts["chat_template"] = template_source(settings.chat_template)
        facts["mmproj"] = mmproj and Path(mmproj).name
        return hashlib.sha256(json.dumps([files, facts], sort_keys=True, default=str).encode()).hexdigest()

    def _files(self, checkpoint: Checkpoint, settings: Settings) -> list[Path]:
        given = Path(self.model).expanduser()
        path = given if given.is_file() and not is_archive(self.model) else checkpoint.source_path
        if path.is_dir():
            small = checkpoint.small_files(code=settings.trust_remote_code)
            return [*small, *(path / name for name in checkpoint.shard_names() if (path / name).exists())]
        if split := re.fullmatch(r"(.*-)[0-9]{5}(-of-[0-9]{5}\.gguf)", path.name):
            shard = re.compile(f"{re.escape(split[1])}[0-9]{{5}}{re.escape(split[2])}")
            return [each for each in path.parent.iterdir() if shard.fullmatch(each.name)]
        return [path]


def _absolute(place: str) -> str:
    """A hub id stays as it is."""
    path = Path(place).expanduser()
    return str(path.absolute()) if path.exists() else place


def _adapter(place: str) -> list[str] | str:
    path = Path(place).expanduser()
    return _hashes(path.glob("adapter_*.*")) if path.is_dir() else place


def _hashes(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(_HASHERS, "tsllm-fingerprint") as pool:
        return sorted(pool.map(_sha256, paths))


def _sha256(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):  # the hub's cache names a file so
        return real.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
