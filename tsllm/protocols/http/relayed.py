"""What the gateway and a handler tell each other along with a request and its reply.

TorchServe fixes the status with the first frame, and sees a hang-up only when it sends one. So until a request's
status is known, a handler sends the gateway empty frames. Then it sends the true head as the body's first line.
"""

import json
from typing import NamedTuple

HEADER_PREFIX = "x-tsllm-"  # the gateway drops a client's headers that start so
TICKET_HEADER = f"{HEADER_PREFIX}ticket"
ESCAPED_HEADER = f"{HEADER_PREFIX}escaped"  # for an ordinary archive: the headers that are not ASCII, as JSON
CONTENT_TYPE = "application/x-tsllm-reply"


class Ticket(NamedTuple):
    """What the gateway knows about a request."""

    id: str
    client: str  # the name of its API key
    adapter: str
    waited_seconds: float  # since it reached the gateway


class Head(NamedTuple):
    status: int
    headers: dict[str, str]
    is_stream: bool
    is_builtin: bool  # one of our APIs wrote the reply, and not a GenerationHandler's methods


def write_ticket(ticket: Ticket) -> str:
    return json.dumps(ticket, separators=(",", ":"))


def read_ticket(header: str) -> Ticket:
    return Ticket(*json.loads(header))


def head(status: int, headers: dict[str, str], *, is_stream: bool, is_builtin: bool = False) -> bytes:
    return json.dumps(Head(status, headers, is_stream, is_builtin)).encode() + b"\n"


def read_head(line: bytes) -> Head:
    return Head(*json.loads(line))
