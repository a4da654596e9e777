"""Watches the threads that work for requests outside the scheduler, and ends those that should have ended."""

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from tsllm.errors import RequestError
from tsllm.handlers.scope import RequestScope
from tsllm.protocols.worker_events import REPLACEMENT_NOTICE

logger = logging.getLogger(__name__)
T = TypeVar("T")
Reason = Literal["hang_up", "timeout"]

TICK_SECONDS = 0.1
GRACE_SECONDS = 1.0  # for a handler's code to end by itself, once its request is cancelled
SILENCE_SECONDS = 5.0  # without a call from TorchServe, which means that the last client has gone
STUCK_SECONDS = 10.0  # past the deadline, or of processor time, after an interruption
MAX_ABANDONED_THREADS = 1024
UNSEEN_TIMEOUTS = 30  # the whole life of a request whose client cannot be seen to go, in timeouts
_BUSY_SHARE = 0.1  # of a core
# The engine's thread asks for the GIL many times a step, and beside busy Python code it waits this long each time.
_CONTENDED_SWITCH_SECONDS = 0.0001


@dataclass(eq=False)
class _Run:
    """A scope on a thread. Make it on that thread."""

    scope: RequestScope
    thread: int = field(default_factory=threading.get_ident)
    clock: int = field(default_factory=lambda: time.pthread_getcpuclockid(threading.get_ident()))
    cpu_seconds: float | None = None  # at the last tick
    seconds: float = 0.0
    cancelled_seconds: float = 0.0
    cpu_seconds_at_interruption: float | None = None


class Monitor:
    """Make it on the thread that TorchServe calls, whose use of the processor shows that calls are coming.

    A handler's code gets `timeout` seconds. Once its request is cancelled it is interrupted, and a thread that outlives
    that too can only be ended with its process. Then `is_stuck` is set, and `end_worker` is called when `is_idle`.
    Time is counted in ticks, so that a pause of the whole process blames nobody.
    """

    def __init__(self, timeout: float, is_idle: Callable[[], bool], end_worker: Callable[[], None]) -> None:
        self.is_stuck = False
        self.on_stuck: Callable[[str], None] = logger.error
        self.cancellations: Counter[Reason] = Counter({"hang_up": 0, "timeout": 0})
        self._timeout, self._is_idle, self._end_worker = timeout, is_idle, end_worker
        self._runs: set[_Run] = set()
        self._caller_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._caller_cpu_seconds = self._silent_seconds = self._stuck_seconds = 0.0
        self._usual_switch_seconds: float | None = None  # while another is in force

    def start(self) -> None:
        threading.Thread(target=self._watch, name="tsllm-monitor", daemon=True).start()

    @property
    def scopes(self) -> list[RequestScope]:
        """Those that have a thread now."""
        return [run.scope for run in self._runs.copy()]

    def run(self, scope: RequestScope, function: Callable[[], T]) -> T:
        self._runs.add(run := _Run(scope))
        try:
            return scope.run(function)
        finally:
            self._runs.discard(run)

    def cancel(self, scope: RequestScope, reason: Reason, error: RequestError | None = None) -> None:
        if not scope.is_cancelled:
            self.cancellations[reason] += 1
            scope.cancel(error)

    def _watch(self) -> None:
        while True:
            before = time.monotonic()
            time.sleep(TICK_SECONDS)
            self.tick(min(time.monotonic() - before, 1.0))

    def tick(self, seconds: float) -> None:
        used, self._caller_cpu_seconds = self._caller_cpu_seconds, time.clock_gettime(self._caller_clock)
        self._silent_seconds = self._silent_seconds + seconds if used == self._caller_cpu_seconds else 0
        python_seconds, runs = 0.0, self._runs.copy()
        for run in runs:
            scope = run.scope
            try:
                before, run.cpu_seconds = run.cpu_seconds, time.clock_gettime(run.clock)
            except OSError:  # it has just ended
                continue
            if before is not None and scope.stage in ("handler", "parse"):
                python_seconds += run.cpu_seconds - before
            run.seconds += seconds
            if scope.stage == "handler" and not scope.helpers:
                scope.handler_seconds += seconds
            if scope.is_cancelled:
                run.cancelled_seconds += seconds
                self._stop(run, run.cpu_seconds)
            else:
                self._check_limits(run)
        self._share_the_gil(is_contended=python_seconds > _BUSY_SHARE * seconds)
        if sum(run.cancelled_seconds > GRACE_SECONDS for run in runs) > MAX_ABANDONED_THREADS:
            self._give_up(f"over {MAX_ABANDONED_THREADS} threads are blocked for requests that have ended")
        if self.is_stuck:
            self._stuck_seconds += seconds
            if self._is_idle() or self._silent_seconds > SILENCE_SECONDS or self._stuck_seconds > self._timeout:
                self._end_worker()

    def _check_limits(self, run: _Run) -> None:
        scope = run.scope
        if scope.handler_seconds > self._timeout:
            self._time_out(run, f"The handler's own code ran for over {self._timeout:g} s, which is its limit")
        elif scope.hides_hang_up and run.seconds > (limit := UNSEEN_TIMEOUTS * self._timeout):
            self._time_out(run, f"The handler sent nothing for {limit:g} s, which is its limit")
        elif self._silent_seconds > SILENCE_SECONDS and scope.stage != "engine":  # which pauses by itself
            message = f"TorchServe did not ask for the reply for {SILENCE_SECONDS:g} s. Try again."
            self.cancel(scope, "hang_up", RequestError(message, status=503))

    def _time_out(self, run: _Run, message: str) -> None:
        logger.warning("Warning: %s. It is at %s.", message, _place(run))
        error = RequestError(f"{message}. A handler can set a longer response_timeout.", status=504, code="timeout")
        self.cancel(run.scope, "timeout", error)

    def _stop(self, run: _Run, cpu_seconds: float) -> None:
        """A thread that is blocked in a call harms nobody, so it has until its deadline to come back from it."""
        patience = min(STUCK_SECONDS, self._timeout)
        if run.cpu_seconds_at_interruption is None:
            if run.cancelled_seconds >= GRACE_SECONDS and (place := _place(run)) and run.scope.interrupt():
                logger.warning("Warning: The handler ran on after its request ended, and is interrupted at %s.", place)
                run.cpu_seconds_at_interruption = cpu_seconds
        elif cpu_seconds - run.cpu_seconds_at_interruption > patience or (
            run.scope.handler_seconds > self._timeout and run.cancelled_seconds > GRACE_SECONDS + patience
        ):
            self._give_up(f"the handler's code cannot be stopped at {_place(run)}")

    def _give_up(self, why: str) -> None:
        if not self.is_stuck:
            self.is_stuck = True
            self.on_stuck(f"{REPLACEMENT_NOTICE}, because {why}.")

    def _share_the_gil(self, *, is_contended: bool) -> None:
        if is_contended and self._usual_switch_seconds is None:
            self._usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(_CONTENDED_SWITCH_SECONDS)
        elif not is_contended and self._usual_switch_seconds is not None:
            sys.setswitchinterval(self._usual_switch_seconds)
            self._usual_switch_seconds = None


def _place(run: _Run) -> str:
    """The innermost lines that a thread is running, which hold no user's text."""
    frame, places = sys._current_frames().get(run.thread), list[str]()
    while frame and len(places) < 4:
        places.append(f"{Path(frame.f_code.co_filename).name} line {frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return ", from ".join(places)
