"""One request across the many calls in which TorchServe shows it to a handler."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tsllm.errors import RequestError
from tsllm.protocols.body import Call
from tsllm.protocols.envelopes import error_body, is_grpc_infer
from tsllm.protocols.hooks import log_failure
from tsllm.protocols.reply import JSON, EventReply, Reply
from tsllm.protocols.served import Served

# TorchServe restarts a worker that sends more than max_response_size, 6.5 MB by default, for one row.
MAX_FRAME_BYTES = 1 << 20
MAX_GRPC_REPLY_BYTES = 4_000_000  # also under the 4 MiB that gRPC's clients accept by default
_MOST_UNSENT_BYTES = 8 << 20  # beyond which a reply is not read further until some has gone


Read = Callable[[], bytes]


class Frame(NamedTuple):
    data: bytes
    status: int
    content_type: str
    stop: bool | None  # for TorchServe: False continues, True ends a stream, None is an ordinary reply
    headers: dict[str, str]


class Exchange:
    """The first frame fixes the status, so none is sent until the request is known to be good.

    `run_aside` runs a function on another thread. It is given where reading a reply calls the user's `edit_reply`.
    """

    def __init__(
        self, served: Served, call: Call, opening: Future[Reply], run_aside: Callable[[Read], Future[bytes]] | None
    ) -> None:
        self.opening = opening
        self.arrived = call.arrived
        self.reply: Reply | None = None
        self.error: RequestError | None = None
        self._served = served
        self._call = call
        self._run_aside = run_aside
        self._reading: Future[bytes] | None = None
        self._started = False
        self._complete = False
        self._unsent = bytearray()

    @property
    def has_backlog(self) -> bool:
        return bool(self._unsent) and not self._call.grpc

    def next_frame(self) -> Frame | None:
        """None defers the reply: the frontend hears nothing of this request, and will show it again."""
        if not self.opening.done() or (not self.opening.exception() and self.opening.result().is_deferred):
            return None
        if not self._complete and len(self._unsent) < _MOST_UNSENT_BYTES:
            self._collect()
        failed = self.error is not None and not self._started
        status, content_type, headers = self.error.status if self.error else 200, JSON, {}
        if self.reply and not failed:
            status, content_type, headers = self.reply.status, self.reply.content_type, self.reply.headers
        if self._call.grpc:  # one frame, ended as a stream: anything else hangs the call or kills the worker
            return Frame(bytes(self._unsent), status, content_type, True, headers) if self._complete else None

        data = bytes(self._unsent[:MAX_FRAME_BYTES])
        del self._unsent[:MAX_FRAME_BYTES]
        last = self._complete and not self._unsent
        # True on a first frame hangs the client, and so does None on the last of several.
        stop = (True if self._started else None) if last else False
        self._started = True
        return Frame(data, status, content_type, stop, headers)

    def _collect(self) -> None:
        try:
            self.reply = self.opening.result()
            if (data := self._read(self.reply)) is None:
                return
            self._unsent += data
            self._complete = self.reply.done
            if self.reply.error and is_grpc_infer(self._call):
                raise self.reply.error
            if self._call.grpc and len(self._unsent) > MAX_GRPC_REPLY_BYTES:
                raise RequestError(f"The reply is over the {MAX_GRPC_REPLY_BYTES} bytes that gRPC can carry; use HTTP.")
        except RequestError as error:
            self._fail(error)
        except Exception as error:
            log_failure("A request", error)
            self._fail(RequestError(f"The request failed with {type(error).__name__}: {error}", status=500))

    def _read(self, reply: Reply) -> bytes | None:
        """None while an edit is due or running. An edited reply has nothing to send before that."""
        if not (self._run_aside and reply.choices):
            return reply.drain()
        if self._reading is None and all(generation.finish_reason for generation in reply.generations):
            self._reading = self._run_aside(reply.drain)
        if self._reading is None or not self._reading.done():
            return None
        reading, self._reading = self._reading, None
        return reading.result()

    def _fail(self, error: RequestError) -> None:
        self.error, self._complete = error, True
        if self._started and isinstance(self.reply, EventReply):
            self._unsent += self.reply.failure(error)
        else:
            self._unsent[:] = error_body(self._served, self._call, error)
