"""The reply that a GenerationHandler's methods write from their own thread."""

import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ts.context import Context
from ts.utils.util import PredictionException

from tsllm.engine.generation import Generation
from tsllm.errors import RequestError
from tsllm.handlers.request_context import response_head
from tsllm.handlers.scope import RequestScope
from tsllm.protocols.hooks import log_failure
from tsllm.protocols.http import relayed
from tsllm.protocols.http.reply import EVENTS, JSON, TEXT, Reply, to_json
from tsllm.work.cancellation import RequestCancelled, Stage

_MOST_UNSENT_BYTES = 4 << 20  # beyond which a stream's iterator is not asked for more


class MethodReply(Reply):
    """The status and the headers are those set when the first bytes are ready.

    Until then the reply is deferred, which hides a hang-up. A gateway gets empty frames instead, and the head in the
    body (`is_relayed`).
    """

    def __init__(self, scope: RequestScope, wake: Callable[[], None], *, is_relayed: bool) -> None:
        self.scope = scope
        super().__init__([], bytes, relayed.CONTENT_TYPE)
        self.is_deferred = scope.hides_hang_up = not is_relayed
        self._wake = wake
        self._is_relayed = is_relayed
        self._changed = threading.Condition()
        self._unsent = bytearray()
        self._own_type: str | None = None  # set with the head
        self._is_written = False
        scope.on_cancel(self._end)

    @property
    def generations(self) -> list[Generation]:
        return self.scope.generations

    def drain(self) -> bytes:
        with self._changed:
            data, self._unsent = bytes(self._unsent), bytearray()
            self.done = self._is_written
            self._changed.notify()
        return data

    def write(self, context: Context, make: Callable[[], Any]) -> None:
        """Run the handler's methods, and send what they give or raise."""
        try:
            with Stage("handler"):
                result = make()
                if isinstance(result, Iterator):
                    self._write_all(context, result)
                elif self._own_type is None:
                    self._start(*response_head(context), *_encoded(result), is_stream=False)
                else:
                    self.write_piece(context, result)
        except RequestCancelled:
            pass
        except BaseException as error:  # sys.exit() too, or the client would wait for ever
            self._fail(error)
        finally:
            self.scope.cancel()  # whatever it has left running

    def write_piece(self, context: Context, piece: Any) -> None:
        """Text and bytes go as they are. Anything else is JSON: a line, or an event if that is the content type."""
        status, headers = response_head(context) if self._own_type is None else (0, {})
        data, content_type = _encoded(piece)
        if content_type == JSON:
            is_event = (self._own_type or headers.get("content-type", "")).startswith(EVENTS)
            data, content_type = b"data: %s\n\n" % data if is_event else data + b"\n", "application/x-ndjson"
        if self._own_type is None:
            self._start(status, headers, data, content_type, is_stream=True)
        else:
            self._append(data)
        self.scope.handler_seconds = 0
        self.scope.check()

    def _write_all(self, context: Context, pieces: Iterator[Any]) -> None:
        try:
            for piece in pieces:
                self.write_piece(context, piece)
            self.write_piece(context, "")
        finally:
            getattr(pieces, "close", bool)()

    def _end(self) -> None:
        """The reply ends with its scope, whether or not the methods have returned."""
        with self._changed:
            if self.scope.error:
                self._fail(self.scope.error)
            self._is_written = True
            self.is_deferred = False
            self._changed.notify_all()
        self._wake()

    def _start(self, status: int, headers: dict[str, str], data: bytes, content_type: str, *, is_stream: bool) -> None:
        with Stage("client"), self._changed:
            if self._is_written:
                return
            self._own_type = headers.pop("content-type", content_type)
            if self._is_relayed:
                data = relayed.head(status, headers | {"content-type": self._own_type}, is_stream=is_stream) + data
            else:
                self.status, self.headers, self.content_type = status, headers, self._own_type
            self._append(data)
            if is_stream:
                self.is_deferred = self.scope.hides_hang_up = False
                self._wake()

    def _append(self, data: bytes) -> None:
        with Stage("client"), self._changed:
            self._changed.wait_for(lambda: len(self._unsent) < _MOST_UNSENT_BYTES or self.scope.is_cancelled)
            if not self._is_written:
                self._unsent += data

    def _fail(self, error: BaseException) -> None:
        """In the form of TorchServe's own errors, which the clients of a ported handler know."""
        if self._is_written:
            return
        if isinstance(error, PredictionException):
            is_status = isinstance(error.error_code, int) and 200 <= error.error_code <= 599
            self.error = RequestError(str(error.message), status=error.error_code if is_status else 500, code="handler")
        elif isinstance(error, RequestError):
            self.error = error
        else:
            log_failure("The handler", error)
            self.error = RequestError(f"The handler raised {type(error).__name__}: {error}", status=500, code="handler")
        data = to_json({"code": self.error.status, "type": type(error).__name__, "message": str(self.error)})
        if self._own_type is None:
            self._start(self.error.status, {}, data, JSON, is_stream=False)
        else:
            self._append(
                b"event: error\ndata: %s\n\n" % data if self._own_type.startswith(EVENTS) else b"\n%s\n" % data
            )


def _encoded(value: Any) -> tuple[bytes, str]:
    if isinstance(value, bytes | bytearray):
        return bytes(value), "application/octet-stream"
    if isinstance(value, str):
        return value.encode(errors="replace"), TEXT
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_listed).encode(errors="replace"), JSON
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"The handler's reply must be text, bytes, JSON or an iterator: {error}", status=500
        ) from None


def _listed(value: Any) -> Any:
    """NumPy's and torch's arrays and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()
