"""Gives an engine its prefixes on disk, if the settings ask for that."""

import hashlib
import logging
from collections.abc import Callable

from tsllm.disk_cache.folder import Folder
from tsllm.disk_cache.identity import model_identity
from tsllm.disk_cache.tier import DiskTier
from tsllm.disk_cache.transfers import Transfers
from tsllm.engine.engine import Engine
from tsllm.errors import SettingsError
from tsllm.loading.backends.base import Backend
from tsllm.loading.backends.cpu import CpuBackend
from tsllm.platform.devices import Gpu
from tsllm.runners.cpu.runner import CpuRunner
from tsllm.settings import Settings
from tsllm.utils.sizes import MIB, format_size

logger = logging.getLogger(__name__)

DEFAULT_BYTES = 10 * 1024 * MIB


def open_folder(settings: Settings, task: str, gpu: Gpu | None, why_not_native: str | None) -> Folder | None:
    """Before the weights are read. One setting may serve a fleet, so a model that keeps no prefixes just has none."""
    if not settings.prefix_cache_dir or settings.prefix_cache_dir_bytes == 0:
        return None
    if task != "generate" or not settings.enable_prefix_caching:
        reason = "enable_prefix_caching is false" if task == "generate" else "this model does not generate text"
        logger.info("prefix_cache_dir is not used, because %s", reason)
        return None
    needs = "prefix_cache_dir needs the native runner on a CPU"
    advice = "Leave it out, or set prefix_cache_dir_bytes to 0 for this model."
    if gpu:
        raise SettingsError(f"{needs}, and this model would run on the {gpu.name}. {advice}")
    if why_not_native or settings.runner == "reference":
        reason = str(why_not_native) if settings.runner == "auto" else f"runner is {settings.runner}"
        raise SettingsError(f"{needs}, which this model does not get: {reason.rstrip('.')}. {advice}")
    return Folder(settings.prefix_cache_dir)


def attach_disk_cache(engine: Engine, backend: Backend, folder: Folder) -> Transfers:
    runner, settings, manager = engine.runner, backend.settings, engine.scheduler.block_manager
    assert isinstance(runner, CpuRunner)
    assert isinstance(backend, CpuBackend)
    memory = {group: arrays for group, arrays in runner.cache_memory().items() if arrays}
    facts = {
        "config": backend.checkpoint.config,
        "ropes": backend.weights.description.ropes,
        "dtype": settings.dtype,
        "kv_format": runner.kv_format,
        "instruction_set": runner.runtime.instruction_set,
        "block_bytes": {group: [each.shape[1] for each in arrays] for group, arrays in memory.items()},
    }
    model, adapters = model_identity(backend.weights, facts), runner.adapters.loaded

    def identity_of(number: int) -> Callable[[], bytes]:
        adapter = adapters[number] if number else None  # now, since a later adapter may get the same number
        return lambda: hashlib.sha256(model + adapter.digest).digest() if adapter else model

    limit = settings.prefix_cache_dir_bytes or DEFAULT_BYTES
    transfers = Transfers(folder, limit, memory)
    engine.scheduler.tier = DiskTier(manager, transfers, identity_of)
    token_bytes = sum(group.block_bytes for group in manager.groups.values() if group is not manager.states)
    room = (
        f", which is about {limit * manager.block_size // token_bytes:,} of this model's tokens" if token_bytes else ""
    )
    logger.info("Prefixes are kept in %s, up to %s%s", folder.path, format_size(limit), room)
    return transfers
