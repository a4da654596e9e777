"""A model's memory footprint, as an archive's manifest stores it."""

from collections import Counter
from collections.abc import Mapping

from tsllm.runners.base import Footprint
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, RecurrentSpec, SlidingWindowSpec
from tsllm.utils.sizes import format_size

_REQUIRED = ("weight_bytes", "working_bytes", "block_bytes", "block_size", "max_positions")
_OPTIONAL = ("window_block_bytes", "window_blocks", "state_bytes")


def stored_footprint(size: Footprint) -> dict[str, int]:
    """Cache groups that grow alike are added up, which is all that an estimate of memory needs."""
    by_kind = Counter[type]()
    for spec in size.groups:
        by_kind[type(spec)] += spec.block_bytes
    windows = [spec.max_blocks for spec in size.groups if isinstance(spec, SlidingWindowSpec)]
    return {
        "weight_bytes": size.weight_bytes,
        "working_bytes": size.working_bytes,
        "block_bytes": by_kind[CacheSpec],
        "block_size": size.block_size,
        "max_positions": size.max_positions,
        "window_block_bytes": by_kind[SlidingWindowSpec],
        "window_blocks": max(windows, default=0),
        "state_bytes": by_kind[RecurrentSpec],
    }


def read_footprint(stored: Mapping[str, int]) -> Footprint:
    """Raises ValueError, KeyError or TypeError for one that is damaged. Keys of a later tsllm are passed over."""
    values = [*(stored[key] for key in _REQUIRED), *(stored.get(key, 0) for key in _OPTIONAL)]
    if not all(type(number) is int and number >= 0 for number in values):
        raise ValueError("a size is not a whole number")
    weight_bytes, working_bytes, block_bytes, block_size, max_positions, window_bytes, window_blocks, state = values
    groups = [CacheSpec(FULL, block_bytes)]
    if window_blocks:  # the window itself is not stored, and its size in memory does not depend on it
        groups.append(SlidingWindowSpec(WINDOW, window_bytes, window_blocks * block_size, window_blocks))
    if state:
        groups.append(RecurrentSpec(STATE, state))
    size = Footprint(weight_bytes, working_bytes, tuple(groups), block_size, max_positions)
    if not block_size or not size.cache_bytes(1):
        raise ValueError("the cache has no size")
    return size


def describe_caches(size: Footprint, length: int) -> str:
    """What the caches take, for requests of up to `length` tokens."""
    parts, held = [f"KV cache {format_size(size.block_bytes // size.block_size)} a token"], size.blocks_held(length)
    for spec in size.groups[1:]:
        label = "state" if isinstance(spec, RecurrentSpec) else f"{spec.name}s up to"
        parts.append(f"{label} {format_size(held[spec.name] * spec.block_bytes)} a request")
    return ", ".join(parts)
