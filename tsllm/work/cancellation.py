"""One request's work outside the scheduler, which ends when its client goes.

Code finds the work that it is part of in a context variable. Without a server there is none, and nothing here has
any effect.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, TypeVar

from tsllm.errors import RequestError
from tsllm.work.clients import enter_client, leave_client

T = TypeVar("T")

_MOST_POSTPONED = 32  # for one request, since each may hold a file

# "handler" is a user's own code. "engine" is a wait for generations, and "client" for a reply to be read.
StageName = Literal["parse", "handler", "tokenize", "grammar", "fetch", "decode", "tower", "engine", "client"]


class RequestCancelled(BaseException):
    """The client has gone, or the deadline has passed. Like asyncio's CancelledError, it passes `except Exception`."""


class Work:
    """One thread at a time runs it, and any thread may cancel it."""

    def __init__(self, client: str = "") -> None:
        self.client = client  # the name of its API key
        self.stage: StageName = "parse"
        self.is_cancelled = False
        self.error: RequestError | None = None  # the answer to a cancelled request whose client may still be there
        self.handler_seconds = 0.0  # in the stage "handler", since the last piece of the reply
        self.lane_seconds = 0.0  # that its turns have taken
        self.postponed: list[Callable[[], None]] | None = None  # see `postpone`
        self.helpers: set[object] = set()  # the stages that other threads, with a copy of the context, are in
        self._thread: int | None = None
        self._on_cancel: list[Callable[[], object]] = []
        self._lock = threading.RLock()  # the collector may close a stream, which switches stages, at any time

    def run(self, function: Callable[[], T]) -> T:
        token, client_token = current_work.set(self), enter_client(self.client)
        self._thread, self.stage = threading.get_ident(), "parse"
        try:
            self.check()
            return function()
        finally:
            with self._lock:
                self._thread = None
            leave_client(client_token)
            current_work.reset(token)

    def check(self) -> None:
        if self.is_cancelled:
            raise RequestCancelled

    def cancel(self, error: RequestError | None = None) -> None:
        with self._lock:
            if self.is_cancelled:
                return
            self.error, self.is_cancelled = error, True
            callbacks, self._on_cancel = self._on_cancel, []
        for callback in callbacks:
            callback()

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """It is called once, on the thread that cancels; or now, if that has happened."""
        with self._lock:
            if not self.is_cancelled:
                self._on_cancel.append(callback)
                return
        callback()

    def forget(self, callback: Callable[[], object]) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._on_cancel.remove(callback)

    def interrupt(self) -> bool:
        """Raise RequestCancelled at the next line of the handler's own code. False if it is in another stage.

        Our own stages hold locks that all requests share, so they are only ever left by `check`.
        """
        with self._lock:
            if self._thread is None or self.stage != "handler":
                return False
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(RequestCancelled))
            return True

    def switch(self, stage: StageName) -> StageName | None:
        """Returns the stage before, or None on a thread that does not run this work."""
        if threading.get_ident() != self._thread:
            return None
        with self._lock:
            before, self.stage = self.stage, stage
        return before


current_work: ContextVar[Work | None] = ContextVar("current_work", default=None)


class Stage:
    """`with Stage(name)` says what the current work is doing, for the metrics and for `Work.interrupt`."""

    def __init__(self, name: StageName) -> None:
        self._name, self._work = name, current_work.get()
        self._before: StageName | None = None

    def __enter__(self) -> None:
        if self._work:
            self._before = self._work.switch(self._name)
            if self._before is None:
                self._work.helpers.add(self)

    def __exit__(self, *exception: object) -> None:
        if self._work and self._before:
            self._work.switch(self._before)
        elif self._work:
            self._work.helpers.discard(self)


def check_cancelled() -> None:
    if work := current_work.get():
        work.check()


@contextlib.contextmanager
def when_cancelled(callback: Callable[[], object]) -> Iterator[None]:
    """For a call that blocks: `callback` must make it return."""
    if work := current_work.get():
        work.on_cancel(callback)
    try:
        yield
    finally:
        if work:
            work.forget(callback)


def postpone(function: Callable[[], None]) -> None:
    """Do slow work that cannot refuse a request once all its checks have passed, where the caller allows; else now."""
    work = current_work.get()
    if work and work.postponed is not None:
        work.postponed.append(function)
        if len(work.postponed) > _MOST_POSTPONED:
            work.postponed.pop(0)()
    else:
        function()
