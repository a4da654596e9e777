"""Every step down to a slower or plainer path at load, which the allow_fallbacks setting can forbid."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from tsllm.errors import SettingsError

_allowed = ContextVar("allow_fallbacks", default=True)


class FallbackError(SettingsError):
    """A fallback was needed, and is forbidden."""


@contextlib.contextmanager
def fallbacks(*, allowed: bool) -> Iterator[None]:
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def fall_back(logger: logging.Logger, message: str, level: int = logging.WARNING) -> None:
    """Log it, or refuse it. The message says to what, and why."""
    if not _allowed.get():
        raise FallbackError(f"allow_fallbacks is false, and one is needed. {message}")
    logger.log(level, "%s", message)
