"""Keeps a worker running for one replica, until that is retired and has finished its requests."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from tsllm.errors import TsllmError
from tsllm.gateway.control.events import Stopped
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.replica import AdapterError, Replica
from tsllm.gateway.control.tasks import now, until
from tsllm.gateway.control.version import ModelVersion
from tsllm.gateway.control.watchdog import until_stuck
from tsllm.protocols.worker_events import Failed, Leaving, Loaded

LONGEST_PAUSE_SECONDS = 60  # before a worker that fails to load is tried again
_LAST_EVENTS_SECONDS = 0.5  # for a drained worker to report its last request


class Keeper:
    """`on_failure` gets the reason when a replacement does not load."""

    def __init__(
        self, fleet: Fleet, version: ModelVersion, replica: Replica, on_failure: Callable[[str], None]
    ) -> None:
        self._fleet, self._version, self._replica, self._on_failure = fleet, version, replica, on_failure
        self._has_loaded = False

    async def run(self) -> None:
        """A worker that dies is replaced at once. One that then fails to load is tried less and less often."""
        replica, pause = self._replica, 0
        while not replica.retired.is_set():
            reason = await self._run_worker()
            if not replica.first_load.done():
                replica.first_load.set_result(reason)
                return
            if replica.retired.is_set():
                return
            pause = 0 if self._has_loaded else min(2 * pause + 1, LONGEST_PAUSE_SECONDS)
            what = "has stopped" if self._has_loaded else "did not load"
            self._fleet.report(f"The worker of {replica.name} {what}, and will be started again. {reason}".rstrip())
            if not self._has_loaded:
                self._on_failure(reason)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(replica.retired.wait(), pause)
            self._fleet.shares.refit(replica.share)

    async def _run_worker(self) -> str:
        """Returns why it ended."""
        version, replica = self._version, self._replica
        assert version.staged
        self._has_loaded = False
        try:
            share = {} if version.prepared.is_alone else replica.share.settings()
            worker = replica.worker = version.staged.new_worker(replica.name, share)
        except Exception as error:  # such as a full disk
            return str(error)
        replica.adapters, replica.threads, replica.started_at = dict(version.built_in_adapters), None, time.time()
        replica.share.measure_with(worker.memory_bytes)
        loaded: asyncio.Future[Loaded] = asyncio.get_running_loop().create_future()
        listening, *others = map(asyncio.create_task, (self._listen(loaded), self._serve(loaded), self._drain()))
        try:
            done, _ = await asyncio.wait([listening, *others], return_when=asyncio.FIRST_COMPLETED)
            first = listening if listening in done else done.pop()
            return str(fault) if (fault := first.exception()) else first.result()
        finally:
            for task in others:
                task.cancel()
            replica.ready = replica.is_leaving = False
            version.refresh()
            stopping = asyncio.create_task(self._stop([listening, *others]))
            try:
                await asyncio.shield(stopping)
            finally:  # when the server stops meanwhile
                await asyncio.wait([stopping])

    async def _stop(self, tasks: "list[asyncio.Task[str]]") -> None:
        try:
            await self._replica.worker.stop()
        except Exception as error:
            self._fleet.report(f"The worker of {self._replica.name} did not stop in good order: {error}")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._replica.share.measure_with(int)
        self._fleet.emit(self._replica, Stopped())

    async def _listen(self, loaded: "asyncio.Future[Loaded]") -> str:
        replica = self._replica
        await replica.worker.start()
        async for event in replica.worker.events():
            self._fleet.emit(replica, event)
            if isinstance(event, Loaded) and not loaded.done():
                loaded.set_result(event)
            elif isinstance(event, Leaving):
                replica.is_leaving = True
                self._fleet.report(f"The worker of {replica.name} takes no more requests. {event.reason}")
                self._version.refresh()
            elif isinstance(event, Failed):
                replica.ready = False
                return event.reason
        return "It has ended."

    async def _serve(self, loaded: "asyncio.Future[Loaded]") -> str:
        version, replica, event = self._version, self._replica, await loaded
        await self._load_adapters()
        replica.card, replica.pid, replica.ready, self._has_loaded = event.card, event.pid, True, True
        replica.share.measure_with(replica.worker.memory_bytes)
        version.need = replica.share.need = replica.share.need.measured(replica.share.measure())
        version.card, replica.share.is_loading = event.card, False
        if not replica.first_load.done():
            version.loaded_at = now()
            replica.first_load.set_result(None)
        self._fleet.on_change()
        version.refresh()
        await until_stuck(replica, self._fleet.report, version.refresh)
        return ""

    async def _load_adapters(self) -> None:
        """They may change meanwhile. A restored one that does not load is dropped, so that its model still serves."""
        adapters = self._version.adapters
        while self._replica.differs_from(adapters):
            try:
                await self._replica.set_adapters(wanted := dict(adapters))
            except AdapterError as error:
                name, is_refused = error.adapter.name, getattr(error.cause, "status", 400) < 500
                if adapters.get(name) is not wanted[name]:
                    continue
                if error.adapter.is_proven or not is_refused:
                    raise TsllmError(str(error)) from None
                self._fleet.report(f"{error} {self._version.name} is served without it.")
                self._version.drop_adapter(name)

    async def _drain(self) -> str:
        replica = self._replica
        await replica.retired.wait()
        await until(
            lambda: not replica.ready or (replica.is_idle and now() >= replica.last_used + _LAST_EVENTS_SECONDS)
        )
        return "It was stopped."
