"""How memory is divided."""

import bisect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tsllm.errors import SettingsError
from tsllm.loading.ledger import reserved_memory
from tsllm.platform.devices import Gpu
from tsllm.runners.base import CacheSizes, Footprint
from tsllm.scheduling.cache_specs import FULL, RecurrentSpec
from tsllm.settings import Settings
from tsllm.utils.sizes import MIB, format_size

if TYPE_CHECKING:
    from tsllm.loading.reservation import Reservation

logger = logging.getLogger(__name__)

_RESERVE = 64 * MIB  # for requests, replies and the interpreter's growth
_LEAST_PREFIX_CACHE = 192 * MIB
_LEAST_SAVED_STATES = 16
_MOST_BLOCKS = (1 << 27) - 1024  # so that every token's place in a cache fits 32 bits
# The CUDA context, libraries' workspaces and graphs. It is an allowance, because what is in use on a GPU that
# several workers share does not show whose it is.
GPU_OTHER_BYTES = 1536 * MIB
_GPU_ADAPTER_BYTES = 384 * MIB  # the part of that allowance which adapters may take while the model serves


@dataclass(frozen=True)
class MemoryPlan:
    """How much of each cache group a worker has."""

    footprint: Footprint
    available_bytes: int
    caches: CacheSizes
    idle: CacheSizes  # how many the prefix cache keeps beyond those in use
    max_model_len: int
    on_gpu: bool = False
    reserved_cache_bytes: int = 0  # on a CPU: at load. The rest is reserved as it is needed, if it is still free.
    reservation: "Reservation | None" = field(default=None, compare=False)

    @property
    def num_blocks(self) -> int:
        return self.caches[FULL]

    @property
    def gpu_adapter_bytes(self) -> int:
        """On a GPU: the room for adapters beyond those that the model started with."""
        size = self.footprint
        planned = size.weight_bytes + size.working_bytes + size.bytes_of(self.caches) + GPU_OTHER_BYTES
        return max(0, self.available_bytes - planned) + _GPU_ADAPTER_BYTES

    def describe(self) -> str:
        size, caches = self.footprint, self.caches
        working, cache = format_size(size.working_bytes), format_size(size.bytes_of(caches))
        if self.on_gpu:
            working = f"other memory {format_size(GPU_OTHER_BYTES)}, peak activations {working}"
        else:
            working = f"working memory {working}"
            cache = f"{format_size(self.reserved_cache_bytes)} reserved, growing to {cache} while memory is free"
        further = (spec.describe(caches[spec.name]) for spec in size.groups[1:])
        groups = ", ".join([f"{caches[FULL]} KV blocks of {size.block_size} tokens", *further])
        longest = size.blocks_held(self.max_model_len)
        fitting = min(caches[name] // count for name, count in longest.items())
        return (
            f"Memory plan: weights {format_size(size.weight_bytes)}, {working}, {groups} ({cache}), "
            f"of {format_size(self.available_bytes)} available; "
            f"{fitting} full-length requests of {self.max_model_len} tokens fit"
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


def fixed_bytes(size: Footprint) -> int:
    """What a worker on a CPU needs before any KV cache."""
    return size.weight_bytes + size.working_bytes + _RESERVE


def no_room_for(size: Footprint, available: int) -> SettingsError:
    reserved = reserved_memory()
    others = f" Models have reserved {format_size(reserved)} more, which the system shows as free." if reserved else ""
    return SettingsError(
        f"The model needs {format_size(fixed_bytes(size))} before any KV cache, and {format_size(available)} is "
        f"available.{others} Quantize it (--quantize int8 or int4), unload another model, or raise the memory limit."
    )


def plan_memory(size: Footprint, settings: Settings, available: int) -> MemoryPlan:
    """The most that the caches may grow to. A Reservation then gives them memory."""
    length = model_length(settings, size.max_positions)
    room, least = available - fixed_bytes(size), size.cache_bytes(1)
    if room < least:
        raise no_room_for(size, available)

    idle_bytes = settings.prefix_cache_bytes
    if idle_bytes is None:
        state_bytes = sum(spec.block_bytes for spec in size.groups if isinstance(spec, RecurrentSpec))
        idle_bytes = max(_LEAST_PREFIX_CACHE, size.weight_bytes // 2, _LEAST_SAVED_STATES * state_bytes)
    if settings.kv_cache_memory_bytes is None:
        # Half, because a cache never gives back what it has touched; more only to fit one request.
        longest = size.cache_bytes(length)
        budget = min(settings.max_num_seqs * longest + idle_bytes, room // 2)
        budget = max(budget, min(longest, room * 9 // 10), least)
    else:
        budget = _asked_bytes(size, settings.kv_cache_memory_bytes, room)
    idle = _filled(size, idle_bytes, CacheSizes(), {})
    caches = _divided(size, budget, length, settings.max_num_seqs, idle)
    return MemoryPlan(size, available, caches, idle, _length(size, settings, caches))


def longest_request(size: Footprint, budget: int, length: int) -> int:
    """The most tokens, up to `length`, whose cache fits the budget."""
    return bisect.bisect_right(range(1, length + 1), budget, key=size.cache_bytes)


def _divided(size: Footprint, budget: int, length: int, sequences: int, idle: CacheSizes) -> CacheSizes:
    """The longest request that fits comes first. No group gets more than all sequences and the prefix cache can use."""
    fitting = longest_request(size, budget, length)
    first = size.blocks_held(fitting)
    if fitting < length:
        return first
    most = {name: sequences * count + idle[name] for name, count in first.items()}
    if size.block_bytes:
        del most[FULL]  # the prefix cache can use any number of these
    return _filled(size, budget, first, most)


def _filled(size: Footprint, budget: int, least: CacheSizes, most: Mapping[str, int]) -> CacheSizes:
    """The groups grown in step until they fill the budget, each as requests of a usual length would fill it."""

    def grown(blocks: int) -> CacheSizes:
        counts = CacheSizes()
        for spec in size.groups:
            wanted = least[spec.name] + spec.blocks_beside(blocks, size.block_size)
            counts[spec.name] = min(wanted, most.get(spec.name, _MOST_BLOCKS), _MOST_BLOCKS)
        return counts

    return grown(bisect.bisect_right(range(1, _MOST_BLOCKS), budget, key=lambda blocks: size.bytes_of(grown(blocks))))


def gpu_budget(gpu: Gpu, settings: Settings, weight_bytes: int) -> int:
    """This worker's share of the GPU, once it is known to be free and to hold the weights."""
    share = settings.gpu_memory_utilization
    budget = int(gpu.total_bytes * share)
    if budget > gpu.free_bytes + GPU_OTHER_BYTES // 2:  # the probe's own context was in use when it looked
        raise SettingsError(
            f"gpu_memory_utilization is {share:g}, which is {format_size(budget)} of the {gpu.name}, and only "
            f"{format_size(gpu.free_bytes)} is free. The fractions of the workers on a GPU must add up to under 1."
        )
    _gpu_room(weight_bytes, 1, budget)
    return budget


def plan_gpu_memory(size: Footprint, settings: Settings, budget: int) -> MemoryPlan:
    """The caches take all that is left."""
    least = size.cache_bytes(1)
    room = least * _gpu_room(size.weight_bytes + size.working_bytes, least, budget)
    if settings.kv_cache_memory_bytes is not None:
        room = _asked_bytes(size, settings.kv_cache_memory_bytes, room)
    length = model_length(settings, size.max_positions)
    idle = _filled(size, room, CacheSizes(), {})
    caches = _divided(size, room, length, settings.max_num_seqs, idle)
    return MemoryPlan(size, budget, caches, caches, _length(size, settings, caches), on_gpu=True)


def _gpu_room(fixed: int, block_bytes: int, budget: int) -> int:
    if (room := (budget - fixed - GPU_OTHER_BYTES) // block_bytes) < 1:
        raise SettingsError(
            f"The model needs {format_size(fixed + GPU_OTHER_BYTES)} before any KV cache, and gpu_memory_utilization "
            f"gives it {format_size(budget)}. Raise that, quantize the model, or set tensor_parallel_size."
        )
    return room


def _asked_bytes(size: Footprint, asked: int, room: int) -> int:
    if not size.cache_bytes(1) <= asked <= room:
        raise SettingsError(
            f"kv_cache_memory_bytes is {asked}, but it must be between one block "
            f"({size.cache_bytes(1)}) and the {format_size(room)} left beside the weights."
        )
    return asked


def _length(size: Footprint, settings: Settings, caches: CacheSizes) -> int:
    length, held = model_length(settings, size.max_positions), caches[FULL] * size.block_size
    if settings.max_model_len and length > held:
        needed = size.cache_bytes(length)
        raise SettingsError(
            f"One request of max_model_len ({length}) needs {format_size(needed)} of KV cache, and there is "
            f"{format_size(size.bytes_of(caches))}. Lower max_model_len to {held}, or give the cache more memory "
            "(kv_cache_memory_bytes)."
        )
    return min(length, held)
