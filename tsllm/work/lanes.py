"""Queues for costly work, so that many requests together take no more cores or memory than a few."""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Iterator

from tsllm.platform.host import usable_cores
from tsllm.work.cancellation import Stage, StageName, check_cancelled, current_work, when_cancelled

_SECONDS_PER_CHARACTER = 1e-6
_FREE_SECONDS = 0.02  # of tokenizing, for which a request takes no turn


class Lane:
    """Lets `width` threads through at a time. One that is cancelled leaves the queue at once.

    Turns go in order of arrival. For each second that a request has used or is about to, it counts as `handicap`
    seconds later, so cheap requests pass costly ones, though not for ever.
    """

    def __init__(self, width: int, handicap: float = 0) -> None:
        self._free, self._handicap = width, handicap
        self._lock = threading.Lock()
        self._waiting: list[tuple[float, int, threading.Event]] = []  # a heap
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def turn(self, stage: StageName, expected_seconds: float = 0) -> Iterator[None]:
        work = current_work.get()
        with Stage(stage):
            self._acquire(expected_seconds + (work.lane_seconds if work else 0))
            started = time.thread_time()
            try:
                check_cancelled()
                yield
            finally:
                self._release()
                if work:
                    work.lane_seconds += time.thread_time() - started

    def _acquire(self, cost: float) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            woken = threading.Event()
            place = time.monotonic() + self._handicap * cost, next(self._numbers), woken
            heapq.heappush(self._waiting, place)
        try:
            with when_cancelled(woken.set):
                woken.wait()
            check_cancelled()
        except BaseException:  # Ctrl-C too
            with self._lock:
                if is_waiting := place in self._waiting:
                    self._waiting.remove(place)
                    heapq.heapify(self._waiting)
            if not is_waiting:  # its turn came meanwhile
                self._release()
            raise

    def _release(self) -> None:
        with self._lock:
            if self._waiting:
                heapq.heappop(self._waiting)[2].set()
            else:
                self._free += 1


# Tokenizers and grammars let go of the GIL, so each of their threads would take a core from the engine.
TEXT_LANE = Lane(max(2, usable_cores() // 2), handicap=64)


def tokenizing(characters: int) -> contextlib.AbstractContextManager[None]:
    """Around each call of a tokenizer. It stops a cancelled request, and makes one with much text take turns."""
    if not (work := current_work.get()):
        return contextlib.nullcontext()
    work.check()
    seconds = characters * _SECONDS_PER_CHARACTER
    if work.lane_seconds + seconds > _FREE_SECONDS:
        return TEXT_LANE.turn("tokenize", seconds)
    work.lane_seconds += seconds
    return contextlib.nullcontext()
