"""The whole server's load under vLLM's names, as the Gateway API Inference Extension's model server protocol asks.

An endpoint picker reads only one series of each name, so these add up every replica, model and queue.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tsllm.gateway.control.registry import Registry
from tsllm.gateway.worker_figures import WorkerFigures
from tsllm.protocols.worker_events import Sample


@dataclass
class _Cache:
    """The KV caches of one model's replicas together."""

    block_size: int = 0
    tokens: float = 0
    used_tokens: float = 0


def pod_samples(registry: Registry, figures: WorkerFigures) -> Iterator[Sample]:
    running, waiting = 0.0, float(sum(version.num_waiting for version in registry.versions))
    caches: defaultdict[str, _Cache] = defaultdict(_Cache)
    for model, gauges in figures.live_gauges():
        running += gauges.get("tsllm_num_requests_running", 0)
        waiting += gauges.get("tsllm_num_requests_waiting", 0)
        if tokens := gauges.get("tsllm_kv_cache_size_tokens"):
            cache = caches[model]
            cache.block_size = int(gauges["tsllm_kv_cache_block_size_tokens"])
            cache.tokens += tokens
            cache.used_tokens += tokens * gauges["tsllm_kv_cache_usage_perc"]

    labels = {"model_name": next(iter(registry.models)) if len(registry.models) == 1 else "", "engine": "0"}
    yield _gauge("num_requests_running", running, labels)
    yield _gauge("num_requests_waiting", waiting, labels)
    # One model cannot use another's free blocks, so the fullest one counts.
    usage = max((cache.used_tokens / cache.tokens for cache in caches.values()), default=0)
    yield _gauge("kv_cache_usage_perc", usage, labels)

    config = {"block_size": "", "num_gpu_blocks": ""}  # which a picker reads as unknown
    if largest := max(caches.values(), key=lambda cache: cache.tokens, default=None):
        config = {
            "block_size": str(largest.block_size),
            "num_gpu_blocks": str(int(largest.tokens) // largest.block_size),
        }
    yield _gauge("cache_config_info", 1, config | {"engine": "0"})

    # No request makes a server load an adapter that it lacks, so it never has room for more than it has.
    adapters = sorted(name for name, card in registry.cards.items() if "parent" in card)
    loras = {"max_lora": str(len(adapters)), "running_lora_adapters": ",".join(adapters), "waiting_lora_adapters": ""}
    yield _gauge("lora_requests_info", time.time(), loras)


def _gauge(name: str, value: float, labels: dict[str, str]) -> Sample:
    return Sample(f"vllm:{name}", "gauge", f"vllm:{name}", labels, value)
