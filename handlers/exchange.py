"""One request across the many calls in which TorchServe shows it to a handler."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tsllm.errors import RequestError
from tsllm.handlers.method_reply import MethodReply
from tsllm.handlers.scope import RequestScope
from tsllm.protocols.hooks import log_failure
from tsllm.protocols.http import relayed
from tsllm.protocols.http.body import Call
from tsllm.protocols.http.reply import EVENTS, JSON, TEXT, EventReply, Reply
from tsllm.protocols.predict.envelopes import error_body, is_grpc_infer
from tsllm.protocols.routes import error_form
from tsllm.protocols.served import Served

# TorchServe restarts a worker that sends more than max_response_size, 6.5 MB by default, for one row.
MAX_FRAME_BYTES = 1 << 20
MAX_GRPC_REPLY_BYTES = 4_000_000  # also under the 4 MiB that gRPC's clients accept by default
_MOST_UNSENT_BYTES = 8 << 20  # beyond which a reply is not read further until some has gone
# With every slot taken, how long a request may hold one without a frame, which would show that its client has gone.
CROWDED_SECONDS = 2.0
CROWDED_HOOK_SECONDS = 10.0

Read = Callable[[], bytes]


class Frame(NamedTuple):
    data: bytes
    status: int
    content_type: str
    stop: bool | None  # for TorchServe: False continues, True ends a stream, None is an ordinary reply
    headers: dict[str, str]


class Exchange:
    """The first frame fixes the status, so that is held back until the request is known to be good.

    `run_aside` runs a function on another thread. It is given where reading a reply calls the user's `edit_reply`.
    """

    def __init__(
        self,
        served: Served,
        call: Call,
        scope: RequestScope,
        opening: Future[Reply],
        run_aside: Callable[[Read], Future[bytes]] | None,
    ) -> None:
        self.scope = scope
        self.arrived = call.arrived
        self.reply: Reply | None = None
        self.error: RequestError | None = None
        self._served = served
        self._call = call
        self._opening = opening
        self._admitted = time.monotonic()
        self._run_aside = run_aside
        self._reading: Future[bytes] | None = None
        self._early_type: str | None = None  # of the empty frames that went before the status was known
        self._started = False
        self._complete = False
        self._unsent = bytearray()

    @property
    def failure(self) -> RequestError | None:
        """The error that the request has been answered with, here or by its reply."""
        return self.error or (self.reply.error if self.reply else None)

    @property
    def has_backlog(self) -> bool:
        return bool(self._unsent) and not self._call.grpc

    def next_frame(self, *, is_crowded: bool) -> Frame | None:
        """None defers the reply: the frontend hears nothing of this request, and will show it again."""
        opening = self._opening
        reply = opening.result() if opening.done() and not opening.exception() else None
        if self.scope.error and not isinstance(reply, MethodReply):
            if not self._complete:
                self._fail(self.scope.error)
        elif not opening.done():
            return self._early_frame(is_crowded=is_crowded)
        elif reply and reply.is_deferred:
            return None
        elif not self._complete and len(self._unsent) < _MOST_UNSENT_BYTES:
            self._collect()
        failed = self.error is not None and not self._started
        status, content_type, headers = self.error.status if self.error else 200, JSON, {}
        if self.reply and not failed:
            status, content_type, headers = self.reply.status, self.reply.content_type, self.reply.headers
        if self._call.grpc:  # one frame, ended as a stream: anything else hangs the call or kills the worker
            return Frame(bytes(self._unsent), status, content_type, True, headers) if self._complete else None

        if self._call.is_relayed and not isinstance(reply, MethodReply):  # which writes its own head
            if not self._started:
                is_stream = content_type == EVENTS
                if not (is_stream or self._complete):  # an unstreamed reply may still fail
                    return self._early_frame(is_crowded=is_crowded)
                headers = headers | {"content-type": content_type}
                self._unsent[:0] = relayed.head(status, headers, is_stream=is_stream, is_builtin=True)
            status, content_type, headers = 200, relayed.CONTENT_TYPE, {}
        data = bytes(self._unsent[:MAX_FRAME_BYTES])
        del self._unsent[:MAX_FRAME_BYTES]
        last = self._complete and not self._unsent
        # True on a first frame hangs the client, and so does None on the last of several.
        stop = (True if self._started or self._early_type else None) if last else False
        self._started = True
        return Frame(data, status, content_type, stop, headers)

    def _early_frame(self, *, is_crowded: bool) -> Frame | None:
        """An empty frame, by which TorchServe sees a hang-up. Without a gateway, it fixes the status at 200."""
        call, patience = self._call, CROWDED_HOOK_SECONDS if self.scope.stage == "handler" else CROWDED_SECONDS
        if call.is_relayed:
            self._early_type = relayed.CONTENT_TYPE
        elif is_crowded and not call.grpc and time.monotonic() - self._admitted > patience:
            self._early_type = self._early_type or _expected_type(call)
        return Frame(b"", 200, self._early_type, False, {}) if self._early_type else None

    def _collect(self) -> None:
        try:
            self.reply = self._opening.result()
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
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._fail(self.scope.error or as_failure(error))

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
        elif self._early_type == EVENTS:
            self._unsent += error_form(self._call.route).event(error)
        else:
            self._unsent[:] = error_body(self._served, self._call, error)


def as_failure(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        error.__traceback__ = error.__context__ = error.__cause__ = None  # whose frames hold the request's data
        return error
    log_failure("A request", error)
    return RequestError(f"The request failed with {type(error).__name__}: {error}", status=500)


def _expected_type(call: Call) -> str:
    """The content type that a request's reply will have, as far as that shows before the request is read."""
    body = call.fields.get("body", call.fields.get("data"))
    if isinstance(body, dict):
        return EVENTS if body.get("stream") else JSON
    return JSON if call.route or "json" in call.content_type else TEXT
