"""What the gateway and a handler tell each other beside a request and its reply.

TorchServe fixes the status with the first frame, and sees a hang-up only when it sends one. So while a request's
status is not known, a handler sends the gateway empty frames, and later the real head as the body's first line.
"""

import json
from typing import NamedTuple

WAITED_HEADER = "x-tsllm-waited"  # seconds since the request reached the gateway; it also says that there is one
MODEL_HEADER = "x-tsllm-model"  # the model or the adapter that the request was routed by
CONTENT_TYPE = "application/x-tsllm-reply"
BUILTIN_CONTENT_TYPE = f"{CONTENT_TYPE}; builtin"  # what follows the head is not a GenerationHandler's own
REPLACEMENT_NOTICE = "This worker takes no more requests and will be replaced"  # starts a line of its log


class Head(NamedTuple):
    status: int
    headers: dict[str, str]
    is_stream: bool


def head(status: int, headers: dict[str, str], *, is_stream: bool) -> bytes:
    return json.dumps(Head(status, headers, is_stream)).encode() + b"\n"


def read_head(line: bytes) -> Head:
    return Head(*json.loads(line))
