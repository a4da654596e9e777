"""Finds memory for workers that are to start, and unloads models that were loaded on demand to get it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import cast

from tsllm.gateway.control.shares import NoRoomError, Share, Shares, Usage, Wish
from tsllm.gateway.control.tasks import now, until
from tsllm.gateway.control.version import ModelVersion

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # a model is not taken for idle between two requests of one client
_LEAST_TURN_SECONDS = 10.0
_TURN_PER_LOAD = 3  # a busy model stays for this many times as long as it took to load


Victims = dict[ModelVersion, list[Share]]  # versions that are loaded on demand


class Room:
    """Those who want memory get it in order of arrival, so that small models cannot keep a large one out."""

    def __init__(self, shares: Shares, report: Callable[[str], None]) -> None:
        self._shares, self._report = shares, report
        self._line: deque[object] = deque()

    def check(self, wish: Wish, usage: Usage, *, must_be_whole: bool = False) -> bool:
        """Whether the whole contexts can fit. Raises NoRoomError if no unloading would make room."""
        if self._fits(wish, usage, victims := self._victims(wish)):
            return True
        self._shares.check(wish, usage, self._freed_by(victims), whole=must_be_whole)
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
                is_changing = any(share.is_loading or share.is_leaving for share in self._shares.held)
                if not is_whole and not victims and not is_changing:
                    return self._shares.take(wish, usage, whole=False)
                self._evict(self._fewest(wish, usage, victims) if is_whole else victims)
                await asyncio.sleep(_POLL_SECONDS)
            return []
        finally:
            self._line.remove(place)

    def _victims(self, wish: Wish) -> Victims:
        """The idle ones first, least recently used; then the busy ones, longest loaded; then those that load."""

        def order(version: ModelVersion) -> tuple[int, float, str]:
            if any(share.is_loading for share in found[version]):
                return 2, 0, version.name
            return (
                (0, _last_active(version), version.name) if _is_quiet(version) else (1, version.loaded_at, version.name)
            )

        found: Victims = {}
        spared = {wish.replaces, *(owner for owner, _ in wish.workers)}
        for share in self._shares.held:
            owner = cast(ModelVersion, share.owner)
            if owner.is_on_demand and owner not in spared and not share.is_leaving:
                found.setdefault(owner, []).append(share)
        return {version: found[version] for version in sorted(found, key=order)}

    def _fewest(self, wish: Wish, usage: Usage, victims: Victims) -> Victims:
        """Spare each that can be spared, the last in the order first."""
        for victim in reversed(victims):
            if self._fits(wish, usage, rest := {each: own for each, own in victims.items() if each is not victim}):
                victims = rest
        return victims

    def _evict(self, victims: Victims) -> None:
        """A busy one finishes its running requests. Its waiting ones ask for memory again, behind the others."""
        for victim, shares in victims.items():
            has_had_turn = now() >= victim.loaded_at + max(_LEAST_TURN_SECONDS, _TURN_PER_LOAD * victim.load_seconds)
            if not any(share.is_loading for share in shares) and (_is_quiet(victim) or has_had_turn):
                self._report(f"Unloading {victim.name} {victim.version}, since another model needs its memory.")
                victim.retire(victim.replicas)

    def _freed_by(self, victims: Victims) -> set[Share]:
        """With the shares of the replicas that are already retired."""
        return {share for share in self._shares.held if share.is_leaving}.union(*victims.values())

    def _fits(self, wish: Wish, usage: Usage, victims: Victims) -> bool:
        with contextlib.suppress(NoRoomError):
            self._shares.check(wish, usage, self._freed_by(victims), whole=True)
            return True
        return False


def idle_seconds(version: ModelVersion) -> float:
    return 0.0 if version.has_requests or version.is_demanded else now() - _last_active(version)


def _is_quiet(version: ModelVersion) -> bool:
    return idle_seconds(version) >= _QUIET_SECONDS


def _last_active(version: ModelVersion) -> float:
    return max(version.last_used, version.loaded_at)
