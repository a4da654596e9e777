"""The server's log: a line for each request, and what an operator must hear. Never a prompt or a key."""

import asyncio
import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from tsllm.gateway.stderr import LineWriter
from tsllm.protocols.http.relayed import REPLACEMENT_NOTICE
from tsllm.torchserve.log import Record, replica_of

SETTLE_SECONDS = 0.1  # for the worker's own line about a request to come by way of the JVM
_SUMMARY = re.compile(r"Request (\S+): (\d+) prompt tokens, (\d+) generated in \S+ s, ([\d.]+) tokens/s(?:; ?(.*))?")
_FAILURE = re.compile(r"Request (\S+) failed with \d+ after \S+ s; (.*)")
_CLIENT_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_WORTH_SHOWING = re.compile(
    r"Memory plan:|Not the |\w+ runner ready|max_model_len is|dtype is|"
    r"Falling back|Warning:|A \w+ failed|.{1,40} raised \w+:$"
)
_MOST_SUMMARIES = 4096


class AccessLog(logging.Handler):
    """It also takes the HTTP library's log, whose own messages can quote a request."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__(logging.WARNING)
        self._as_json = as_json
        self._stderr = LineWriter()
        self._summaries: dict[str, dict[str, Any]] = {}  # by request id

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.exc_info[0] if record.exc_info else None
        self.event(f"A connection failed{f' with {kind.__name__}' if kind else ''}.")

    def flush(self) -> None:
        self._stderr.flush()

    def event(self, message: str) -> None:
        self._write({"message": message}, message)

    def worker(self, record: Record) -> None:
        if record.logger != "MODEL_LOG":
            return
        if summary := _summary(record.message):
            self._summaries[summary[0]] = summary[1]
            if len(self._summaries) > _MOST_SUMMARIES:  # of requests that came another way
                del self._summaries[next(iter(self._summaries))]
        elif _WORTH_SHOWING.match(record.message) or record.message.startswith(REPLACEMENT_NOTICE):
            replica = replica_of(record.thread)
            self._write({"replica": replica, "message": record.message}, f"{replica}: {record.message}")

    def request(self, request: web.Request, status: int, seconds: float) -> None:
        """The path is the route's own, since a client may put anything in one."""
        resource = request.match_info.route.resource
        fields: dict[str, Any] = {"method": request.method, "route": resource.canonical if resource else "(unknown)"}
        fields |= {"status": status, "seconds": round(seconds, 3)}
        fields |= {key: request[key] for key in ("model", "replica", "id", "failure", "reason") if key in request}
        if client_id := request.headers.get("X-Request-Id"):
            fields["client_id"] = client_id if _CLIENT_ID.fullmatch(client_id) else "(unfit)"

        def write() -> None:
            fields.update(self._summaries.pop(fields.get("id", ""), {}))
            rest = (
                f"{key}={value}"
                for key, value in [*fields.items()][3:]
                if (key, value) != ("replica", fields.get("model"))
            )
            self._write(fields, " ".join([fields["method"], fields["route"], str(status), *rest]))

        asyncio.get_running_loop().call_later(SETTLE_SECONDS, write)

    def _write(self, fields: dict[str, Any], text: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = (
            json.dumps({"time": now} | fields)
            if self._as_json
            else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", f"{now} {text}")
        )
        self._stderr.write(line)
        if dropped := self._stderr.take_dropped():
            self.event(f"{dropped} lines of this log were dropped, since nothing read it.")


def _summary(line: str) -> tuple[str, dict[str, Any]] | None:
    """A request's id and fields, from the line of handlers/summary.py."""
    if match := _SUMMARY.fullmatch(line):
        counts = {"prompt_tokens": int(match[2]), "output_tokens": int(match[3]), "tokens_per_s": float(match[4])}
        return match[1], counts | _pairs(match[5] or "")
    return (match[1], _pairs(match[2])) if (match := _FAILURE.fullmatch(line)) else None


def _pairs(text: str) -> dict[str, Any]:
    numbers = re.findall(r"(\w+)=(-?\d+(?:\.\d+)?)(?!\S)", text)
    words = dict(re.findall(r"(\w+)=(\S+)", text))
    return words | {key: float(value) if "." in value else int(value) for key, value in numbers}
