"""Puts the gateway together, runs it until a signal, and ends it in good order."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tsllm.archive.ordinary import AnyArchive
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.registry import Registry
from tsllm.gateway.control.torchserve.backend import TorchServeBackend
from tsllm.gateway.control.worker import WorkerBackend
from tsllm.gateway.http.app import serve_http
from tsllm.gateway.http.context import RouteContext
from tsllm.gateway.http.endpoints import with_plain_path
from tsllm.gateway.http.middleware import Middleware
from tsllm.gateway.http.routes import route_table
from tsllm.gateway.http.security import Security
from tsllm.gateway.monitoring import Monitoring
from tsllm.torchserve.config import ServerConfig

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SPARE_REQUESTS = 64  # that may be reading a reply, beyond the slots and the queues


@dataclass(frozen=True)
class GatewayOptions:
    host: str
    port: int
    grace_seconds: float = 30
    default_workers: int = 1  # of an ordinary archive that is registered with no number
    shutdown_delay_seconds: float = 0  # for which it takes requests after a signal, while its health checks fail


class Gateway:
    def __init__(
        self,
        registry: Registry,
        backend: WorkerBackend,
        options: GatewayOptions,
        security: Security,
        monitoring: Monitoring,
    ) -> None:
        self.registry, self._backend, self._options, self._monitoring = registry, backend, options, monitoring
        self._context = RouteContext(registry)
        self._middleware = Middleware(security, monitoring, self._most_open)
        self.routes = route_table(self._context, security.keys, options.default_workers)
        self._stops = asyncio.Queue[None]()

    def stop(self) -> None:
        """The first call lets the open requests finish, and a second one ends them."""
        self._stops.put_nowait(None)

    async def run(self, archives: Sequence[AnyArchive], on_ready: Callable[[], None]) -> None:
        """Until `stop`. Raises TsllmError if one of the archives cannot be served."""
        host, port = self._options.host, self._options.port
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._monitoring.observing(self.registry, self._backend))
            await stack.enter_async_context(self.registry)
            await stack.enter_async_context(serve_http(host, port, self.routes, self._middleware, with_plain_path))
            starting = asyncio.create_task(self.registry.start(archives))
            stopped = asyncio.create_task(self._stops.get())
            stack.push_async_callback(_cancel, starting, stopped)
            await asyncio.wait([starting, stopped], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                self._context.is_starting = False
                on_ready()
                await stopped
                await self._let_routers_notice()
            await self._drain()

    def _most_open(self) -> int:
        return self.registry.capacity + _SPARE_REQUESTS + self._context.bodies.num_reading

    async def _let_routers_notice(self) -> None:
        """A router sends requests until a health check has failed, and does not send every refused one again."""
        self._context.is_draining = True
        if seconds := self._options.shutdown_delay_seconds:
            self._monitoring.log.event(f"Health checks fail from now on. Requests are taken for {seconds:g} s more.")
            await self._wait_while(lambda: True, seconds)

    async def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        """A second signal ends the wait too."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while condition() and self._stops.empty():
                    await asyncio.sleep(0.05)

    async def _drain(self) -> None:
        self._middleware.draining = self._context.is_draining = True
        still_open = self._middleware.open
        self._monitoring.log.event(
            f"Stopping, once {len(still_open)} requests have finished. Another signal ends them now."
        )
        await self._wait_while(lambda: bool(still_open), self._options.grace_seconds)
        await _cancel(*still_open)


async def serve_with_torchserve(
    archives: Sequence[AnyArchive],
    folder: Path,
    config: ServerConfig,
    registry_options: RegistryOptions,
    options: GatewayOptions,
    security: Security,
    monitoring: Monitoring,
    on_ready: Callable[[Registry], None],
) -> None:
    """`folder` is for TorchServe's files. SIGHUP reads the keys and the certificate again."""
    backend = TorchServeBackend(folder, config, monitoring.log.event)
    gateway = Gateway(Registry(backend, registry_options), backend, options, security, monitoring)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, security.reload)
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, gateway.stop)
    try:
        async with backend:
            await gateway.run(archives, lambda: on_ready(gateway.registry))
    finally:
        # A closing loop would restore their defaults, and one more would end the process before it has cleaned up.
        for number in (*_STOP_SIGNALS, signal.SIGHUP):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


async def _cancel(*tasks: "asyncio.Task[object]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
