"""The memory of a whole worker on a CPU, from its model's footprint."""

from tsllm.loading.memory import model_length
from tsllm.runners.base import Footprint
from tsllm.settings import Settings

PROCESS_BYTES = 600_000_000  # a worker's interpreter and libraries


def worker_bytes(size: Footprint, tokens: int) -> int:
    """A worker with one request of this many tokens."""
    return PROCESS_BYTES + size.weight_bytes + size.working_bytes + size.cache_bytes(tokens)


def full_length_bytes(size: Footprint, settings: Settings) -> int:
    """A worker with one request of the greatest length."""
    return worker_bytes(size, model_length(settings, size.max_positions))
