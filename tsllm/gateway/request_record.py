"""What the gateway keeps about one request, for the log, the metrics and its span. None of it is a client's text."""

import re
import time
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import hdrs, web

from tsllm.protocols.routes import ROUTES, route_name
from tsllm.protocols.worker_events import RequestFinished

CLIENT_GONE = 499  # nginx's status for a client that has left

_CLIENT_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class TraceParent(NamedTuple):
    trace_id: str
    span_id: str
    flags: int

    @classmethod
    def parse(cls, header: str) -> "TraceParent | None":
        """As in W3C Trace Context: a malformed one is ignored, and only a later version may have more fields."""
        match = _TRACEPARENT.fullmatch(header.strip())
        return cls(match[2], match[3], int(match[4], 16)) if match and not (match[1] == "00" and match[5]) else None


@dataclass
class RequestRecord:
    id: str
    method: str
    route: str  # the route's pattern, since a client may put anything in a path
    api: str | None  # its entry in ROUTES, also under a model's URL
    client: str  # the name of its key
    address: str | None
    client_id: str | None  # its own X-Request-Id
    parent: TraceParent | None
    started_ns: int  # since the epoch
    trace_id: str | None = None
    # Known once it has been answered:
    status: int = CLIENT_GONE
    seconds: float = 0.0
    model: str | None = None
    adapter: str | None = None
    replica: str | None = None
    task: str | None = None  # of the model
    failure: str | None = None  # after the status was sent
    reason: str | None = None
    finished: RequestFinished | None = None  # the worker's account, which may come before or after that

    @classmethod
    def of(cls, request: web.Request) -> "RequestRecord":
        resource, client_id = request.match_info.route.resource, request.headers.get("X-Request-Id")
        api = route_name(request.match_info.get("route", request.path))
        parent = TraceParent.parse(request.headers.get("traceparent", ""))
        return cls(
            id=request["id"],
            method=request.method if request.method in hdrs.METH_ALL else "OTHER",
            route=resource.canonical if resource else "(unknown)",
            api=api if api in ROUTES else None,
            client=request["client"],
            address=request.remote,
            client_id=client_id if not client_id or _CLIENT_ID.fullmatch(client_id) else "(unfit)",
            parent=parent,
            started_ns=time.time_ns(),
            trace_id=parent.trace_id if parent else None,
        )

    def complete(self, request: web.Request, status: int) -> None:
        self.status, self.seconds = status, time.monotonic() - request["arrived"]
        self.model, self.adapter, self.replica = request.get("model"), request.get("adapter"), request.get("replica")
        self.failure, self.reason = request.get("failure"), request.get("reason")

    @property
    def error(self) -> str | None:
        return (self.finished and self.finished.error) or self.reason
