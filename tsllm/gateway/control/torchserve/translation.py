"""Turns a WorkerRequest into a call of TorchServe, and its response into a reply with the true status."""

import json
import re
from collections.abc import AsyncIterator

import aiohttp

from tsllm.errors import RequestError, shown
from tsllm.gateway.control.worker import WorkerLostError, WorkerReply, WorkerRequest
from tsllm.protocols.http import relayed

MAX_HEADER_BYTES = 6000  # of a client's; TorchServe takes 8,192 in all

_HOP_BY_HOP = r"connection|keep-alive|upgrade|te|trailer|transfer-encoding|content-length|proxy-.*"
# The client's secrets, and the headers that TorchServe or our handlers would obey.
_NEVER = (
    rf"{_HOP_BY_HOP}|authorization|x-api-key|cookie|host|expect|url_path|describe|explain|{relayed.HEADER_PREFIX}.*"
)
_NOT_FOR_ORDINARY = re.compile(rf"{_NEVER}|ts_(?!request_sequence_).*", re.IGNORECASE)
_NOT_FOR_OURS = re.compile(rf"{_NEVER}|ts_.*|content-(?!type$).*|accept-encoding", re.IGNORECASE)
_PRINTABLE = re.compile(r"[\t -~]*")
_NOT_FOR_CLIENTS = re.compile(rf"{_HOP_BY_HOP}|ts_stream_next|x-request-id", re.IGNORECASE)


def request_path(request: WorkerRequest, name: str, version: str) -> str:
    api = "explanations" if request.kind == "explain" else "predictions"
    return f"{api}/{name}/{version}/{request.route}".rstrip("/")


def request_headers(request: WorkerRequest, *, is_ordinary: bool) -> dict[str, str]:
    dropped = _NOT_FOR_ORDINARY if is_ordinary else _NOT_FOR_OURS
    headers = {str(name): value for name, value in request.headers.items() if not dropped.fullmatch(name)}
    _check_headers(headers := _escaped(headers) if is_ordinary else headers)
    if is_ordinary:
        return headers | ({"describe": "True"} if request.kind == "describe" else {})
    ticket = relayed.Ticket(request.id, request.client, request.adapter or "", round(request.waited_seconds, 4))
    return headers | {relayed.TICKET_HEADER: relayed.write_ticket(ticket)}


def ordinary_reply(response: aiohttp.ClientResponse) -> WorkerReply:
    """As stock TorchServe gives it."""
    _check_size(response)
    headers = {name.lower(): value for name, value in response.headers.items() if not _NOT_FOR_CLIENTS.fullmatch(name)}
    return WorkerReply(response.status, headers, "ts_stream_next" in response.headers, _chunks(response))


async def our_reply(response: aiohttp.ClientResponse) -> WorkerReply:
    """Our handlers send the true head as the body's first line. Any other response is TorchServe's own."""
    if response.headers.get("Content-Type") != relayed.CONTENT_TYPE:
        _check_size(response)
        error = WorkerLostError()
        raise RequestError(f"{error} (TorchServe answered 503.)", status=503) if response.status == 503 else error
    try:
        line = await response.content.readline()
    except (aiohttp.ClientError, ValueError):
        raise WorkerLostError from None
    if not line.endswith(b"\n"):
        raise WorkerLostError
    head = relayed.read_head(line)
    headers = {name.lower(): value for name, value in head.headers.items()}
    return WorkerReply(head.status, headers, head.is_stream, _chunks(response), is_builtin=head.is_builtin)


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    read = response.content.readany
    try:
        while chunk := await read():
            yield chunk
    except aiohttp.ClientError:
        raise WorkerLostError from None


def _check_size(response: aiohttp.ClientResponse) -> None:
    """TorchServe's own 413 is empty and has no request id."""
    if response.status == 413 and "x-request-id" not in response.headers:
        raise RequestError("The body is over the max_request_size that --ts-config sets.", status=413)


def _escaped(headers: dict[str, str]) -> dict[str, str]:
    """Our HTTP client can send only UTF-8. These reach the handler as under stock TorchServe, which reads Latin-1."""
    raw = {name: value.encode(errors="surrogateescape") for name, value in headers.items() if not value.isascii()}
    if not raw:
        return headers
    escaped = json.dumps({name: value.decode("latin-1") for name, value in raw.items()})
    return {name: value for name, value in headers.items() if name not in raw} | {relayed.ESCAPED_HEADER: escaped}


def _check_headers(headers: dict[str, str]) -> None:
    if sum(len(name) + len(value) + 4 for name, value in headers.items()) > MAX_HEADER_BYTES:
        raise RequestError(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.", status=431)
    if wrong := [name for name, value in headers.items() if not _PRINTABLE.fullmatch(value)]:
        raise RequestError(f"The header {shown(wrong[0])} is not printable ASCII.")
