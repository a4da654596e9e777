"""Runs the gateway, keeps a TorchServe alive behind it, and ends both in good order."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import aiohttp
from aiohttp import web

from tsllm.errors import RequestError, TsllmError
from tsllm.gateway.access_log import SETTLE_SECONDS, AccessLog
from tsllm.gateway.control.backend import Backend
from tsllm.gateway.control.reloader import Reloader
from tsllm.gateway.control.watchdog import Watchdog
from tsllm.gateway.http.cors import Origins
from tsllm.gateway.http.listener import Listener, listening_sockets
from tsllm.gateway.http.middleware import Middleware
from tsllm.gateway.http.routes import Routes, with_plain_path
from tsllm.protocols.http.body import MAX_IMAGE_BODY_BYTES
from tsllm.protocols.http.relayed import REPLACEMENT_NOTICE
from tsllm.torchserve.config import ServerConfig
from tsllm.torchserve.deployment import Deployment
from tsllm.torchserve.log import Record, replica_of
from tsllm.torchserve.process import TorchServe, adopt_orphans

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_IDLE_CONNECTION_SECONDS = 75
_LONGEST_PAUSE_SECONDS = 60  # before a worker that fails to load is tried again
_SPARE_REQUESTS = 64  # that may be reading a reply, beyond the slots and the queues


@dataclass(frozen=True)
class GatewayOptions:
    host: str
    port: int
    key: str | None
    max_waiting: int
    grace_seconds: float
    origins: Origins = field(default_factory=lambda: Origins(()))
    watch: bool = False


class Supervisor:
    def __init__(
        self, deployment: Deployment, config: ServerConfig, options: GatewayOptions, access_log: AccessLog
    ) -> None:
        sizes = {"max_request_size": str(MAX_IMAGE_BODY_BYTES)}  # the gateway keeps each model's own limit
        self._deployment, self._config = deployment, replace(config, properties=sizes | config.properties)
        self._options, self._access_log = options, access_log
        self._loaded: TorchServe | None = None

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Until a signal. Raises TsllmError if a TorchServe does not come up."""
        options, signals = self._options, asyncio.Queue[None]()
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        adopt_orphans()
        logging.getLogger("aiohttp").addHandler(self._access_log)
        self._backend = Backend(self._deployment.models, self._config, options.max_waiting)
        routes = Routes(self._backend, lambda: gate.draining)

        def most_open() -> int:
            return self._most_served() + routes.bodies.num_reading

        gate: Middleware = Middleware(
            options.key, most_open, self._access_log, options.origins, self._backend.own_metrics
        )
        gate.open_paths = routes.open_paths
        listener = Listener()
        app = web.Application(middlewares=[listener.middleware, gate.middleware])
        app.add_routes(routes.table())
        app.on_response_prepare.append(options.origins.add_headers)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            keepalive_timeout=_IDLE_CONNECTION_SECONDS,
            shutdown_timeout=0.5,
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(_ignore_signals)
            stack.push_async_callback(asyncio.sleep, 2 * SETTLE_SECONDS)
            stack.push_async_callback(self._backend.close)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            assert runner.server
            dispatch = runner.server.request_handler  # a middleware would run only once the route is chosen
            runner.server.request_handler = lambda request: dispatch(with_plain_path(request))
            for listening in stack.enter_context(listening_sockets(options.host, options.port)):
                accepting = asyncio.create_task(listener.accept_forever(listening, runner.server))
                stack.push_async_callback(_cancel, accepting)
            keeper = asyncio.create_task(self._keep_torchserve(on_ready))
            stack.push_async_callback(_cancel, keeper)
            tasks = [keeper]
            if options.watch:
                reloader = Reloader(self._deployment, self._backend, lambda: self._loaded, self._access_log)
                tasks.append(asyncio.create_task(reloader.run()))
                stack.push_async_callback(_cancel, tasks[-1])
            await asyncio.wait([*tasks, asyncio.create_task(signals.get())], return_when=asyncio.FIRST_COMPLETED)
            for task in filter(asyncio.Task.done, tasks):
                task.result()
            await self._drain(gate, signals)

    def _most_served(self) -> int:
        """With --watch, an old archive's replicas may be as full as the new one's."""
        slots = sum(model.slots * len(model.replicas) for model in self._deployment.models) * (1 + self._options.watch)
        return slots + self._options.max_waiting * len(self._deployment.models) + _SPARE_REQUESTS

    async def _drain(self, gate: Middleware, signals: asyncio.Queue[None]) -> None:
        gate.draining, deadline = True, time.monotonic() + self._options.grace_seconds
        self._access_log.event(f"Stopping, once {len(gate.open)} requests have finished. Another signal ends them now.")
        while gate.open and signals.empty() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.gather(*map(_cancel, list(gate.open)))

    async def _keep_torchserve(self, on_ready: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def on_record(record: Record) -> None:
            if not record.message.startswith("[METRICS]"):
                with contextlib.suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(self._hear, record)

        while True:
            server = TorchServe(self._deployment.folder, self._deployment.replica_names, self._config, on_record)
            try:
                while not await asyncio.to_thread(server.has_loaded):
                    await asyncio.sleep(0.05)
                self._backend.key = server.key("inference")
                self._loaded = server
                self._update_readiness()
                try:
                    await self._backend.fetch_cards()
                except (aiohttp.ClientError, TimeoutError, RequestError) as error:
                    raise TsllmError(f"A worker loaded, but does not answer: {error}") from None
                on_ready()
                on_ready = lambda: self._access_log.event("TorchServe is ready again.")  # noqa: E731
                watching = asyncio.create_task(Watchdog(self._backend, server, self._access_log.event).run())
                try:
                    await self._tend(server)
                finally:
                    await _cancel(watching)
                self._access_log.event("TorchServe has died, and will be started again.")
            finally:
                self._loaded = None
                self._update_readiness()
                await asyncio.to_thread(server.stop)

    async def _tend(self, server: TorchServe) -> None:
        """Replaces dead workers until the JVM itself dies. One that keeps failing is tried less and less often."""
        mourned: set[str] = set()
        due: dict[str, float] = {}  # by replica
        pauses: dict[str, float] = {}
        while server.is_running:
            for name, worker in list(server.log_state.workers.items()):
                if worker.state == "stopped" and name not in mourned and worker.model in self._deployment.replica_names:
                    mourned.add(name)
                    loaded, pause = worker.load_seconds is not None, pauses.get(worker.model, 0)
                    pause = pauses[worker.model] = 0 if loaded else min(2 * pause + 1, _LONGEST_PAUSE_SECONDS)
                    due[worker.model] = time.monotonic() + pause
                    what = "has stopped" if loaded else f"did not load ({server.log_state.last_words(name)})"
                    self._access_log.event(f"The worker of {worker.model} {what}, and will be started again.")
            for replica in [replica for replica, when in due.items() if when <= time.monotonic()]:
                del due[replica]
                if replica in self._deployment.replica_names:
                    await asyncio.to_thread(server.renew_worker, replica)
            server.reap_orphans()
            await asyncio.sleep(0.1)

    def _hear(self, record: Record) -> None:
        self._access_log.worker(record)
        if record.logger != "MODEL_LOG":
            self._update_readiness()
        elif record.message.startswith(REPLACEMENT_NOTICE):
            self._backend.stop_using(replica_of(record.thread))

    def _update_readiness(self) -> None:
        """From the log, which tells of a death at once. The watchdog turns a hang into a death."""
        self._backend.set_ready(self._loaded.ready_names if self._loaded else set())


def _ignore_signals() -> None:
    """A closing loop would restore their defaults, and one more would then end the process before it has cleaned up."""
    for number in _SIGNALS:
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)


async def _cancel(task: "asyncio.Task[object]") -> None:
    task.cancel()
    await asyncio.wait([task])
