"""A CPU worker reserves memory before it touches it, so that no two workers count on the same bytes.

It reserves its weights, its working memory and the start of its KV cache at load, and the rest of the cache as requests
need it. A cache that is only planned thus leaves room for models that load later.
"""

import functools
import gc
import math
import random
import threading
import time
import weakref
from dataclasses import replace

from tsllm.errors import SettingsError
from tsllm.loading.ledger import Claim, unreserved_memory
from tsllm.loading.memory import MemoryPlan, fixed_bytes, longest_request, no_room_for
from tsllm.platform import memory
from tsllm.runners.base import CacheSizes, Footprint
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_groups import CacheGroup
from tsllm.settings import Settings
from tsllm.utils.sizes import MIB, format_size

_FIRST_SHARE = 8  # without max_model_len, the cache starts with at most an eighth of what the weights leave
_SPARE_SHARE = 20  # and leaves a twentieth of that to the rest of the host
_GROWTH_BYTES = 32 * MIB
_REFRESH_SECONDS = 0.25
_ATTEMPTS = 6  # at load, where two workers may each withdraw for the other
_BACKOFF_SECONDS = 0.05


class Reservation:
    """Making one reserves a model's weights and working memory, or raises SettingsError. It lasts while it is held."""

    def __init__(self, size: Footprint) -> None:
        self._claim, self._lock = Claim(), threading.Lock()
        self._size, self._fixed, self._resident = size, fixed_bytes(size), memory.resident_bytes()
        self._first, self._ranks, self._spare = CacheSizes(), 1, 0
        self._groups: list[tuple[weakref.ref[CacheGroup], int]] = []  # each with the bytes of one block
        self._refused_bytes = math.inf  # the least that was refused since the last refresh
        ended = threading.Event()
        weakref.finalize(self, _end, self._claim, ended)
        if not self._insist(self._fixed):
            raise no_room_for(size, unreserved_memory())
        threading.Thread(target=_refresh, args=(weakref.ref(self), ended), name="tsllm-memory", daemon=True).start()

    @property
    def available_bytes(self) -> int:
        """What a plan may divide: this reservation, and what nobody has."""
        return self._fixed + unreserved_memory()

    def cover(self, plan: MemoryPlan, settings: Settings, ranks: int = 1) -> MemoryPlan:
        """Reserve the start of the plan's cache: one request of max_model_len, or less if that was not asked for.

        Rank 0 schedules, so it reserves the caches of all `ranks`. The others give 0.
        """
        size = plan.footprint
        room = plan.available_bytes - fixed_bytes(size)
        first = size.blocks_held(plan.max_model_len)
        if not settings.max_model_len:
            first = size.blocks_held(max(1, longest_request(size, room // _FIRST_SHARE, plan.max_model_len)))
        with self._lock:
            more = fixed_bytes(size) - self._fixed + ranks * size.bytes_of(first)
            if not self._insist(max(0, more)):
                raise SettingsError(
                    f"The KV cache needs {format_size(more)} at the start, and other workers have left "
                    f"{format_size(unreserved_memory())}. Lower max_model_len, unload a model, or give more memory."
                )
            self._size, self._fixed, self._first, self._ranks = size, fixed_bytes(size), first, ranks
            self._spare = min(room // _SPARE_SHARE, (room - size.bytes_of(plan.caches)) // 2)
        return replace(plan, reserved_cache_bytes=size.bytes_of(first), reservation=self)

    def govern(self, pool: BlockManager) -> None:
        """Once the weights are loaded, have the pool ask before it touches a block that is not reserved."""
        # It lasts as long as the pool. The groups last longer, in a cycle with the prefix tree, so they hold it weakly.
        weakref.finalize(pool, lambda reservation: None, self)
        own = weakref.proxy(self)
        with self._lock:
            self._fixed, self._resident = self._fixed - self._size.weight_bytes, memory.resident_bytes()
            for group in pool.groups.values():
                if block_bytes := group.block_bytes:
                    group.num_reserved = self._first[group.name]
                    group.reserve = functools.partial(Reservation._grow, own, weakref.proxy(group), block_bytes)
                    self._groups.append((weakref.ref(group), block_bytes))

    def release_working_memory(self) -> None:
        """For a model outside a server. A program may hold many idle ones, which must not keep workers out."""
        self._fixed = 0
        self.refresh()

    def count_weights(self, nbytes: int) -> None:
        """Note an adapter's memory, or with a negative size its release, so that it is not taken for working memory."""
        with self._lock:
            self._resident += nbytes

    def refresh(self) -> None:
        """Take what has been touched out of the claim, since the kernel counts that now."""
        with self._lock:
            groups = [(group, block_bytes) for held, block_bytes in self._groups if (group := held())]
            touched = sum(group.num_touched * block_bytes for group, block_bytes in groups)
            reserved = sum(group.num_reserved * block_bytes for group, block_bytes in groups)
            untouched = (reserved or self._size.bytes_of(self._first)) - touched
            grown = max(0, memory.resident_bytes() - self._resident)
            self._claim.set(self._ranks * untouched + max(0, self._fixed + touched - grown))
            self._refused_bytes = math.inf

    def _grow(self, group: CacheGroup, block_bytes: int, count: int) -> bool:
        most, each = group.num_blocks - group.num_reserved, self._ranks * block_bytes
        if count > most or count * each >= self._refused_bytes:
            return False
        self.refresh()
        with self._lock:
            for blocks in (min(max(count, _GROWTH_BYTES // block_bytes), most), count):
                if self._claim.add(blocks * each, self._spare):
                    group.num_reserved += blocks
                    return True
            self._refused_bytes = count * each
        return False

    def _insist(self, nbytes: int) -> bool:
        for attempt in range(_ATTEMPTS):
            if self._claim.add(nbytes):
                return True
            if attempt == _ATTEMPTS - 2:
                gc.collect()  # a model that this process has closed may still hold its memory
            time.sleep(random.SystemRandom().uniform(0, _BACKOFF_SECONDS))
        return False


def _refresh(held: "weakref.ref[Reservation]", ended: threading.Event) -> None:
    while not ended.wait(_REFRESH_SECONDS):
        if reservation := held():
            reservation.refresh()
        del reservation


def _end(claim: Claim, ended: threading.Event) -> None:
    ended.set()
    claim.close()
