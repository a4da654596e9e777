"""The server's log: a line for each request, and what an operator must hear. Never a prompt, a reply or a key.

A thread writes it, since a reader of standard error that has stalled or gone must not stop the server.
"""

import contextlib
import json
import logging
import os
import queue
import re
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from typing import Any

from tsllm.gateway.request_record import RequestRecord

MAX_WAITING_LINES = 10_000  # later ones are dropped, and counted
_FLUSH_SECONDS = 1.0
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class AccessLog:
    def __init__(self, *, as_json: bool, descriptor: int = 2) -> None:
        self._lines: queue.Queue[logging.LogRecord] = queue.Queue(MAX_WAITING_LINES)
        self._handler = _DroppingHandler(self._lines)
        writer = _Writer(descriptor, self._handler)
        writer.setFormatter(_Formatter(as_json=as_json))
        QueueListener(self._lines, writer).start()

    def event(self, message: str, replica: str | None = None) -> None:
        """Any thread may call it."""
        self._handler.handle(_log_record(({"replica": replica} if replica else {}) | {"message": message}))

    def request(self, record: RequestRecord) -> None:
        self._handler.handle(_log_record(_fields(record)))

    def flush(self) -> None:
        """Wait a moment at most for the lines that are not written yet."""
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _FLUSH_SECONDS)


def _fields(record: RequestRecord) -> dict[str, Any]:
    fields: dict[str, Any] = {"method": record.method, "route": record.route, "status": record.status}
    fields |= {"seconds": round(record.seconds, 3), "model": record.model, "replica": record.replica, "id": record.id}
    fields |= {"failure": record.failure, "reason": record.error, "client_id": record.client_id or None}
    if (done := record.finished) and (done.prompt_tokens or done.output_tokens):
        fields |= {
            "prompt_tokens": done.prompt_tokens,
            "output_tokens": done.output_tokens,
            "tokens_per_s": round(done.output_tokens / done.seconds, 1) if done.seconds else 0.0,
            "queue_seconds": done.queue_seconds and round(done.queue_seconds, 3),
            "first_token_seconds": done.first_token_seconds and round(done.first_token_seconds, 3),
            "cached_tokens": done.cached_tokens,
            "finish_reason": done.finish_reason,
            "reply_id": done.reply_id,
        }
    fields |= {"adapter": record.adapter, "key": record.client or None}
    fields |= {"address": record.address, "trace_id": record.trace_id}
    return {name: value for name, value in fields.items() if value is not None}


def _log_record(fields: dict[str, Any]) -> logging.LogRecord:
    return logging.LogRecord("tsllm", logging.INFO, "", 0, fields, None, None)


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = record.msg
        assert isinstance(fields, dict)
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if self._as_json:
            return json.dumps({"time": time} | fields)
        if "message" in fields:
            text = ": ".join(fields.values())
        else:
            items = [item for item in fields.items() if item != ("replica", fields.get("model"))]
            text = " ".join(
                [*(str(value) for _, value in items[:3]), *(f"{name}={value}" for name, value in items[3:])]
            )
        return _CONTROL_CHARACTERS.sub(" ", f"{time} {text}")


class _DroppingHandler(QueueHandler):
    num_dropped = 0

    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        return record  # the writer's thread formats it

    def enqueue(self, record: logging.LogRecord) -> None:
        try:
            super().enqueue(record)
        except queue.Full:
            self.num_dropped += 1


class _Writer(logging.Handler):
    """Unlike StreamHandler it holds no lock while it writes: Python takes those at exit, and would hang on them."""

    def __init__(self, descriptor: int, source: _DroppingHandler) -> None:
        super().__init__()
        self._descriptor, self._source = descriptor, source
        self._num_reported = self._lines_since_report = 0

    def handle(self, record: logging.LogRecord) -> bool:
        self.emit(record)
        self._lines_since_report += 1
        dropped = self._source.num_dropped - self._num_reported
        if dropped and self._lines_since_report > MAX_WAITING_LINES // 2:  # so that a slow reader gets few of these
            self._num_reported, self._lines_since_report = self._num_reported + dropped, 0
            self.emit(_log_record({"message": f"{dropped} lines of this log were dropped, since nothing read it."}))
        return True

    def emit(self, record: logging.LogRecord) -> None:
        data = f"{self.format(record)}\n".encode(errors="backslashreplace")
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]
