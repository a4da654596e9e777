"""One request across the many calls in which TorchServe shows it to a handler."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from tsllm.errors import RequestError
from tsllm.protocols.body import Call
from tsllm.protocols.envelopes import error_body
from tsllm.protocols.hooks import log_failure
from tsllm.protocols.reply import JSON, EventReply, Reply
from tsllm.protocols.served import Served

# TorchServe restarts a worker that sends more than max_response_size, 6.5 MB by default, for one row.
MAX_FRAME_BYTES = 1 << 20
MAX_GRPC_REPLY_BYTES = 4_000_000  # also under the 4 MiB that gRPC's clients accept by default


class Frame(NamedTuple):
    data: bytes
    status: int
    content_type: str
    stop: bool | None  # for TorchServe: False continues, True ends a stream, None is an ordinary reply


class Exchange:
    """The first frame fixes the status, so none is sent until the request is known to be good."""

    def __init__(self, served: Served, call: Call, opening: Future[Reply]) -> None:
        self.opening = opening
        self.arrived = time.perf_counter()
        self.reply: Reply | None = None
        self.error: RequestError | None = None
        self._served = served
        self._call = call
        self._started = False
        self._complete = False
        self._unsent = bytearray()

    @property
    def has_backlog(self) -> bool:
        return bool(self._unsent) and not self._call.grpc

    def next_frame(self) -> Frame | None:
        """None defers the reply: the frontend hears nothing of this request, and will show it again."""
        if not self.opening.done():
            return None
        if not self._complete:
            self._collect()
        failed = self.error is not None and not self._started
        status = self.error.status if self.error and failed else 200
        content_type = self.reply.content_type if self.reply and not failed else JSON
        if self._call.grpc:  # one frame, ended as a stream: anything else hangs the call or kills the worker
            return Frame(bytes(self._unsent), status, content_type, True) if self._complete else None

        data = bytes(self._unsent[:MAX_FRAME_BYTES])
        del self._unsent[:MAX_FRAME_BYTES]
        last = self._complete and not self._unsent
        # True on a first frame hangs the client, and so does None on the last of several.
        stop = (True if self._started else None) if last else False
        self._started = True
        return Frame(data, status, content_type, stop)

    def _collect(self) -> None:
        try:
            self.reply = self.opening.result()
            self._unsent += self.reply.drain()
            self._complete = self.reply.done
            if self._call.grpc and len(self._unsent) > MAX_GRPC_REPLY_BYTES:
                raise RequestError(f"The reply is over the {MAX_GRPC_REPLY_BYTES} bytes that gRPC can carry; use HTTP.")
        except RequestError as error:
            self._fail(error)
        except Exception as error:
            log_failure("A request", error)
            self._fail(RequestError(f"The request failed with {type(error).__name__}: {error}", status=500))

    def _fail(self, error: RequestError) -> None:
        self.error, self._complete = error, True
        if self._started and isinstance(self.reply, EventReply):
            self._unsent += self.reply.failure(error)
        else:
            self._unsent[:] = error_body(self._served, self._call, error)
