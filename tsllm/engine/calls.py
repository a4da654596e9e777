"""Work that another thread hands to the engine's thread, to be done between two steps."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Work = Callable[[], Any]
BetweenSteps = Callable[[Work], "Future[Any]"]


def complete(future: "Future[Any]", work: Work) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def call_now(work: Work) -> "Future[Any]":
    """For an engine without a thread of its own, whose caller takes the steps."""
    future: Future[Any] = Future()
    complete(future, work)
    return future
