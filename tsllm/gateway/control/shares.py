"""Gives each worker its device and its share of the memory there, by need."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tsllm.errors import RequestError
from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.needs import Need
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.tasks import now
from tsllm.loading.estimate import PROCESS_BYTES
from tsllm.platform.devices import Gpu
from tsllm.utils.sizes import format_size

_MEASURE_SECONDS = 2
_FIX = "Quantize the model, lower max_model_len, kv_cache_memory_bytes or the replicas, or give more memory."


@dataclass(eq=False)
class Share:
    """One replica's part of the machine. It keeps it when its worker is replaced."""

    owner: object  # the same for all replicas of a version
    need: Need
    cache: int = 0
    gpus: tuple[Gpu, ...] = ()
    node: int | None = None
    threads: int = 0  # the most that it uses; 0 on a GPU
    is_loading: bool = True  # for the first time
    is_leaving: bool = False  # its replica is retired
    _measure: Callable[[], int] = int
    _measured: tuple[float, int] | None = None  # when, and how much

    def measure_with(self, measure: Callable[[], int]) -> None:
        self._measure, self._measured = measure, None

    def measure(self) -> int:
        """The host memory that its worker holds. That takes milliseconds to find out, so it is not asked often."""
        if not self._measured or now() > self._measured[0] + _MEASURE_SECONDS:
            self._measured = now(), self._measure()
        return self._measured[1]

    @property
    def nbytes(self) -> int:
        return self.need.fixed + self.cache

    @property
    def most_host_bytes(self) -> int:
        return self.need.ranks * PROCESS_BYTES if self.need.gpus else self.nbytes

    @property
    def sure_host_bytes(self) -> int:
        """What is kept for it. The rest of its cache grows only while memory is free."""
        return min(self.most_host_bytes, self.need.whole)

    @property
    def is_shortened(self) -> bool:
        return self.cache < self.need.whole_cache

    def settings(self) -> dict[str, Any]:
        need, indices = self.need, [gpu.index for gpu in self.gpus]
        if indices:
            place = {"device": f"cuda:{indices[0]}"} if need.ranks == 1 else {"deviceIds": indices}
            fraction = math.floor(1000 * self.nbytes / need.ranks / self.gpus[0].total_bytes + 1e-6) / 1000
            return place | ({} if need.is_ordinary else {"gpu_memory_utilization": max(fraction, 0.001)})
        values: dict[str, Any] = {"num_threads": self.threads} | ({} if self.node is None else {"numa_node": self.node})
        if need.is_ordinary and need.settings.device == "cpu":
            values["device"] = "cpu"
        if not need.is_ordinary and need.settings.kv_cache_memory_bytes is None:
            values["kv_cache_memory_bytes"] = max(-(-self.cache // need.ranks), need.least_cache)
        return values


class NoRoomError(RequestError):
    def __init__(self, message: str, owner: object) -> None:
        super().__init__(f"{message} {_FIX}", status=507, code="no_memory")
        self.owner = owner


@dataclass(frozen=True)
class Wish:
    """Workers that are to start together."""

    workers: Sequence[tuple[object, Need]]  # each with its owner
    later: Sequence[Need] = ()  # of workers that are known to come after them
    replaces: object = None  # the owner whose workers stop once these have loaded


@dataclass(frozen=True)
class Usage:
    """The host's memory at one moment."""

    free: int
    reserved: int
    measured: dict[Share, int] = field(default_factory=dict)


class Shares:
    def __init__(self, machine: Machine, options: RegistryOptions) -> None:
        self._machine, self._limit, self._keeps_spare = machine, options.memory_limit, options.expects_more_models
        self.held: set[Share] = set()

    def usage(self) -> Usage:
        measured = {share: share.measure() for share in self.held}
        return Usage(self._machine.free_memory(), self._machine.reserved_memory(), measured)

    def check(self, wish: Wish, usage: Usage, without: Collection[Share], *, whole: bool) -> None:
        """Raises what `take` would, once these shares have been given back and all others have loaded."""
        self._plan(wish, usage, without, whole=whole, is_settled=True)

    def take(self, wish: Wish, usage: Usage, *, whole: bool) -> list[Share]:
        """Raises NoRoomError. Without `whole`, a model may get a cache that is too small for its whole context."""
        shares = self._plan(wish, usage, (), whole=whole, is_settled=False)
        for owner in dict.fromkeys(share.owner for share in shares):
            self._give_cores([share for share in shares if share.owner is owner and not share.gpus])
        self.held.update(shares)
        return shares

    def excess(self) -> int:
        """How far the workers are over --memory-limit, which they can be once an estimate has been measured."""
        if self._limit is None:
            return 0
        held = [share for share in self.held if not share.is_leaving]
        return max(0, sum(max(share.most_host_bytes, share.measure()) for share in held) - self._limit)

    def refit(self, share: Share) -> None:
        """Before a worker is replaced. Others may have grown into its cache, and it refuses one that is not free."""
        if not share.gpus:
            room = self._host_room(self.usage(), [share], is_settled=True) - share.need.fixed
            share.cache = min(share.cache, max(room, share.need.whole_cache))

    def _plan(
        self, wish: Wish, usage: Usage, without: Collection[Share], *, whole: bool, is_settled: bool
    ) -> list[Share]:
        shares = [Share(owner, need) for owner, need in wish.workers]
        on_cpu, on_gpu = [s for s in shares if not s.need.gpus], [s for s in shares if s.need.gpus]
        room = self._host_room(usage, without, is_settled=is_settled)
        for share in on_gpu:
            if (room := room - share.most_host_bytes) < 0:
                raise NoRoomError("The host's memory has no room for another worker.", share.owner)
        place = f" under the limit of {format_size(self._limit)}" if self._limit else ""
        _check_room(on_cpu, room, place, whole=whole, has_others=bool(self.held.difference(without)))
        later = sum(need.fixed + need.fair_cache for need in wish.later if not need.gpus)
        is_capped = self._keeps_spare or self._limit is not None
        caches = divide_cache([s.need for s in on_cpu], room, later, 0.5 if self._keeps_spare else 0.75, is_capped)
        for share, cache in zip(on_cpu, caches, strict=True):
            share.cache = cache
        self._plan_gpus(on_gpu, wish, [s for s in self.held if s.gpus and s not in without], whole=whole)
        return shares

    def _host_room(self, usage: Usage, without: Collection[Share], *, is_settled: bool) -> int:
        staying = {share: used for share, used in usage.measured.items() if share not in without}
        gone = {share: used for share, used in usage.measured.items() if share in without}
        free = usage.free + sum(gone.values())
        untouched = {share: max(0, share.sure_host_bytes - used) for share, used in usage.measured.items()}
        rooms = [
            # Our workers' reservations are a part of what is kept for them, and must not count twice.
            free + usage.reserved - sum(untouched[share] for share in staying),
            free
            + min(usage.reserved, sum(untouched[s] for s in untouched if s in gone or (is_settled and s.is_loading)))
            - sum(untouched[share] for share in staying if share.is_loading and not is_settled),
        ]
        if self._limit is not None:
            rooms.append(self._limit - sum(max(share.most_host_bytes, used) for share, used in staying.items()))
        return max(0, min(rooms))

    def _plan_gpus(self, new: list[Share], wish: Wish, held: list[Share], *, whole: bool) -> None:
        """The largest gpu_memory_utilization among a GPU's models is the part of it that they divide."""

        def used(gpu: Gpu, shares: Sequence[Share]) -> int:
            return sum(s.nbytes // s.need.ranks for s in shares if gpu.index in _indices(s))

        def room(gpu: Gpu, joining: Share) -> int:
            tenants = [joining, *(s for s in (*held, *new) if gpu.index in _indices(s))]
            pool = int(gpu.total_bytes * max(s.need.settings.gpu_memory_utilization for s in tenants))
            staying = [s for s in held if s.owner is not wish.replaces]
            return max(0, min(pool - used(gpu, staying), gpu.total_bytes - used(gpu, held)))

        for share in new:
            share.cache = share.need.whole_cache
            by_room = sorted(share.need.gpus, key=lambda gpu: used(gpu, new) - room(gpu, share))
            if len(by_room) < share.need.ranks:
                ranks = share.need.ranks
                raise RequestError(f"tensor_parallel_size is {ranks}, and the model may use {len(by_room)} GPUs.")
            share.gpus = tuple(sorted(by_room[: share.need.ranks], key=lambda gpu: gpu.index))
        caches: dict[Share, int] = {}
        for gpu in {gpu.index: gpu for share in new for gpu in share.gpus}.values():
            tenants = [share for share in new if gpu.index in _indices(share)]
            space, others = room(gpu, tenants[0]), used(gpu, held)
            # Alone on a GPU, a worker knows better than this estimate whether it fits.
            if whole or others or len(tenants) > 1:
                _check_room(tenants, space, f" on GPU {gpu.index}", whole=whole, has_others=bool(others), per_rank=True)
            later = sum((need.fixed + need.fair_cache) // len(need.gpus) for need in wish.later if need.gpus)
            needs = [_one_rank(share.need) for share in tenants]
            parts = divide_cache(needs, space, later, 0.5 if self._keeps_spare else 1, self._keeps_spare)
            for share, need, part in zip(tenants, needs, parts, strict=True):
                own = int(gpu.total_bytes * need.settings.gpu_memory_utilization)
                own -= used(gpu, [each for each in held if each.owner is share.owner])
                most = min(space, own // sum(each.owner is share.owner for each in tenants)) - need.fixed
                cache = share.need.ranks * (min(part, most) if need.whole <= space or len(tenants) > 1 else most)
                caches[share] = min(caches.get(share, cache), cache)
        for share, cache in caches.items():
            share.cache = cache

    def _give_cores(self, new: list[Share]) -> None:
        """Fewer replicas than NUMA nodes are not placed, or some nodes would stand idle."""
        if not new:
            return
        need, nodes, threads = new[0].need, self._machine.numa_nodes(), self._machine.threads()
        homes = Counter(share.node for share in self.held if share.owner is new[0].owner)
        is_placed = need.ranks == 1 and None not in homes and 1 < len(nodes) <= len(new) + homes.total()
        for share in new:
            share.node = need.settings.numa_node
            if is_placed and share.node is None:
                share.node = min(nodes, key=homes.__getitem__)
                homes[share.node] += 1
            cores = cores_by_node(nodes, threads).get(-1 if share.node is None else share.node, threads)
            share.threads = need.settings.num_threads or (
                cores if need.ranks == 1 else max(1, self._machine.cores() // need.ranks)
            )


def cores_by_node(nodes: dict[int, int], threads: int) -> dict[int, int]:
    """Under a CPU quota, each node has its part of the threads."""
    return {node: max(1, min(cores, cores * threads // sum(nodes.values()))) for node, cores in nodes.items()}


def divide_cache(needs: Sequence[Need], room: int, later: int, part: float, is_capped: bool) -> list[int]:
    """The cache of each of the workers that share `room`.

    Each first gets one request of its whole context, and then its fair cache. `later` bytes are kept back from the
    rest, and `part` of what then remains is divided in proportion to the caches that they can put to use.
    """

    def raised(caches: list[int], goals: list[int], nbytes: int) -> list[int]:
        missing = sum(goals) - sum(caches)
        nbytes = max(0, min(nbytes, missing))
        return [have + (goal - have) * nbytes // max(1, missing) for have, goal in zip(caches, goals, strict=True)]

    room -= sum(need.fixed for need in needs)
    caches = [need.whole_cache for need in needs]
    if room < sum(caches):
        least = [need.least_cache for need in needs]
        return raised(least, caches, (room - sum(least)) * 9 // 10)
    caches = raised(caches, [need.fair_cache for need in needs], int((room - sum(caches)) * part))
    spare, ample = max(0, int((room - sum(caches) - later) * part)), [need.ample_cache for need in needs]
    if is_capped:
        return raised(caches, ample, spare)
    return [cache + spare * weight // max(1, sum(ample)) for cache, weight in zip(caches, ample, strict=True)]


def _one_rank(need: Need) -> Need:
    sizes = (need.fixed, need.least_cache, need.whole_cache, need.fair_cache, need.ample_cache)
    fixed, least, whole, fair, ample = (size // need.ranks for size in sizes)
    return Need(need.settings, fixed, least, whole, fair, ample)


def _indices(share: Share) -> list[int]:
    return [gpu.index for gpu in share.gpus]


def _check_room(
    shares: Sequence[Share], room: int, place: str, *, whole: bool, has_others: bool, per_rank: bool = False
) -> None:
    """Names the first model that does not fit beside those before it."""
    for owner in dict.fromkeys(share.owner for share in shares):
        needs = [share.need for share in shares if share.owner is owner]
        need, count = _one_rank(needs[0]) if per_rank else needs[0], len(needs)
        if (taken := count * (need.whole if whole else need.least)) > room:
            who = "A worker needs" if count == 1 else f"{count} replicas need"
            cache = f" with one request of {needs[0].context} tokens" * (not needs[0].is_ordinary)
            cache = " with kv_cache_memory_bytes" if need.settings.kv_cache_memory_bytes else cache
            beside = " beside the other models" * has_others
            have = f"{format_size(room)} is available{beside}{place}"
            raise NoRoomError(f"{who} {format_size(count * need.whole)}{cache}, and {have}.", owner)
        room, has_others = room - taken, True
