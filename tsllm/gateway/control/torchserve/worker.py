"""One worker's life in TorchServe, from its registration to the removal of all that it has left."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from tsllm.archive.reader import Archive
from tsllm.disk_cache.transfers import FINISH_SECONDS
from tsllm.errors import RequestError, TsllmError
from tsllm.gateway.control.torchserve.channel import Channel
from tsllm.gateway.control.torchserve.frontend import Frontend
from tsllm.gateway.control.torchserve.open_requests import OpenRequests
from tsllm.gateway.control.torchserve.processes import WorkerProcesses
from tsllm.gateway.control.torchserve.site import Site
from tsllm.gateway.control.worker import WorkerLostError, WorkerReply, WorkerRequest
from tsllm.protocols.worker_events import Event, Failed, Figures, Leaving, Loaded, Notice, RequestFinished
from tsllm.protocols.worker_messages import (
    Command,
    FinishWrites,
    Hello,
    LoadAdapter,
    Message,
    Ping,
    SetThreads,
    UnloadAdapter,
)
from tsllm.torchserve.log import LogState, Record, is_state_change, worker_of
from tsllm.torchserve.store import StoredArchive

_LOG_SECONDS = 0.5  # for the JVM's log to catch up with what has happened
_HANG_UP_SECONDS = 0.2  # in which TorchServe sends a frame, and so sees that a client has gone
_REMOVAL_SECONDS = 3  # that `stop` waits for a stuck JVM; the removal then goes on by itself
_KILLED = "It ended without an exception, so it crashed or was killed; most often that is for lack of memory."


class TorchServeWorker:
    """It hears from its handler over a private socket. The JVM's log explains only what the handler could not tell."""

    def __init__(self, site: Site, stored: StoredArchive, replica: str, share: Mapping[str, Any]) -> None:
        self.slots = stored.slots
        self._site, self._stored, self._replica, self._share = site, stored, replica, dict(share)
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._channel = Channel(self._hear, self._on_death)
        self._processes = WorkerProcesses()
        self._life: asyncio.Task[None] | None = None
        self._frontend: Frontend | None = None
        self._calls: OpenRequests | None = None
        self._loaded: asyncio.Future[Loaded] = asyncio.get_running_loop().create_future()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._has_last_event = self._is_connected = False
        self._threads: int | None = None
        self._num_hang_ups = 0  # that the handler may not have been shown yet
        self._log = LogState()
        self._log_name: str | None = None  # such as W-9000-llm_1.0
        self._logged_stop, self._logged_removal = asyncio.Event(), asyncio.Event()

    async def start(self) -> None:
        if not (self._life or self._ended.done()):
            self._life = self._site.run(self._live())

    async def stop(self) -> None:
        archive = self._stored.archive
        if self._loaded.done() and isinstance(archive, Archive) and archive.settings.get("prefix_cache_dir"):
            await asyncio.wait([self._channel.send(FinishWrites())], timeout=FINISH_SECONDS)
        self._end(None)
        if self._life:
            if self._frontend is None:  # it is still waiting for a JVM
                self._life.cancel()
            if not (await asyncio.wait([self._life], timeout=_REMOVAL_SECONDS))[0]:
                await self._processes.kill()

    async def events(self) -> AsyncIterator[Event]:
        while (event := await self._events.get()) is not None:
            yield event

    async def ping(self) -> None:
        """An ordinary handler is never called for this, so there only the process is asked."""
        if self._stored.is_ordinary:
            await self._channel.send(Ping())
        else:
            with contextlib.suppress(RequestError):
                await self._ask_for_card()

    def cpu_seconds(self) -> float:
        return self._processes.cpu_seconds()

    def memory_bytes(self) -> int:
        return self._processes.memory_bytes()

    def request(self, request: WorkerRequest) -> contextlib.AbstractAsyncContextManager[WorkerReply]:
        if self._calls is None:
            raise WorkerLostError
        return self._calls.open(request)

    async def load_adapter(self, name: str, path: Path) -> None:
        await self._change_adapters(LoadAdapter(name, str(path.absolute())))

    async def unload_adapter(self, name: str) -> None:
        await self._change_adapters(UnloadAdapter(name))

    def set_threads(self, count: int) -> None:
        if count != self._threads:
            self._threads = count
            if self._loaded.done():
                self._channel.send(SetThreads(count))

    async def _change_adapters(self, command: Command) -> None:
        if self._stored.is_ordinary:
            raise RequestError(f"{self._stored.archive.name} is an ordinary archive, which takes no adapters.")
        if (done := await self._channel.ask(command)).error:
            raise RequestError(done.error, status=done.status)

    async def _ask_for_card(self) -> None:
        async with self.request(WorkerRequest("", "v1/models", b"")) as reply:
            async for _ in reply.body:
                pass

    def _show_hang_up(self) -> None:
        """TorchServe does not call a handler whose last client has gone. One more call lets it end that request."""
        self._num_hang_ups += 1
        if self._num_hang_ups == 1:
            self._site.run(self._call_after_hang_ups())

    async def _call_after_hang_ups(self) -> None:
        while count := self._num_hang_ups:
            await asyncio.sleep(_HANG_UP_SECONDS)
            await self.ping()
            self._num_hang_ups -= count

    async def _live(self) -> None:
        frontend = self._frontend = await self._site.keeper.running()
        frontend.on_end.add(self._end)
        with self._site.name_for(self._replica) as (name, folder):
            self._processes.folder = folder
            try:
                await self._load(frontend, name, folder)
                await self._ended
            except Exception as error:  # whatever one archive causes, the others go on
                self._end(str(error) if isinstance(error, TsllmError) else f"It could not be started: {error!r}.")
            finally:
                frontend.on_end.discard(self._end)
                await self._remove(frontend, name, folder)

    async def _load(self, frontend: Frontend, name: str, folder: Path) -> None:
        site, stored = self._site, self._stored
        await asyncio.to_thread(stored.write_worker, folder, site.engine, self._replica, self._share, site.properties)
        await self._channel.listen(folder)
        if not self._ended.done():
            await frontend.register(name, folder.name, self._read_log)
        outcomes: list[asyncio.Future[Any]] = [self._loaded, self._ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self._ended.done():
            return
        sees_hang_ups = not stored.is_ordinary or stored.archive.yaml.get("continuousBatching") is True
        most_posted = None if sees_hang_ups else self.slots
        self._calls = OpenRequests(
            frontend, name, stored.version, is_ordinary=stored.is_ordinary, most_posted=most_posted
        )
        if self._threads:
            self._channel.send(SetThreads(self._threads))
        loaded = self._loaded.result()
        if stored.is_ordinary:
            loaded = Loaded(loaded.card | site.ordinary_card(int(time.time())), loaded.pid)
        else:
            self._calls.on_hang_up = self._show_hang_up
            try:
                await self._ask_for_card()
            except RequestError as error:
                if self._ended.done():
                    return
                raise TsllmError(f"It loaded, but does not answer. Does the handler replace handle? {error}") from None
        self._emit(loaded)

    async def _remove(self, frontend: Frontend, name: str, folder: Path) -> None:
        """The JVM must see the worker's end before the removal, or its unread replies block a thread that all share."""
        await self._processes.kill()
        is_heard = self._is_connected or self._log_name
        await _at_most(_LOG_SECONDS if is_heard and frontend.process.is_running else 0, self._logged_stop)
        self._end(self._explanation())
        if frontend.has(name) and frontend.process.is_running:
            await frontend.unregister(name)
            await _at_most(_LOG_SECONDS, self._logged_removal)
            await self._processes.kill()  # one that the JVM started in the meantime
        frontend.forget(name, self._log_name)
        await asyncio.to_thread(self._site.clear, folder, self._log_name)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Hello):
            self._is_connected = True
            self._processes.add(message.pid)
        elif isinstance(message, Loaded) and not self._loaded.done():
            self._loaded.set_result(message)
        elif isinstance(message, Failed):
            self._end(message.reason)
        elif isinstance(message, Leaving | Notice | RequestFinished | Figures):
            self._emit(message)

    def _read_log(self, record: Record) -> None:
        """Once the handler can speak for itself, what it prints is not read: that may be a client's text."""
        self._log_name = worker_of(record)
        if record.logger != "MODEL_LOG" or not self._is_connected:
            self._log.read(record)
        if is_state_change(record, "SCALED_DOWN"):
            self._logged_removal.set()
        elif is_state_change(record, "STOPPED"):
            self._logged_stop.set()
            # A worker that is connected may have sent its cause, which must be read first.
            asyncio.get_running_loop().call_later(_LOG_SECONDS, self._on_death)

    def _on_death(self) -> None:
        """A worker that was serving is reported at once. For one that was loading, `_remove` waits for the log."""
        if self._loaded.done():
            self._end(self._explanation())
        else:
            self._close()

    def _explanation(self) -> str:
        if self._frontend and not self._frontend.process.is_running:
            return "TorchServe has died."
        failure = self._log.failure
        if failure is None or failure.kind == "killed":
            return _KILLED
        return f"{failure.cause} {failure.fix}" if failure.kind in ("timeout", "memory") else failure.cause

    def _end(self, reason: str | None) -> None:
        """Without a reason it has been told to stop, which is no failure."""
        if reason:
            self._emit(Failed(reason))
        self._emit(None)
        self._has_last_event = True
        self._close()

    def _close(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
        self._channel.close()
        if self._calls:
            self._calls.break_all()

    def _emit(self, event: Event | None) -> None:
        if not self._has_last_event:
            self._events.put_nowait(event)


async def _at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
