"""Keeps a worker's log short. The JVM has to parse every line of it, on the engine's cores."""

import logging


def hide_chatter() -> None:
    """TorchServe's worker would log a line for every call."""
    for logger in (logging.getLogger(), logging.getLogger("ts.service")):
        logger.addFilter(_is_not_chatter)


def _is_not_chatter(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(("Backend received inference", "skip sending response"))
