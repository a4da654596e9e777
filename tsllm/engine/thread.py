"""The thread that owns an engine, so that it keeps stepping while its reader talks to clients."""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from tsllm.engine.calls import Work, call_now, complete
from tsllm.engine.engine import Engine
from tsllm.engine.generation import Generation
from tsllm.errors import RequestError

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 3
_STUCK_CHECKS = 20  # in a row
_LEAST_BUSY_SECONDS = 0.001  # of processor time between two checks


class EngineThread:
    """Steps only while somebody reads.

    TorchServe never says that its last client hung up; it just stops calling. So the engine pauses
    `pause_after` seconds after the reader left, which is harmless if it was only slow, and drops the
    work after `drop_after`. `on_broken` is called when step after step fails, as after a CUDA error,
    or when the thread itself dies, or when it has used no processor time in `stuck_after` seconds of one step.
    A slow step keeps it busy, and so does a wait for a GPU that hangs: for that, `longest_step` limits any step.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        pause_after: float = 0.5,
        drop_after: float = 30.0,
        stuck_after: float = 20.0,
        longest_step: float = math.inf,
        on_broken: Callable[[], None] = lambda: None,
    ) -> None:
        # Set when a generation with no listener ends, or gives a first token that is awaited.
        self.news = threading.Event()
        self._engine = engine
        self._on_broken = on_broken
        self._pause_after = pause_after
        self._drop_after = drop_after
        self._changed = threading.Condition()
        self._added: list[Generation] = []
        self._aborted: list[Generation] = []
        self._awaited: set[Generation] = set()
        self._calls: deque[tuple[Future[Any], Work]] = deque()
        self._reader_left: float | None = time.monotonic()
        self._num_readers = 0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="tsllm-engine", daemon=True)
        self._step_started: float | None = None
        engine.between_steps = self._call
        self._thread.start()
        clock = time.pthread_getcpuclockid(self._thread.ident or 0)
        limits = clock, stuck_after, longest_step
        threading.Thread(target=self._watch, args=limits, name="tsllm-watchdog", daemon=True).start()

    @property
    def is_paused(self) -> bool:
        left = self._reader_left
        return self._engine.busy and left is not None and time.monotonic() - left >= self._pause_after

    def add(self, generations: list[Generation], *, await_first_token: bool = False) -> None:
        with self._changed:
            self._added += generations
            if await_first_token:
                self._awaited.update(generations)
            self._changed.notify()

    def abort(self, generations: Iterable[Generation]) -> None:
        with self._changed:
            self._aborted += generations
            self._changed.notify()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._changed:
            self._reader_left = None
            self._num_readers += 1
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._num_readers -= 1
                self._reader_left = None if self._num_readers else time.monotonic()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        self._engine.between_steps = call_now

    def _call(self, work: Work) -> "Future[Any]":
        future: Future[Any] = Future()
        with self._changed:
            self._calls.append((future, work))
            if self._closed:
                self._refuse_calls()
            self._changed.notify()
        return future

    def _refuse_calls(self) -> None:
        while self._calls:
            self._calls.popleft()[0].set_exception(RequestError("The engine has stopped.", status=503))

    def _make_calls(self) -> None:
        """Make only the calls that are waiting now, so that a flood of them cannot hold up the steps."""
        for _ in range(len(self._calls)):
            complete(*self._calls.popleft())
        with self._changed:
            self._awaited = {each for each in self._awaited if not each.finish_reason}
        self.news.set()  # an unload fails the requests that have not started

    def _run(self) -> None:
        try:
            self._step_until_closed()
        except BaseException:  # a panic in a Rust library is no Exception
            logger.exception("A step failed")
            self._on_broken()
        finally:
            with self._changed:
                self._closed = True
                self._refuse_calls()

    def _watch(self, clock: int, stuck_after: float, longest_step: float) -> None:
        """Counts its own checks and not the time, so that a pause of the whole process is no hang."""
        idle_checks, step_seconds, last_step, last_used = 0, 0.0, None, 0.0
        with contextlib.suppress(OSError):  # the engine's thread has ended
            while idle_checks < _STUCK_CHECKS and step_seconds < longest_step:
                time.sleep(pause := stuck_after / _STUCK_CHECKS)
                step, used = self._step_started, time.clock_gettime(clock)
                is_same = step is not None and step == last_step
                is_idle = is_same and used - last_used < _LEAST_BUSY_SECONDS
                idle_checks, step_seconds = (idle_checks + 1) * is_idle, (step_seconds + pause) * is_same
                last_step, last_used = step, used
            logger.error("A step failed: it has not ended after %.0f s", step_seconds)
            self._on_broken()

    def _step_until_closed(self) -> None:
        failures = 0
        while self._wait_for_work():
            if self._calls:
                self._make_calls()
                if not self._engine.busy or self.is_paused:
                    continue
            self._step_started = time.monotonic()
            try:
                updated = self._engine.step()
            except Exception as error:
                logger.exception("A step failed")
                self._fail_all(RequestError(f"The engine failed: {error!r}", status=500))
                if (failures := failures + 1) == _FAILURES_IN_A_ROW:
                    self._on_broken()
                continue
            finally:
                self._step_started = None
            failures = 0
            has_ended = any(each.finish_reason and each.wakes_reader and not each.listener for each in updated)
            if has_ended or not self._awaited.isdisjoint(updated):
                with self._changed:
                    self._awaited.difference_update(updated)
                self.news.set()

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not self._closed:
                for generation in self._added:
                    if generation.finish_reason is None:  # it may have been aborted first
                        self._engine.add(generation)
                        if generation.finish_reason:  # its adapter has been unloaded
                            self._awaited.discard(generation)
                            self.news.set()
                for generation in self._aborted:
                    self._engine.abort(generation)
                    self._awaited.discard(generation)
                del self._added[:], self._aborted[:]

                left = self._reader_left
                unread = 0 if left is None else time.monotonic() - left
                if self._calls:
                    return True
                if not self._engine.busy:
                    self._changed.wait()
                elif left is None or unread < self._pause_after:
                    return True
                elif unread < self._drop_after:
                    self._changed.wait(self._drop_after - unread)
                else:
                    self._fail_all(RequestError(f"Nobody read the reply for {self._drop_after:g} s.", status=500))
        return False

    def _fail_all(self, error: RequestError) -> None:
        with self._changed:
            self._engine.abort_all(error)
            self._awaited.intersection_update(self._added)
        self.news.set()
