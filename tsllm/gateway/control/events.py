"""What the registry tells its listeners, beside the events of its workers."""

from dataclasses import dataclass

from tsllm.protocols.worker_events import Event

RELOAD_FAULTS = ("bad_archive", "no_memory", "load_failed")


@dataclass(frozen=True)
class Stopped:
    """A replica's worker process is gone. The replica may start another."""


@dataclass(frozen=True)
class Reloaded:
    """A model's archive has changed, and the new one was tried."""

    model: str
    outcome: str  # "success", or one of RELOAD_FAULTS


RegistryEvent = Event | Stopped | Reloaded
