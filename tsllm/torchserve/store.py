"""A private model store. TorchServe's lock is for each name, so a replica is the archive under another name."""

import itertools
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tsllm.archive import layout
from tsllm.archive.contents import rendezvous_files
from tsllm.archive.reader import Archive
from tsllm.devices import find_gpu
from tsllm.host import available_memory, count_cores, numa_nodes, usable_cores, usable_threads
from tsllm.loading.estimate import worker_bytes
from tsllm.settings import Settings


@dataclass(frozen=True)
class StoredModel:
    name: str
    version: str
    replicas: list[str]  # the names that TorchServe knows
    slots: int  # requests that each takes at once
    unpacked: Path  # its files, unless they are served where they are
    loras: tuple[str, ...] = ()


def fill_store(folder: Path, archives: Sequence[Archive], replicas: int = 1) -> list[StoredModel]:
    shares = divide(archives, replicas)
    return [store_one(folder, archive, shares[i], folder / f"unpacked-{i}") for i, archive in enumerate(archives)]


def store_one(
    folder: Path, archive: Archive, shares: list[dict[str, Any]], unpacked: Path, prefix: str = ""
) -> StoredModel:
    """The archive's files go to `unpacked` once. Each replica is a folder of links to them, with a YAML of its own."""
    source = _private_copy(archive, unpacked)
    names = [f"{prefix}{f'r{number}-' * (len(shares) > 1)}{archive.name}" for number in range(len(shares))]
    slots = int(archive.yaml.get("batchSize", 1))
    for name, share in zip(names, shares, strict=True):
        (replica := folder / "store" / name).mkdir(parents=True)
        for part in source.iterdir():
            if part.name != archive.yaml_file:
                (replica / part.name).symlink_to(part)
        (replica / layout.PIN).symlink_to(archive.manifest.fingerprint)
        own = archive.yaml | share | {"served_model_name": archive.name, "maxRetryTimeoutInSec": 0}
        own["batchSize"] = slots + 1  # so that the watchdog's call never waits for a request to end
        if "torchrun" in own:
            own["torchrun"] = own["torchrun"] | {"rdzv-backend": layout.RENDEZVOUS}
            _add_rendezvous(replica)
        (replica / archive.yaml_file).write_text(yaml.safe_dump(own, sort_keys=False))
    return StoredModel(archive.name, archive.version, names, slots, unpacked, tuple(archive.lora_names))


def _add_rendezvous(replica: Path) -> None:
    """An archive lacks it if it is older, is torch-model-archiver's, or was built for one rank."""
    for name, text in rendezvous_files().items():
        if not (path := replica / name).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)


def remove_from_store(folder: Path, model: StoredModel) -> None:
    for path in (*(folder / "store" / name for name in model.replicas), model.unpacked):
        shutil.rmtree(path, ignore_errors=True)


def _private_copy(archive: Archive, place: Path) -> Path:
    """Hard links keep a folder's files as they are now, whatever is built in its place.

    Where there can be none, as across file systems, the folder itself is served, and a worker refuses a changed one.
    """
    if archive.files.zipped:
        archive.files.unpack(place)
        return place
    try:
        for name in archive.files.sizes:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).hardlink_to((archive.path / name).resolve())
    except OSError:
        shutil.rmtree(place, ignore_errors=True)
        return archive.path.resolve()
    return place


def divide(archives: Sequence[Archive], replicas: int) -> list[list[dict[str, Any]]]:
    """The settings that give each archive's replicas their shares. An archive's own choices stand."""
    shares: list[list[dict[str, Any]]] = [[{} for _ in range(replicas)] for _ in archives]
    if len(archives) * replicas == 1:
        return shares
    on_cpu, on_gpu, next_card = [], [], 0
    for archive, own in zip(archives, shares, strict=True):
        settings = Settings.parse(archive.settings)
        ranks = settings.tensor_parallel_size
        if gpu := find_gpu(settings.wanted_device):
            for share in own:
                cards = [gpu.index] if ":" in settings.device else [(next_card + i) % gpu.count for i in range(ranks)]
                share |= {"device": f"cuda:{cards[0]}"} if ranks == 1 else {"deviceIds": cards}
                on_gpu.append((share, settings, cards))
                next_card += ranks
            continue
        on_cpu += [(share, settings, archive.manifest.footprint) for share in own]
        # Models share all the cores, since an idle one needs none; only one model's replicas divide them.
        cores = usable_threads() if ranks == 1 else usable_cores() // ranks
        nodes = numa_nodes() if ranks == 1 and settings.numa_node is None else {}
        for share, (node, threads) in zip(own, places(replicas, cores, nodes), strict=True):
            share["num_threads"] = settings.num_threads or threads
            share |= {} if node is None else {"numa_node": node}

    tenants = Counter(card for _, _, cards in on_gpu for card in cards)
    for share, settings, cards in on_gpu:
        share["gpu_memory_utilization"] = (
            math.floor(1000 * settings.gpu_memory_utilization / max(map(tenants.__getitem__, cards))) / 1000
        )
    # A cache's untouched pages look free to the next worker, so together they could outgrow the memory.
    room = available_memory() - sum(worker_bytes(size, 0) for _, _, size in on_cpu)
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
