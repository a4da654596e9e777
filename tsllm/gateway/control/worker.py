"""What the registry asks of a worker, and of the backend that runs workers. TorchServe is the implementation."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from tsllm.archive.ordinary import AnyArchive
from tsllm.errors import RequestError
from tsllm.protocols.worker_events import Event


class WorkerLostError(RequestError):
    def __init__(self) -> None:
        super().__init__("The worker failed during this request. Try again.", status=502, code="worker_lost")


@dataclass(frozen=True)
class WorkerRequest:
    id: str  # a RequestFinished event carries it back
    route: str  # below the model, such as "v1/chat/completions"; empty for the model's own URL
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)  # the client's, that the handler may see
    adapter: str | None = None
    client: str = ""  # the name of its API key. Requests of different clients share no cached prefix or image.
    waited_seconds: float = 0.0  # since it reached the gateway
    kind: Literal["predict", "explain", "describe"] = "predict"  # the last two only for an ordinary archive


@dataclass(frozen=True)
class WorkerReply:
    """A reply with its true status. Reading `body` raises WorkerLostError if the worker ends first."""

    status: int
    headers: Mapping[str, str]  # with names in lower case
    is_stream: bool
    body: AsyncIterator[bytes]
    is_builtin: bool = False  # one of tsllm's own APIs wrote it, and not a user's handler


class Worker(Protocol):
    """One process that serves one archive. It runs once: a worker that has failed is stopped, and a new one made."""

    slots: int  # requests that it takes at once

    async def start(self) -> None:
        """Begin to load. The outcome comes as a Loaded or a Failed event."""

    async def stop(self) -> None:
        """End it at once, in any state, and return when its memory is free. Its open requests fail."""

    def events(self) -> AsyncIterator[Event]:
        """For one reader. They end after Failed, or with `stop`."""

    async def ping(self) -> None:
        """Return once a call has passed through the worker, which a stuck one never lets happen."""

    def cpu_seconds(self) -> float:
        """The processor time that it has used, which tells a busy worker from a stuck one."""

    def memory_bytes(self) -> int:
        """The host memory that it holds now."""

    def request(self, request: WorkerRequest) -> AbstractAsyncContextManager[WorkerReply]:
        """Leaving the context before the reply has ended cancels the request."""

    async def load_adapter(self, name: str, path: Path) -> None:
        """Raises RequestError with the cause, and then nothing has changed."""

    async def unload_adapter(self, name: str) -> None:
        """The caller has let the adapter's requests finish."""

    def set_threads(self, count: int) -> None:
        """Use at most so many of its threads, from its next step on."""


class StagedArchive(Protocol):
    """A private copy of an archive's files, which stays as it is whatever happens to the archive."""

    def new_worker(self, replica: str, share: Mapping[str, Any]) -> Worker:
        """`replica` is its name in logs and metrics. `share` has the settings for its device, cores and memory."""

    async def discard(self) -> None:
        """Delete the copy. Its workers have been stopped."""


class WorkerBackend(Protocol):
    async def stage(self, archive: AnyArchive) -> StagedArchive:
        """`archive` has the name and the settings that it is served with."""

    async def metrics(self) -> str:
        """In Prometheus's text format: the backend's own metrics, and those that users' handlers publish."""
