"""A TorchServe context that holds one request, at index 0."""

import copy
import io
import re
import struct
from collections.abc import Callable

from ts.context import Context, RequestProcessor

from tsllm.errors import RequestError, shown
from tsllm.protocols.http.relayed import TICKET_HEADER

_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")
_HEADER_VALUE = re.compile(r"[ -~]{0,4096}")
_FRAMING = ("content-length", "transfer-encoding", "connection", "ts_stream_next")


def context_for(batch: Context, row: int, on_piece: Callable[[bytes], None]) -> Context:
    """A copy that the request's own thread may keep. `on_piece` gets what send_intermediate_predict_response sends."""
    context = copy.copy(batch)
    context.request_ids = {0: batch.request_ids[row]}
    headers = dict(batch.get_all_request_header(row))
    if headers.pop(TICKET_HEADER, None):  # the gateway's own, which are not the handler's to see or to echo
        headers.pop("Authorization", None)
    context.request_processor = [RequestProcessor(headers)]
    context.stopping_criteria = None
    context.metrics = copy.copy(batch.metrics)
    context.metrics.request_ids = context.request_ids
    context.cl_socket = _PieceSocket(on_piece)
    return context


def response_head(context: Context) -> tuple[int, dict[str, str]]:
    """The status and the headers that a handler has set, with the names in lower case."""
    status = context.get_response_status(0)[0] or 200
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise RequestError(f"The handler set the status {shown(status)}, and one is from 200 to 599.", status=500)
    headers = {str(name).lower(): str(value) for name, value in context.get_response_headers(0).items()}
    for name, value in headers.items():
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise RequestError(f"The handler's header {shown(name)} is not 4,096 printable ASCII at most.", status=500)
    return status, {name: value for name, value in headers.items() if name not in _FRAMING}


class _PieceSocket:
    """Stands in for the worker's socket, on which a second thread's frames would corrupt the batch's."""

    def __init__(self, on_piece: Callable[[bytes], None]) -> None:
        self._on_piece = on_piece

    def sendall(self, frame: bytes) -> None:
        """Takes the body out of a frame of ts.protocol.otf_message_handler.create_predict_response."""
        stream = io.BytesIO(frame)

        def number() -> int:
            return int(struct.unpack("!i", stream.read(4))[0])

        def fields(count: int) -> list[bytes]:
            return [stream.read(number()) for _ in range(count)]

        number(), fields(3)  # the call's status; its message, the request's id and the content type
        number(), fields(1)  # the row's status, and its phrase
        fields(2 * number())  # the headers
        self._on_piece(fields(1)[0])
