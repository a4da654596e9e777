"""The registry's background tasks. An operation runs in one, so that a caller who is cancelled cannot cut it short."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tsllm.errors import RequestError, TsllmError

POLL_SECONDS = 0.05
Result = TypeVar("Result")


class Tasks:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._running: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def start(self, work: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        if self._is_closed:
            task.cancel()
        return task

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await self.result_of(self.start(work))

    async def result_of(self, task: "asyncio.Task[Result]") -> Result:
        await asyncio.wait([task])
        if task.cancelled():
            raise RequestError("The server is stopping.", status=503)
        return task.result()

    async def close(self) -> None:
        self._is_closed = True
        for task in self._running:
            task.cancel()
        while self._running:
            await asyncio.wait(self._running)

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        """An operation reports its own refusals. Any other error is a fault of ours."""
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, TsllmError):
            self._report(f"A task of the registry has failed: {''.join(traceback.format_exception(error))}")


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(POLL_SECONDS)


def now() -> float:
    return asyncio.get_running_loop().time()
