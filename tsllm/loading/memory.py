"""How memory is divided."""

import logging
from dataclasses import dataclass

from tsllm.devices import Gpu
from tsllm.errors import SettingsError
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.sizes import MIB, format_size

logger = logging.getLogger(__name__)

_RESERVE = 64 * MIB  # for requests, replies and the interpreter's growth
_LEAST_PREFIX_CACHE = 192 * MIB
# The CUDA context, libraries' workspaces and graphs. It is an allowance, because what is in use on a card that
# several workers share does not show whose it is.
GPU_OTHER_BYTES = 1536 * MIB


@dataclass(frozen=True)
class MemoryPlan:
    footprint: Footprint
    available_bytes: int
    num_blocks: int
    max_idle_blocks: int  # how many the prefix cache keeps beyond those in use
    max_model_len: int
    on_gpu: bool = False

    def describe(self) -> str:
        size, tokens = self.footprint, self.num_blocks * self.footprint.block_size
        working, cache = format_size(size.working_bytes), format_size(self.num_blocks * size.block_bytes)
        if self.on_gpu:
            working = f"other memory {format_size(GPU_OTHER_BYTES)}, peak activations {working}"
        else:
            working, cache = f"working memory {working}", f"{cache}, touched only as used"
        return (
            f"Memory plan: weights {format_size(size.weight_bytes)}, {working}, "
            f"{self.num_blocks} KV blocks of {size.block_size} tokens ({cache}), "
            f"of {format_size(self.available_bytes)} available; "
            f"{tokens // self.max_model_len} full-length requests of {self.max_model_len} tokens fit"
        )


def log_plan(plan: MemoryPlan, settings: Settings) -> None:
    logger.info("%s", plan.describe())
    if not settings.max_model_len and plan.max_model_len < plan.footprint.max_positions:
        message = "max_model_len is %d, not the model's %d, because the KV cache holds no more"
        logger.warning(message, plan.max_model_len, plan.footprint.max_positions)


def model_length(settings: Settings, max_positions: int) -> int:
    length = settings.max_model_len or max_positions
    if length > max_positions:
        raise SettingsError(f"max_model_len is {length}, but this model has only {max_positions} positions.")
    return length


def plan_memory(size: Footprint, settings: Settings, available: int) -> MemoryPlan:
    length = model_length(settings, size.max_positions)
    fixed = size.weight_bytes + size.working_bytes + _RESERVE
    room = (available - fixed) // size.block_bytes
    if room < 1:
        raise SettingsError(
            f"The model needs {format_size(fixed)} before any KV cache, and {format_size(available)} is available. "
            "Quantize it (--quantize int8 or int4), or raise the memory limit."
        )

    one_request = -(-length // size.block_size)
    idle_bytes = settings.prefix_cache_bytes
    if idle_bytes is None:
        idle_bytes = max(_LEAST_PREFIX_CACHE, size.weight_bytes // 2)
    if settings.kv_cache_memory_bytes is None:
        # Half, because other workers count the same untouched memory; more only to fit one request.
        blocks = min(settings.max_num_seqs * one_request + idle_bytes // size.block_bytes, room // 2)
        blocks = max(blocks, min(one_request, room * 9 // 10), 1)
    else:
        blocks = _asked_blocks(size, settings.kv_cache_memory_bytes, room)
    return MemoryPlan(size, available, blocks, idle_bytes // size.block_bytes, _length(size, settings, blocks))


def gpu_budget(gpu: Gpu, settings: Settings, weight_bytes: int) -> int:
    """This worker's share of the card, once it is known to be free and to hold the weights."""
    share = settings.gpu_memory_utilization
    budget = int(gpu.total_bytes * share)
    if budget > gpu.free_bytes + GPU_OTHER_BYTES // 2:  # the probe's own context was in use when it looked
        raise SettingsError(
            f"gpu_memory_utilization is {share:g}, which is {format_size(budget)} of the {gpu.name}, and only "
            f"{format_size(gpu.free_bytes)} is free. The fractions of the workers on a card must add up to under 1."
        )
    _gpu_room(weight_bytes, 1, budget)
    return budget


def plan_gpu_memory(size: Footprint, settings: Settings, budget: int) -> MemoryPlan:
    """The cache takes all that is left."""
    blocks = _gpu_room(size.weight_bytes + size.working_bytes, size.block_bytes, budget)
    if settings.kv_cache_memory_bytes is not None:
        blocks = _asked_blocks(size, settings.kv_cache_memory_bytes, blocks)
    blocks = min(blocks, (1 << 31) // size.block_size - 1024)  # block ids are 32 bits
    return MemoryPlan(size, budget, blocks, blocks, _length(size, settings, blocks), on_gpu=True)


def _gpu_room(fixed: int, block_bytes: int, budget: int) -> int:
    if (room := (budget - fixed - GPU_OTHER_BYTES) // block_bytes) < 1:
        raise SettingsError(
            f"The model needs {format_size(fixed + GPU_OTHER_BYTES)} before any KV cache, and gpu_memory_utilization "
            f"gives it {format_size(budget)}. Raise that, quantize the model, or set tensor_parallel_size."
        )
    return room


def _asked_blocks(size: Footprint, asked: int, room: int) -> int:
    if not 1 <= asked // size.block_bytes <= room:
        raise SettingsError(
            f"kv_cache_memory_bytes is {asked}, but it must be between one block "
            f"({size.block_bytes}) and the {format_size(room * size.block_bytes)} left beside the weights."
        )
    return asked // size.block_bytes


def _length(size: Footprint, settings: Settings, blocks: int) -> int:
    length, held = model_length(settings, size.max_positions), blocks * size.block_size
    if settings.max_model_len and length > held:
        needed = -(-length // size.block_size) * size.block_bytes
        raise SettingsError(
            f"One request of max_model_len ({length}) needs {format_size(needed)} of KV cache, and there is "
            f"{format_size(blocks * size.block_bytes)}. Lower max_model_len to {held}, or give the cache more memory "
            "(kv_cache_memory_bytes)."
        )
    return min(length, held)
