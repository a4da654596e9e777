"""A model's memory footprint, as an archive's manifest stores it."""

from collections.abc import Mapping
from dataclasses import asdict, fields

from tsllm.runners.base import Footprint
from tsllm.utils.sizes import format_size


def stored_footprint(size: Footprint) -> dict[str, int]:
    return asdict(size)


def read_footprint(stored: Mapping[str, int]) -> Footprint:
    """Raises ValueError, KeyError or TypeError for one that is damaged. Keys of a later tsllm are passed over."""
    values = {field.name: stored[field.name] for field in fields(Footprint) if field.name in stored}
    if not all(type(number) is int and number >= 0 for number in values.values()):
        raise ValueError("a size is not a whole number")
    if not (size := Footprint(**values)).block_size or not size.cache_bytes(1):
        raise ValueError("the cache has no size")
    return size


def describe_caches(size: Footprint, length: int) -> str:
    """What the caches take, for requests of up to `length` tokens."""
    cache = f"KV cache {format_size(size.block_bytes // size.block_size)} a token"
    if size.window_blocks:
        windows = min(size.window_blocks, -(-length // size.block_size)) * size.window_block_bytes
        cache += f", windows up to {format_size(windows)} a request"
    if size.state_bytes:
        cache += f", state {format_size(size.state_bytes)} a request"
    return cache
