"""Hands the registry's events and each finished request to the log, the metrics and the traces."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

from aiohttp import web
from yarl import URL

from tsllm.errors import SettingsError
from tsllm.gateway.access_log import AccessLog
from tsllm.gateway.control.events import Stopped
from tsllm.gateway.control.registry import Registry
from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.worker import WorkerBackend
from tsllm.gateway.metrics import GatewayMetrics
from tsllm.gateway.request_record import CLIENT_GONE, RequestRecord
from tsllm.protocols.worker_events import Failed, Loaded, Notice, RequestFinished

if TYPE_CHECKING:
    from tsllm.gateway.tracing import Tracing

# How long a request's line waits for its worker's counts. An idle worker learns of a hang-up within 5 s.
COUNTS_SECONDS, HANG_UP_SECONDS = 2.0, 10.0
_TRACING_WARNING_SECONDS = 60.0


class Monitoring:
    metrics: GatewayMetrics  # while `observing`

    def __init__(self, log: AccessLog, otlp_endpoint: str | None = None, *, show_keys: bool = False) -> None:
        self.log, self.shows_keys = log, show_keys
        self._tracing = _tracing(otlp_endpoint) if otlp_endpoint else None
        self._records: dict[str, RequestRecord] = {}  # by id, of the requests that are not logged yet
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # of those that wait only for their counts
        self._tasks: dict[str, str] = {}  # of the loaded workers' models, by replica

    @contextlib.asynccontextmanager
    async def observing(self, registry: Registry, backend: WorkerBackend) -> AsyncIterator[None]:
        self.metrics = GatewayMetrics(registry, backend)
        registry.subscribe(self.metrics.hear)
        registry.subscribe(self._hear)
        with _taken_over("aiohttp", _HttpErrors(self.log)), _taken_over("opentelemetry", _TracingErrors(self.log)):
            try:
                yield
            finally:
                for request_id in list(self._deadlines):
                    self._publish(request_id)
                if self._tracing:
                    await asyncio.to_thread(self._tracing.close)

    def begin(self, request: web.Request) -> RequestRecord:
        record = self._records[request["id"]] = RequestRecord.of(request)
        return record

    def end(self, record: RequestRecord, request: web.Request, status: int) -> None:
        record.complete(request, status)
        self.metrics.count_response(record)
        record.task = self._tasks.get(record.replica or "")
        if record.finished or record.task in (None, "predict"):  # an ordinary archive's worker gives no counts
            self._publish(record.id)
        else:
            seconds = HANG_UP_SECONDS if status == CLIENT_GONE or record.failure else COUNTS_SECONDS
            self._deadlines[record.id] = asyncio.get_running_loop().call_later(seconds, self._publish, record.id)

    def _hear(self, replica: Replica | None, event: object) -> None:
        if isinstance(event, RequestFinished) and (record := self._records.get(event.request_id)):
            record.finished = event
            if record.id in self._deadlines:
                self._publish(record.id)
        elif isinstance(event, Notice):
            self.log.event(event.message, replica.name if replica else None)
        elif replica and isinstance(event, Loaded):
            self._tasks[replica.name] = event.card.get("task", "generate")
        elif replica and isinstance(event, Failed | Stopped):
            self._tasks.pop(replica.name, None)
            for request_id in [each for each in self._deadlines if self._records[each].replica == replica.name]:
                self._publish(request_id)

    def _publish(self, request_id: str) -> None:
        record = self._records.pop(request_id)
        if deadline := self._deadlines.pop(request_id, None):
            deadline.cancel()
        if self._tracing:
            record.trace_id = self._tracing.add(record)
        self.log.request(record)


def _tracing(endpoint: str) -> "Tracing":
    """No error quotes the URL, which may hold a password."""
    try:
        url = URL(endpoint.strip())
        is_usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        is_usable = False
    if not is_usable:
        raise SettingsError("--otlp-endpoint takes the URL of an OTLP/HTTP collector, such as http://localhost:4318.")
    try:
        from tsllm.gateway.tracing import Tracing
    except ImportError as error:
        raise SettingsError(f"--otlp-endpoint needs OpenTelemetry ({error}). Run pip install 'tsllm[otel]'.") from None
    path = url.path.rstrip("/").removesuffix("/v1/traces")
    return Tracing(str(url.with_path(f"{path}/v1/traces").with_query(url.query)))


@contextlib.contextmanager
def _taken_over(name: str, handler: logging.Handler) -> Iterator[None]:
    """A library's own messages can quote a request or a secret, and logging would write them on the event loop."""
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    propagates, logger.propagate = logger.propagate, False
    try:
        yield
    finally:
        logger.propagate = propagates
        logger.removeHandler(handler)


class _HttpErrors(logging.Handler):
    def __init__(self, log: AccessLog) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.exc_info[0] if record.exc_info else None
        self._log.event(f"A connection failed{f' with {kind.__name__}' if kind else ''}.")


class _TracingErrors(logging.Handler):
    def __init__(self, log: AccessLog) -> None:
        super().__init__(logging.WARNING)
        self._log, self._last = log, -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._last >= _TRACING_WARNING_SECONDS:
            self._last = time.monotonic()
            self._log.event("Traces are not getting through. Check that --otlp-endpoint is a collector's HTTP port.")
