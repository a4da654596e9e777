"""One version of a model: its replicas, its adapters, and the queue that gives each request a slot.

Requests wait here and not in the backend, since TorchServe does not notice a waiting client leave.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Literal, Protocol

from tsllm.errors import RequestError
from tsllm.gateway.control.balancer import Balancer
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.preparation import Prepared
from tsllm.gateway.control.replica import Replica, ServedAdapter
from tsllm.gateway.control.tasks import now
from tsllm.gateway.control.waiting import QueueTicket, Waiter, WaitingRoom
from tsllm.gateway.control.worker import StagedArchive
from tsllm.protocols.http.body import MAX_BODY_BYTES

Origin = Literal["command", "api", "store"]


class Surroundings(Protocol):
    """What a version asks of the registry around it."""

    options: RegistryOptions
    is_starting: bool

    def follow(self, version: "ModelVersion", ticket: QueueTicket) -> "ModelVersion":
        """The version that now serves this request. Raises RequestError if there is none."""

    def demand(self, version: "ModelVersion") -> None:
        """Requests wait for a version that loads on demand, and it has no replica."""

    def on_busy_or_idle(self, replica: Replica) -> None: ...

    def on_change(self) -> None:
        """A version's card, adapters or number of replicas has changed."""


class ModelVersion:
    def __init__(
        self, fleet: Surroundings, prepared: Prepared, origin: Origin, workers: int, url: str | None = None
    ) -> None:
        self.prepared, self.origin, self.workers = prepared, origin, workers
        self.archive, self.need, self.card = prepared.archive, prepared.need, prepared.card
        self.name, self.version, self.url = self.archive.name, self.archive.version, url or self.archive.path.name
        self.built_in_adapters = {name: ServedAdapter(name) for name in self.archive.lora_names}
        self.adapters = dict(self.built_in_adapters)
        self.staged: StagedArchive | None = None
        self.retiring: list[Replica] = []  # which finish their requests
        self.changing = asyncio.Lock()  # held while workers start or adapters change; never while requests drain
        self.num_loads = 0  # operations under way that will give it workers
        self.is_demanded = False  # a load on demand is under way
        self.is_established = False  # it has served, so that the server is not ready without it
        self.is_removed = False
        self.candidate: ModelVersion | None = None  # which is loading to take its place
        self.successor: ModelVersion | None = None  # which has taken its place
        self.last_used = self.loaded_at = float("-inf")
        self.load_seconds = 0.0
        self._fleet, self._balancer, self._waiting = fleet, Balancer(), WaitingRoom()

    @property
    def replicas(self) -> list[Replica]:
        return self._balancer.replicas

    @property
    def is_from_startup(self) -> bool:
        return self.origin == "command"

    @property
    def is_on_demand(self) -> bool:
        return self._fleet.options.on_demand and not self.workers

    @property
    def usual_workers(self) -> int:
        """What it gets from the command line, or on demand."""
        return 1 if self.prepared.is_stateful else self._fleet.options.replicas

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_requests(self) -> int:
        """That wait here or are with a worker."""
        return len(self._waiting) + sum(replica.load for replica in (*self.replicas, *self.retiring))

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting) or not all(replica.is_idle for replica in self.replicas)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._balancer.free())

    @property
    def wants_prompt(self) -> bool:
        return len(self.replicas) > 1

    @property
    def is_healthy(self) -> bool:
        return any(replica.takes_requests and not replica.is_silent for replica in self.replicas)

    @property
    def is_ready(self) -> bool:
        return not self._fleet.is_starting and (self.is_healthy or self.is_on_demand)

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        """Its own and its adapters', by name."""
        names = [name for name in self.adapters if self.serves(name)]
        return {self.name: self.card} | {name: self.card | {"id": name, "parent": self.name} for name in names}

    @property
    def max_body_bytes(self) -> int:
        return int(self.card.get("max_body_bytes", MAX_BODY_BYTES))

    @property
    def capacity(self) -> int:
        """The requests that it may hold, running and waiting."""
        count = len(self.replicas) + len(self.retiring)
        return self.prepared.slots * max(count, self.usual_workers) + self._fleet.options.max_waiting

    def serves(self, adapter: str) -> bool:
        return adapter in self.adapters and not self.adapters[adapter].is_leaving

    def check_room(self, client: str = "", priority: int = 0) -> None:
        """Raises what `acquire` would, so that a request can be refused before its body is read."""
        if self._fleet.is_starting or not (self._has_worker or self._expects_worker):
            raise self._not_ready()
        if not (self.workers or self.is_on_demand or self.num_loads):  # it only finishes what it has
            raise self._not_ready()
        if self._is_full and not self._waiting.displaced_by(client, priority):
            raise self._overloaded()

    @contextlib.asynccontextmanager
    async def acquire(self, ticket: QueueTicket) -> AsyncIterator[Replica]:
        """Wait for a slot. If this version is replaced or removed first, the request goes to the one in its place."""
        version = self
        if self.is_removed or (ticket.adapter and not self.serves(ticket.adapter)):
            version = self._fleet.follow(self, ticket)
        version.check_room(ticket.client, ticket.priority)
        while True:
            adapter = version.adapters[ticket.adapter] if ticket.adapter else None
            if adapter:
                adapter.num_requests += 1
            try:
                if replica := version._take_slot(ticket) or await version._wait(ticket):
                    try:
                        yield replica
                    finally:
                        version._release(replica)
                    return
            finally:
                if adapter:
                    adapter.num_requests -= 1
            version = self._fleet.follow(version, ticket)

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator["ModelVersion"]:
        """This version with its lock held, or the one that has replaced it meanwhile."""
        version = self
        while True:
            async with version.changing:
                if not version.is_removed:
                    yield version
                    return
            if not version.successor:
                raise version.gone()
            version = version.successor

    def expect_workers_from(self, task: "asyncio.Task[None]") -> None:
        """Until that ends, requests that find no worker wait for one."""

        def on_end(task: object) -> None:
            self.num_loads -= 1
            self.refresh()

        self.num_loads += 1
        task.add_done_callback(on_end)

    def gone(self) -> RequestError:
        message = f"{self.name} {self.version} was unregistered meanwhile."
        return RequestError(message, status=404, code="model_not_found")

    def refresh(self) -> None:
        """After any change: give waiting requests the slots that are free, or tell them that none will come."""
        while self._waiting and (free := self._balancer.free()):
            if not (waiter := self._waiting.pop()).turn.done():
                waiter.turn.set_result(self._occupy(free, waiter.ticket))
        if not self._waiting or self._has_worker:
            return
        if not self._expects_worker:
            self.refuse_waiting(self._not_ready())
        elif self.is_on_demand and not self.replicas and not self.is_demanded:
            self._fleet.demand(self)

    def refuse_waiting(self, error: RequestError) -> None:
        for waiter in self._waiting:
            self._waiting.discard(waiter)
            if not waiter.turn.done():
                waiter.turn.set_exception(RequestError(str(error), error.param, status=error.status, code=error.code))

    def withdraw(self, error: RequestError) -> None:
        """It has left the catalog. Waiting requests go to its successor, or finish here, or else get the error."""
        self.is_removed = True
        for waiter in self._waiting:
            with contextlib.suppress(RequestError):
                if self._fleet.follow(self, waiter.ticket).is_ready or not self._has_worker:
                    self._send_on(waiter)
        if not self._has_worker:
            self.refuse_waiting(error)

    def drop_adapter(self, name: str) -> None:
        """For one that no worker has loaded. Requests that wait for it look for it again, and so get 404."""
        del self.adapters[name]
        self._fleet.on_change()
        for waiter in self._waiting:
            if waiter.ticket.adapter == name:
                self._send_on(waiter)

    def retire(self, replicas: list[Replica]) -> None:
        """They get no more requests, and end when they have finished those that they have."""
        for replica in [replica for replica in replicas if replica in self.replicas]:
            self._balancer.remove(replica)
            self.retiring.append(replica)
            replica.share.is_leaving = True
            replica.retired.set()
        self.refresh()

    @property
    def _has_worker(self) -> bool:
        return any(replica.takes_requests for replica in self.replicas)

    @property
    def _expects_worker(self) -> bool:
        return not self.is_removed and (self.is_on_demand or self.num_loads > 0)

    @property
    def _is_full(self) -> bool:
        """While it loads, those wait too that will have a slot at once."""
        room = self._fleet.options.max_waiting
        if len(self._waiting) < room:
            return False
        return not self.has_free_slot if self._has_worker else len(self._waiting) >= room + self.prepared.slots

    def _take_slot(self, ticket: QueueTicket) -> Replica | None:
        free = [] if self._waiting else self._balancer.free()
        return self._occupy(free, ticket) if free else None

    async def _wait(self, ticket: QueueTicket) -> Replica | None:
        if self._is_full and (displaced := self._waiting.displaced_by(ticket.client, ticket.priority)):
            self._waiting.discard(displaced)
            if not displaced.turn.done():
                displaced.turn.set_exception(self._overloaded())
        waiter = self._waiting.add(ticket)
        try:
            self.refresh()
            return await waiter.turn
        except asyncio.CancelledError:  # perhaps just as its turn came
            turn = waiter.turn
            if turn.done() and not turn.cancelled() and not turn.exception() and (replica := turn.result()):
                self._release(replica)
            raise
        finally:
            self._waiting.discard(waiter)

    def _send_on(self, waiter: Waiter) -> None:
        self._waiting.discard(waiter)
        if not waiter.turn.done():
            waiter.turn.set_result(None)

    def _occupy(self, free: list[Replica], ticket: QueueTicket) -> Replica:
        replica = self._balancer.choose(free, ticket)
        replica.load += 1
        if replica.load == 1 or replica.threads is None:
            self._fleet.on_busy_or_idle(replica)
        return replica

    def _release(self, replica: Replica) -> None:
        replica.load -= 1
        self.last_used = replica.last_used = now()
        if self._waiting:
            self.refresh()
        if not replica.load:
            self._fleet.on_busy_or_idle(replica)

    def _not_ready(self) -> RequestError:
        message = "The model has no ready worker: it is loading or restarting."
        if not self.workers and not self.is_on_demand:
            message = f"{self.name} has no workers. Scale it up with the management API."
        return RequestError(message, status=503, code="not_ready")

    def _overloaded(self) -> RequestError:
        message = f"The model is busy, with {len(self._waiting)} requests waiting. Try again shortly."
        return RequestError(message, status=429, code="overloaded")
