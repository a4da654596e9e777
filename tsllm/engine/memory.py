"""How memory is divided, decided before any weights are read."""

from dataclasses import dataclass

from tsllm.errors import SettingsError
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.sizes import MIB, format_size

_RESERVE = 64 * MIB  # for requests, replies and the interpreter's growth
_LEAST_PREFIX_CACHE = 192 * MIB


@dataclass(frozen=True)
class MemoryPlan:
    footprint: Footprint
    available_bytes: int
    num_blocks: int
    max_idle_blocks: int  # how many the prefix cache keeps beyond those in use
    max_model_len: int

    def describe(self) -> str:
        size, tokens = self.footprint, self.num_blocks * self.footprint.block_size
        return (
            f"Memory plan: weights {format_size(size.weight_bytes)}, working memory {format_size(size.working_bytes)}, "
            f"{self.num_blocks} KV blocks of {size.block_size} tokens "
            f"({format_size(self.num_blocks * size.block_bytes)}, touched only as used), "
            f"of {format_size(self.available_bytes)} available; "
            f"{tokens // self.max_model_len} full-length requests of {self.max_model_len} tokens fit"
        )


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
        blocks = settings.kv_cache_memory_bytes // size.block_bytes
        if not 1 <= blocks <= room:
            raise SettingsError(
                f"kv_cache_memory_bytes is {settings.kv_cache_memory_bytes}, but it must be between one block "
                f"({size.block_bytes}) and the {format_size(room * size.block_bytes)} left beside the weights."
            )

    if blocks < one_request:
        if settings.max_model_len:
            raise SettingsError(
                f"One request of max_model_len ({length}) needs {format_size(one_request * size.block_bytes)} of KV "
                f"cache, and there is {format_size(blocks * size.block_bytes)}. Lower max_model_len to "
                f"{blocks * size.block_size}, or give the cache more memory (kv_cache_memory_bytes)."
            )
        length = blocks * size.block_size
    return MemoryPlan(size, available, blocks, idle_bytes // size.block_bytes, length)
