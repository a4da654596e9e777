"""Gives each request of a model a slot on a replica.

Requests wait here and not in TorchServe, which does not notice a waiting client leave.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tsllm.errors import RequestError

_PREFIX_LENGTHS = (16384, 4096, 1024, 256, 64)  # in characters, longest first
_REMEMBERED_PREFIXES = 20_000
_MOST_EXTRA_LOAD = 4  # requests, that a cached prefix is worth


@dataclass(eq=False)
class Replica:
    name: str
    version: str = ""
    ready: bool = False
    load: int = 0
    is_late: bool = False  # in answering the watchdog
    is_silent: bool = False  # so late that it is taken for stuck, though its worker is busy and may yet answer
    is_leaving: bool = False  # its worker is about to be replaced

    @property
    def takes_requests(self) -> bool:
        return self.ready and not self.is_leaving


class Balancer:
    def __init__(self, names: list[str], slots: int, max_waiting: int, version: str = "") -> None:
        self.replicas = [Replica(name, version) for name in names]
        self._retired: list[Replica] = []
        self._slots, self._max_waiting = slots, max_waiting
        self._waiting: OrderedDict[asyncio.Future[Replica], list[int]] = OrderedDict()
        self._holders: OrderedDict[int, Replica] = OrderedDict()  # by the hash of a prefix

    @property
    def ready(self) -> bool:
        return any(replica.takes_requests for replica in self.replicas)

    @property
    def is_healthy(self) -> bool:
        return any(replica.takes_requests and not replica.is_silent for replica in self.replicas)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def watched(self) -> list[Replica]:
        """The replicas, and replaced ones that are still finishing requests."""
        self._retired = [replica for replica in self._retired if replica.load]
        return self.replicas + self._retired

    def set_ready(self, names: set[str]) -> None:
        for replica in self.watched:
            replica.ready = replica.name in names
            replica.is_leaving &= replica.ready
        self.admit()

    def stop_using(self, name: str) -> None:
        for replica in self.watched:
            replica.is_leaving |= replica.name == name and replica.ready
        self.admit()

    def replace(self, names: list[str], slots: int, version: str) -> list[Replica]:
        """Give all later requests to these replicas, which are ready. Return the old ones, with their load."""
        old, self.replicas = self.replicas, [Replica(name, version, ready=True) for name in names]
        self._retired += old
        self._slots = slots
        self._holders.clear()
        self.admit()
        return old

    def check_room(self) -> None:
        """Raises what `slot` would, so that a request can be refused before its body is read."""
        if not self.ready:
            raise _not_ready()
        if len(self._waiting) >= self._max_waiting and not self._open():
            raise RequestError(
                f"The model is busy, with {len(self._waiting)} requests waiting. Try again shortly.",
                status=429,
                code="overloaded",
            )

    @contextlib.asynccontextmanager
    async def slot(self, prompt: str) -> AsyncIterator[Replica]:
        self.check_room()
        turn: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = [hash(prompt[:length]) for length in _PREFIX_LENGTHS if len(prompt) >= length]
        try:
            self.admit()
            yield await turn
        finally:  # also when it is cancelled just as its turn comes
            self._waiting.pop(turn, None)
            if turn.done() and not turn.cancelled() and not turn.exception():
                turn.result().load -= 1
                self.admit()

    def _open(self) -> list[Replica]:
        ready = [replica for replica in self.replicas if replica.takes_requests]
        prompt = [replica for replica in ready if not replica.is_late] or ready
        return [replica for replica in prompt if replica.load < self._slots]

    def admit(self) -> None:
        """Give waiting requests the slots that are free."""
        while self._waiting and ((free := self._open()) or not self.ready):
            turn, prefixes = self._waiting.popitem(last=False)
            if turn.done():
                continue
            if free:
                turn.set_result(self._choose(free, prefixes))
            else:
                turn.set_exception(_not_ready())

    def _choose(self, free: list[Replica], prefixes: list[int]) -> Replica:
        chosen = min(free, key=lambda replica: replica.load)
        if len(self.replicas) > 1:
            for index, prefix in enumerate(prefixes):
                # A longer prefix is worth more: a short one, which all requests may share, only breaks a tie.
                worth = min(len(prefixes) - index - 1, _MOST_EXTRA_LOAD)
                if (holder := self._holders.get(prefix)) in free and holder and holder.load <= chosen.load + worth:
                    chosen = holder
                    break
            for prefix in prefixes:
                self._holders[prefix] = chosen
                self._holders.move_to_end(prefix)
            while len(self._holders) > _REMEMBERED_PREFIXES:
                self._holders.popitem(last=False)
        chosen.load += 1
        return chosen


def _not_ready() -> RequestError:
    return RequestError("The model has no ready worker: it is loading or restarting.", status=503, code="not_ready")
