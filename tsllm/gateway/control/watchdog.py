"""Finds a worker or a JVM that is alive but stuck, by a call that passes through both, and ends it.

A worker answers between two frames, however long its engine's step is; and it watches that engine itself. Time is
counted in ticks of this loop, so that a pause of the whole host blames nobody.
"""

import asyncio
import contextlib
from collections.abc import Callable

import aiohttp
import psutil

from tsllm.errors import RequestError
from tsllm.gateway.control.backend import Backend
from tsllm.gateway.control.balancer import Replica
from tsllm.torchserve.process import TorchServe

_TICK_SECONDS = 1.0
_TICKS_BETWEEN_PROBES = 4
_LATE_TICKS = 2  # after which other replicas get the new requests
_STUCK_TICKS = 12
_PING_SECONDS = 5
_BUSY_SHARE = 0.1  # of a core; a worker that uses more is called not ready, and left to TorchServe's responseTimeout


class Watchdog:
    def __init__(self, backend: Backend, server: TorchServe, report: Callable[[str], None]) -> None:
        self._backend, self._server, self._report = backend, server, report

    async def run(self) -> None:
        probes: dict[Replica, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_TICKS_BETWEEN_PROBES * _TICK_SECONDS)
                probes = {replica: task for replica, task in probes.items() if not task.done()}
                for model in self._backend.models.values():
                    for replica in model.balancer.watched:
                        if replica.ready and replica not in probes:
                            probes[replica] = group.create_task(self._probe(replica))
                    model.balancer.admit()  # a replica may no longer be late

    async def _probe(self, replica: Replica) -> None:
        answer = asyncio.create_task(self._ask(replica))
        try:
            if await _ends_within(answer, _LATE_TICKS):
                return
            replica.is_late = True
            family = await asyncio.to_thread(self._server.worker_processes, replica.name)
            while True:
                before, ticks = _cpu_seconds(family), _STUCK_TICKS - _LATE_TICKS
                if await _ends_within(answer, ticks):
                    return
                if not await self._backend.is_alive(_PING_SECONDS):
                    self._report("TorchServe does not answer, and is taken for stuck.")
                    self._server.kill()
                elif _cpu_seconds(family) - before < _BUSY_SHARE * ticks * _TICK_SECONDS and not answer.done():
                    self._report(f"The worker of {replica.name} does not answer, and is taken for stuck.")
                    self._end(family)
                elif not replica.is_silent and not answer.done():
                    replica.is_silent = True
                    self._report(f"The worker of {replica.name} is busy and does not answer, so it is not ready.")
        finally:
            replica.is_late = replica.is_silent = False
            answer.cancel()

    def _end(self, family: list[psutil.Process]) -> None:
        """If the worker has gone and is still called ready, it is the JVM that is stuck."""
        if not any(process.is_running() for process in family):
            self._server.kill()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()

    async def _ask(self, replica: Replica) -> None:
        """An error is an answer too: a process that has died is seen in another way."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, RequestError, ValueError, LookupError):
            await self._backend.card_of(replica)


async def _ends_within(task: "asyncio.Task[None]", ticks: int) -> bool:
    for _ in range(ticks):
        if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
            return True
    return False


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total
