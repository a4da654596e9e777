"""Finds a worker that is alive but stuck, by a call that passes through it.

A worker answers between two frames, however long its engine's step is, and it watches that engine itself. Time is
counted in ticks of this loop, so that a pause of the whole host blames nobody.
"""

import asyncio
import contextlib
from collections.abc import Callable

from tsllm.gateway.control.replica import Replica

_TICK_SECONDS = 1.0
_TICKS_BETWEEN_PROBES = 4
_LATE_TICKS = 2  # after which other replicas get the new requests
_STUCK_TICKS = 12
_BUSY_SHARE = 0.1  # of a core; a worker that uses more is called not ready, and left to its backend's own time limit


async def until_stuck(replica: Replica, report: Callable[[str], None], on_change: Callable[[], None]) -> None:
    """`on_change` is called when the replica becomes late, or answers again."""
    while True:
        await asyncio.sleep(_TICKS_BETWEEN_PROBES * _TICK_SECONDS)
        answer = asyncio.create_task(_ask(replica))
        try:
            if await _ends_within(answer, _LATE_TICKS):
                continue
            replica.is_late = True
            on_change()
            if await _is_stuck(replica, answer, report):
                return
        finally:
            replica.is_late = replica.is_silent = False
            answer.cancel()
        on_change()


async def _is_stuck(replica: Replica, answer: "asyncio.Task[None]", report: Callable[[str], None]) -> bool:
    ticks = _STUCK_TICKS - _LATE_TICKS
    while True:
        before = replica.worker.cpu_seconds()
        if await _ends_within(answer, ticks):
            return False
        if replica.worker.cpu_seconds() - before < _BUSY_SHARE * ticks * _TICK_SECONDS:
            report(f"The worker of {replica.name} does not answer, and is taken for stuck.")
            return True
        if not replica.is_silent:
            replica.is_silent = True
            report(f"The worker of {replica.name} is busy and does not answer, so it is not ready.")


async def _ask(replica: Replica) -> None:
    """An error is an answer too: a worker that has died says so with an event."""
    with contextlib.suppress(Exception):
        await replica.worker.ping()


async def _ends_within(task: "asyncio.Task[None]", ticks: int) -> bool:
    for _ in range(ticks):
        if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
            return True
    return False
