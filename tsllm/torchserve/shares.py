"""How the workers of `tsllm serve` divide the cores, the memory and the GPUs."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tsllm.archive.reader import Archive
from tsllm.errors import about
from tsllm.loading.estimate import worker_bytes
from tsllm.loading.ledger import unreserved_memory
from tsllm.platform.devices import find_gpu
from tsllm.platform.host import count_cores, numa_nodes, usable_cores, usable_threads
from tsllm.settings import Settings


def divide(archives: Sequence[Archive], replicas: int) -> list[list[dict[str, Any]]]:
    """The settings that give each archive's replicas their shares. An archive's own choices stand."""
    shares: list[list[dict[str, Any]]] = [[{} for _ in range(replicas)] for _ in archives]
    if len(archives) * replicas == 1:
        return shares
    on_cpu, on_gpu, next_gpu = [], [], 0
    for archive, own in zip(archives, shares, strict=True):
        settings = Settings.parse(archive.settings)
        ranks = settings.tensor_parallel_size
        with about(archive.name if len(archives) > 1 else None):
            gpu = find_gpu(settings.wanted_device)
        if gpu:
            for share in own:
                indices = [gpu.index] if ":" in settings.device else [(next_gpu + i) % gpu.count for i in range(ranks)]
                share |= {"device": f"cuda:{indices[0]}"} if ranks == 1 else {"deviceIds": indices}
                on_gpu.append((share, settings, indices))
                next_gpu += ranks
            continue
        on_cpu += [(share, settings, archive.manifest.footprint) for share in own]
        # Models share all the cores, since an idle one needs none; only one model's replicas divide them.
        cores = usable_threads() if ranks == 1 else usable_cores() // ranks
        nodes = numa_nodes() if ranks == 1 and settings.numa_node is None else {}
        for share, (node, threads) in zip(own, places(replicas, cores, nodes), strict=True):
            share["num_threads"] = settings.num_threads or threads
            share |= {} if node is None else {"numa_node": node}

    tenants = Counter(index for _, _, indices in on_gpu for index in indices)
    for share, settings, indices in on_gpu:
        share["gpu_memory_utilization"] = (
            math.floor(1000 * settings.gpu_memory_utilization / max(map(tenants.__getitem__, indices))) / 1000
        )
    # So that a busy worker leaves the others their part, and an engine from before reservations keeps to its own.
    room = unreserved_memory() - sum(worker_bytes(size, 0) for _, _, size in on_cpu)
    for share, settings, size in on_cpu:
        if settings.kv_cache_memory_bytes is None:
            share["kv_cache_memory_bytes"] = max(
                size.cache_bytes(1), room * 3 // 4 // len(on_cpu) // settings.tensor_parallel_size
            )
    return shares


def places(replicas: int, cores: int, nodes: dict[int, set[int]]) -> list[tuple[int | None, int]]:
    """Each replica's NUMA node and threads. Fewer replicas than nodes get none, or some nodes would stand idle."""

    def part(total: int, parts: int, number: int) -> int:
        return max(1, total // parts + (number < total % parts))

    if not 1 < len(nodes) <= replicas:
        return [(None, part(cores, replicas, number)) for number in range(replicas)]
    sizes = {node: count_cores(cpus) for node, cpus in nodes.items()}
    allowed = min(1, cores / sum(sizes.values()))  # under a CPU quota
    homes = list(itertools.islice(itertools.cycle(nodes), replicas))
    return [
        (node, part(int(sizes[node] * allowed), homes.count(node), number // len(nodes)))
        for number, node in enumerate(homes)
    ]
