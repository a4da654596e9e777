"""What the parts of the registry share: the catalog, the machine's shares, the saved state and the listeners."""

import functools
from collections.abc import Callable

from tsllm.gateway.control.catalog import Catalog
from tsllm.gateway.control.cores import Cores
from tsllm.gateway.control.events import RegistryEvent
from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.preparation import Preparer
from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.room import Room
from tsllm.gateway.control.shares import Shares
from tsllm.gateway.control.state import SavedState
from tsllm.gateway.control.tasks import Tasks
from tsllm.gateway.control.version import ModelVersion
from tsllm.gateway.control.waiting import QueueTicket
from tsllm.gateway.control.worker import WorkerBackend
from tsllm.protocols.worker_events import Notice

Listener = Callable[[Replica | None, RegistryEvent], None]


class Fleet:
    def __init__(
        self, backend: WorkerBackend, options: RegistryOptions, machine: Machine, demand: Callable[[ModelVersion], None]
    ) -> None:
        self.backend, self.options, self._demand = backend, options, demand
        self.listeners: list[Listener] = []
        self.is_starting = True
        self.catalog, self.tasks, self.preparer = Catalog(), Tasks(self.report), Preparer(options, machine)
        self.shares, self._cores = Shares(machine, options), Cores(machine)
        self.room = Room(self.shares, self.report)
        self.state = SavedState(options.store if options.is_managed else None, self.report)
        self.unlisted: set[ModelVersion] = set()  # which load before they are listed, or drain after it

    @functools.cached_property
    def capacity(self) -> int:
        return sum(version.capacity for version in (*self.catalog.versions, *self.unlisted))

    def on_change(self) -> None:
        self.__dict__.pop("capacity", None)
        self.catalog.changed()

    def on_busy_or_idle(self, replica: Replica) -> None:
        self._cores.update(replica)

    def demand(self, version: ModelVersion) -> None:
        self._demand(version)

    def follow(self, version: ModelVersion, ticket: QueueTicket) -> ModelVersion:
        return self.catalog.find(ticket.adapter or version.name, ticket.version)

    def emit(self, replica: Replica | None, event: RegistryEvent) -> None:
        for listener in self.listeners:
            try:
                listener(replica, event)
            except Exception as error:  # a fault in the metrics must not end a worker
                if not isinstance(event, Notice):
                    self.report(f"A listener failed on {type(event).__name__}: {error!r}")

    def report(self, message: str) -> None:
        self.emit(None, Notice(message))
