"""Keeps a TorchServe running: one that dies or hangs is replaced."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import aiohttp

from tsllm.errors import TsllmError
from tsllm.gateway.control.torchserve.frontend import Frontend
from tsllm.torchserve import family
from tsllm.torchserve.config import ServerConfig

# Time is counted in ticks of the event loop, so that a pause of the whole host blames nobody.
_TICK_SECONDS = 0.1
_TICKS_BETWEEN_PROBES = 20
_STUCK_TICKS = 90  # with the pause between probes, under the 12 s after which the registry blames a worker
_START_TICKS = 1200
_LONGEST_PAUSE_SECONDS = 60  # before a JVM that did not start is tried again


class JvmKeeper:
    def __init__(
        self, folder: Path, config: ServerConfig, session: aiohttp.ClientSession, report: Callable[[str], None]
    ) -> None:
        self._folder, self._config, self._session, self._report = folder, config, session, report
        self.frontend: Frontend | None = None  # while it takes calls

    async def running(self) -> Frontend:
        """Waits while the JVM is being replaced."""
        while not (self.frontend and self.frontend.process.is_running):
            await asyncio.sleep(_TICK_SECONDS)
        return self.frontend

    async def start(self) -> None:
        frontend = Frontend(self._folder, self._config, self._session)
        listening = asyncio.create_task(frontend.wait_until_listening())
        try:
            if not await _ends_within(listening, _START_TICKS):
                raise TsllmError(f"TorchServe did not start in time. Its last lines:\n{frontend.process.last_lines}")
            listening.result()
        except BaseException:
            listening.cancel()
            await frontend.stop("")
            raise
        self.frontend = frontend

    async def stop(self, reason: str) -> None:
        if frontend := self.frontend:
            self.frontend = None
            await frontend.stop(reason)

    async def keep(self) -> None:
        """Runs until it is cancelled. Call `start` first."""
        while True:
            assert self.frontend
            await self.stop(await self._watch(self.frontend))
            pause = 0
            while self.frontend is None:
                await asyncio.sleep(pause)
                try:
                    await self.start()
                except (TsllmError, OSError) as error:
                    pause = min(2 * pause + 1, _LONGEST_PAUSE_SECONDS)
                    self._report(f"{error} It is tried again in {pause} s.")
            self._report("TorchServe is running again.")

    async def _watch(self, frontend: Frontend) -> str:
        """Returns the reason to give its workers, once the JVM has died or is stuck."""
        probe, ticks = asyncio.create_task(frontend.answers()), 0
        try:
            while frontend.process.is_running:
                await asyncio.sleep(_TICK_SECONDS)
                family.reap_orphans(frontend.process.pid)
                ticks += 1
                if probe.done() and ticks >= _TICKS_BETWEEN_PROBES:
                    probe, ticks = asyncio.create_task(frontend.answers()), 0
                elif ticks >= _STUCK_TICKS and not probe.done():
                    self._report("TorchServe does not answer, and is taken for stuck. It will be started again.")
                    return "TorchServe was stuck."
        finally:
            probe.cancel()
        self._report("TorchServe has died, and will be started again.")
        return "TorchServe has died."


async def _ends_within(task: "asyncio.Task[None]", ticks: int) -> bool:
    for _ in range(ticks):
        if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
            return True
    return False
