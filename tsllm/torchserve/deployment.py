"""The archives that `tsllm serve` serves, with the names and settings laid over them, and their private store."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tsllm.archive import overrides
from tsllm.archive.checks import check_memory, check_model_files, check_packages, check_threads, check_unaltered
from tsllm.archive.handler_check import check_handler
from tsllm.archive.reader import Archive
from tsllm.errors import SettingsError, TsllmError, about
from tsllm.loading.estimate import worker_bytes
from tsllm.platform.devices import has_driver
from tsllm.settings import Settings
from tsllm.torchserve.loras import model_for_loras, with_loras
from tsllm.torchserve.shares import divide
from tsllm.torchserve.store import StoredModel, fill_store, remove_from_store, store_one
from tsllm.utils.findings import Finding, enforce


class NoRoomError(TsllmError):
    """A new archive does not fit beside those that are being served."""


class Deployment:
    """`given` wins over the environment, and that over each archive's own settings."""

    def __init__(self, archives: Sequence[Archive], given: Mapping[str, Any], replicas: int) -> None:
        self._given, self._replicas = dict(given), replicas
        self._loras = Settings.parse({"lora_modules": self._given.pop("lora_modules", None)}).lora_modules
        self._adapted = model_for_loras(archives) if self._loras else None
        self._has_several = len(archives) > 1
        self.archives = []
        for archive in archives:
            with about(self._label(archive)):
                self.archives.append(self._overridden(archive, archive.name))
        _check_names(self.archives)
        self.models: list[StoredModel] = []

    @property
    def replica_names(self) -> list[str]:
        return [name for model in self.models for name in model.replicas]

    def findings(self) -> Iterator[Finding]:
        others = 0  # the bytes that the models before this one need
        for archive in self.archives:
            with about(label := self._label(archive)):
                findings = [finding.about(label) for finding in self._findings(archive, others)]
            yield from findings
            if _is_on_cpu(Settings.parse(archive.settings)):
                others += self._replicas * worker_bytes(archive.manifest.footprint, 1)

    def fill(self, folder: Path) -> None:
        self.folder = folder
        self.models = fill_store(folder, self.archives, self._replicas)

    def stage(self, index: int, number: int) -> tuple[Archive, StoredModel]:
        """Check what now lies in an archive's place, and add it to the store under names of its own."""
        archive = self._overridden(Archive(self.archives[index].path), self.archives[index].name)
        findings = list(self._findings(archive))
        # A shorter context would pass at a start, but here it would fail requests that work now.
        if tight := [finding for finding in findings if finding.check == "memory" and finding.level != "ok"]:
            raise NoRoomError(f"{tight[0].message} {tight[0].fix}")
        enforce(findings, lambda warning: None)
        _check_names(together := [*self.archives[:index], archive, *self.archives[index + 1 :]])
        shares = divide(together, self._replicas)[index]
        unpacked = self.folder / f"unpacked-{index}-{number}"
        try:
            return archive, store_one(self.folder, archive, shares, unpacked, prefix=f"n{number}-")
        except BaseException:
            shutil.rmtree(unpacked, ignore_errors=True)
            raise

    def discard(self, model: StoredModel) -> None:
        remove_from_store(self.folder, model)

    def _label(self, archive: Archive) -> str | None:
        return archive.name if self._has_several else None

    def _overridden(self, archive: Archive, name: str) -> Archive:
        served = archive.served_as(name, overrides.from_environment(name, in_worker=False) | self._given)
        return with_loras(served, self._loras) if self._loras and name == self._adapted else served

    def _findings(self, archive: Archive, others: int = 0) -> Iterator[Finding]:
        """The worker checks the rest, and on a GPU the memory too."""
        settings = Settings.parse(archive.settings)
        yield from check_packages(archive.manifest.requirements)
        yield from check_model_files(archive.manifest, archive.files.sizes.get)
        yield from () if archive.files.zipped else check_unaltered(archive.manifest, archive.path)
        if archive.is_stock and archive.handler_file in archive.files.sizes:  # a build has checked any other
            yield from check_handler(archive.files.read(archive.handler_file))
        if _is_on_cpu(settings):
            yield from check_memory(archive.manifest.footprint, settings, self._replicas, others)
            yield from check_threads(settings, self._replicas) if self._replicas > 1 else ()


def _is_on_cpu(settings: Settings) -> bool:
    return settings.device == "cpu" or (settings.device == "auto" and not has_driver())


def _check_names(archives: Sequence[Archive]) -> None:
    names = [name for archive in archives for name in (archive.name, *archive.lora_names)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingsError(f"Each model and adapter needs a name of its own, and two are named {twice[0]}.")
