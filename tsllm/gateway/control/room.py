"""Finds memory for workers that are to start, and unloads models that were loaded on demand to get it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Collection

from tsllm.gateway.control.catalog import Catalog
from tsllm.gateway.control.shares import NoRoomError, Share, Shares, Usage, Wish
from tsllm.gateway.control.tasks import now, until
from tsllm.gateway.control.version import ModelVersion

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # a model is not taken for idle between two requests of one client
_LEAST_TURN_SECONDS = 10.0
_TURN_PER_LOAD = 3  # a busy model stays for this many times as long as it took to load


class Room:
    """Those who want memory get it in order of arrival, so that small models cannot keep a large one out."""

    def __init__(self, shares: Shares, catalog: Catalog, report: Callable[[str], None]) -> None:
        self._shares, self._catalog, self._report = shares, catalog, report
        self._line: deque[object] = deque()

    @property
    def _leaving(self) -> list[Share]:
        return [share for share in self._shares.held if share.is_leaving]

    def check(self, wish: Wish, usage: Usage, *, must_be_whole: bool = False) -> bool:
        """Whether the whole contexts can fit. Raises NoRoomError if no unloading would make room."""
        evictable = [*self._leaving, *(each.share for victim in self._victims(wish) for each in victim.replicas)]
        if self._fits(wish, usage, evictable):
            return True
        self._shares.check(wish, usage, evictable, whole=must_be_whole)
        return False

    async def take(self, wish: Wish, is_wanted: Callable[[], bool], *, must_be_whole: bool = False) -> list[Share]:
        """Returns no shares once they are not wanted any more."""
        self._line.append(place := object())
        try:
            await until(lambda: self._line[0] is place or not is_wanted())
            while is_wanted():
                usage = self._shares.usage()
                with contextlib.suppress(NoRoomError):
                    return self._shares.take(wish, usage, whole=True)
                is_whole, victims = self.check(wish, usage, must_be_whole=must_be_whole), self._victims(wish)
                is_changing = self._leaving or any(share.is_loading for share in self._shares.held)
                if not is_whole and not victims and not is_changing:
                    return self._shares.take(wish, usage, whole=False)
                self._evict(self._fewest(wish, usage, victims) if is_whole else victims)
                await asyncio.sleep(_POLL_SECONDS)
            return []
        finally:
            self._line.remove(place)

    def _victims(self, wish: Wish) -> list[ModelVersion]:
        """The idle ones first, least recently used; then the busy ones, longest loaded."""

        def order(version: ModelVersion) -> tuple[bool, float]:
            return (False, _last_active(version)) if _is_quiet(version) else (True, version.loaded_at)

        spared = {wish.replaces, *(owner for owner, _ in wish.workers)}
        loaded = [each for each in self._catalog.versions if each.replicas and each.is_on_demand]
        return sorted((each for each in loaded if each not in spared), key=order)

    def _fewest(self, wish: Wish, usage: Usage, victims: list[ModelVersion]) -> list[ModelVersion]:
        """Spare each that can be spared, the last in the order first."""
        for victim in victims[::-1]:
            rest = [each for each in victims if each is not victim]
            if self._fits(
                wish, usage, [*self._leaving, *(replica.share for each in rest for replica in each.replicas)]
            ):
                victims = rest
        return victims

    def _evict(self, victims: list[ModelVersion]) -> None:
        """A busy one finishes its running requests. Its waiting ones ask for memory again, behind the others."""
        for victim in victims:
            turn = max(_LEAST_TURN_SECONDS, _TURN_PER_LOAD * victim.load_seconds)
            is_loading = any(replica.share.is_loading for replica in victim.replicas)
            if not is_loading and (_is_quiet(victim) or now() >= victim.loaded_at + turn):
                self._report(f"Unloading {victim.name} {victim.version}, since another model needs its memory.")
                victim.retire(victim.replicas)

    def _fits(self, wish: Wish, usage: Usage, without: Collection[Share]) -> bool:
        with contextlib.suppress(NoRoomError):
            self._shares.check(wish, usage, without, whole=True)
            return True
        return False


def idle_seconds(version: ModelVersion) -> float:
    return 0.0 if version.has_requests or version.is_demanded else now() - _last_active(version)


def _is_quiet(version: ModelVersion) -> bool:
    return idle_seconds(version) >= _QUIET_SECONDS


def _last_active(version: ModelVersion) -> float:
    return max(version.last_used, version.loaded_at)
