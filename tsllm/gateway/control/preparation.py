"""Lays the command line's settings over an archive, and checks it before any worker starts. This reads files."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tsllm.archive import layout, overrides
from tsllm.archive.checks import check_model_files, check_packages, check_threads, check_unaltered
from tsllm.archive.handler_check import check_handler
from tsllm.archive.ordinary import AnyArchive, OrdinaryArchive, open_archive
from tsllm.archive.reader import Archive
from tsllm.gateway.control.given_loras import with_loras
from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.needs import Need, need_of, need_of_ordinary
from tsllm.gateway.control.options import RegistryOptions
from tsllm.protocols.http.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES
from tsllm.settings import Settings
from tsllm.utils.findings import Finding, enforce

# These are for the models of the command line, and mean nothing to an archive that comes later.
STARTUP_KEYS = ("quantization", "lora_modules")
_PLACEMENT_KEYS = ("device", "gpu_memory_utilization", "num_threads", "numa_node")  # which any archive takes


@dataclass(frozen=True)
class Prepared:
    archive: AnyArchive  # with the name and the settings that it is served with
    own_name: str  # the one in its manifest
    given: Mapping[str, Any]  # the settings that came with its registration
    need: Need
    card: dict[str, Any]  # until a worker has given its own
    slots: int  # of each worker
    is_alone: bool  # the only worker that the server will ever have, which needs no share
    is_unchecked_on_gpu: bool = False  # alone on a GPU, so that only its worker looks at the memory
    warnings: tuple[str, ...] = ()

    @property
    def is_stateful(self) -> bool:
        """The requests of a sequence must all reach the worker that has its state, so there can be only one."""
        return self.archive.yaml.get("sequenceBatching") is True


class Preparer:
    """A registration's settings win over those for one model, those for all, the environment and the archive."""

    def __init__(self, options: RegistryOptions, machine: Machine) -> None:
        self._options, self._machine = options, machine
        self._common, self._own = overrides.split(options.settings)
        self.for_startup = {key: self._common.pop(key) for key in STARTUP_KEYS if key in self._common}

    @property
    def names_with_settings(self) -> list[str]:
        return list(self._own)

    def prepare(self, archive: AnyArchive, name: str, given: Mapping[str, Any], *, is_alone: bool = False) -> Prepared:
        if isinstance(archive, OrdinaryArchive):
            return self._prepare_ordinary(archive, name, given)
        own, environment = self._own.get(name, {}), overrides.from_environment(name, in_worker=False)
        values = environment | overrides.for_model(self._common | {"models": {name: own}}, name) | dict(given)
        values |= {key: own[key] for key in ("quantization",) if key in own}
        values.pop("lora_modules", None)
        warnings: list[str] = []
        served = archive.served_as(name, values | overrides.disk_settings(archive.settings, values, warnings.append))
        sources = (environment, given, own)
        loras = [Settings.parse({"lora_modules": each.get("lora_modules")}).lora_modules or {} for each in sources]
        if places := {lora: place for each in loras for lora, place in each.items()}:
            served = with_loras(served, places)
        settings = Settings.parse(served.settings)
        device = settings.wanted_device
        may_use_gpu = device != "cpu" and (device != "auto" or self._machine.has_gpu_driver())
        gpus = self._machine.gpus(device) if may_use_gpu and not is_alone else ()
        enforce(self._findings(served, settings, on_cpu=not may_use_gpu), warnings.append)
        card = {
            "id": name,
            "object": "model",
            "task": served.manifest.task,
            "max_body_bytes": MAX_IMAGE_BODY_BYTES if _may_take_images(served) else MAX_BODY_BYTES,
            "forward_headers": served.handler_file in served.files.sizes,
        }
        slots, need = int(served.yaml.get("batchSize", 1)), need_of(served, gpus)
        return Prepared(
            served, archive.name, given, need, card, slots, is_alone, is_alone and may_use_gpu, tuple(warnings)
        )

    def prepare_again(self, old: Prepared) -> Prepared:
        """What now lies in an archive's place, under the same name and settings."""
        handler = old.given.get("handler") if isinstance(old.archive, OrdinaryArchive) else None
        return self.prepare(open_archive(old.archive.path, handler), old.archive.name, old.given, is_alone=old.is_alone)

    def _prepare_ordinary(self, archive: OrdinaryArchive, name: str, given: Mapping[str, Any]) -> Prepared:
        own = self._own.get(name, {}) | dict(given)
        served = archive.served_as(name, {key: value for key, value in own.items() if key not in _PLACEMENT_KEYS})
        values = overrides.from_environment(name, in_worker=False) | self._common | own
        settings = Settings.parse({key: values.get(key) for key in _PLACEMENT_KEYS})
        on_cpu = settings.device == "cpu" or str(served.yaml.get("deviceType")).lower() == "cpu"
        gpus = () if on_cpu else self._machine.gpus(settings.device)
        if isinstance(indices := served.yaml.get("deviceIds"), list) and settings.device == "auto":
            gpus = tuple(gpu for gpu in gpus if gpu.index in indices) or gpus
        card: dict[str, Any] = {"id": name, "object": "model", "task": "predict", "forward_headers": True}
        card["max_body_bytes"] = MAX_IMAGE_BODY_BYTES
        slots = 2 * batch if type(batch := served.yaml.get("batchSize")) is int and batch > 0 else 2
        return Prepared(
            served, archive.name, given, need_of_ordinary(served, settings, gpus), card, slots, is_alone=False
        )

    def _findings(self, archive: Archive, settings: Settings, *, on_cpu: bool) -> Iterator[Finding]:
        """The worker checks the rest. It runs the installed engine, so the archive's own requirements do not count."""
        yield from _installed_packages(_may_take_images(archive))
        yield from check_model_files(archive.manifest, archive.files.sizes.get)
        yield from () if archive.files.zipped else check_unaltered(archive.manifest, archive.path)
        if archive.is_stock and archive.handler_file in archive.files.sizes:  # a build has checked any other
            yield from check_handler(archive.files.read(archive.handler_file))
        if on_cpu and self._options.replicas > 1:
            yield from check_threads(settings, self._options.replicas)


@functools.cache
def _installed_packages(for_images: bool) -> list[Finding]:
    return list(check_packages([*layout.REQUIREMENTS, *layout.IMAGE_REQUIREMENTS * for_images]))


def _may_take_images(archive: Archive) -> bool:
    if archive.is_stock:
        return any(name.endswith("processor_config.json") for name in archive.files.sizes)
    return any(requirement.startswith("pillow") for requirement in archive.manifest.requirements)
