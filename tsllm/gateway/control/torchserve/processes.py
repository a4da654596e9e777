"""The processes of one worker: its Python, torchrun and its ranks, and whatever the handler has started."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tsllm.torchserve import family

_KILL_SECONDS = 30  # after which one is given up on, as when a driver holds it


class WorkerProcesses:
    def __init__(self) -> None:
        self.folder: Path | None = None  # the worker's, once it has one
        self._known: set[psutil.Process] = set()

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._known.add(psutil.Process(pid))

    def cpu_seconds(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:2]))

    def memory_bytes(self) -> int:
        return int(self._total(lambda process: process.memory_info().rss))

    async def kill(self) -> None:
        """Returns when they have ended."""
        self._known |= await asyncio.to_thread(family.descendants, self._belongs) if self.folder else set()
        family.kill_all(self._known)
        deadline = time.monotonic() + _KILL_SECONDS
        while family.any_remains(self._known) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _belongs(self, process: psutil.Process) -> bool:
        """TorchServe puts the model's folder on PYTHONPATH, so an orphan is known by that too."""
        return process in self._known or str(self.folder) in process.environ().get("PYTHONPATH", "").split(os.pathsep)

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        processes, total = set(self._known), 0.0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                processes.update(process.children(recursive=True))
        for process in processes:
            with contextlib.suppress(psutil.Error):
                total += measure(process) if process.is_running() else 0
        return total
