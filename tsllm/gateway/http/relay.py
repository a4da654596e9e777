"""Passes TorchServe's reply on to the client, and turns its ways of failing into proper errors."""

import asyncio
import contextlib
import json
import time

import aiohttp
from aiohttp import web

from tsllm.errors import RequestError
from tsllm.gateway.http.errors import form_for
from tsllm.protocols.http import relayed
from tsllm.protocols.http.reply import EVENTS, JSON

_MOST_HELD_BYTES = 8 << 20  # of an unstreamed reply; a larger one is passed on as it comes
# In all, for one reply. While a client does not read, the JVM holds what is generated, so this bounds that.
MAX_BLOCKED_SECONDS = 30.0
LOST = "The worker failed during this request. Try again."
_ERROR_STARTS = (b'{"error":{"message":', b'{"type":"error","error":')  # OpenAI's and Anthropic's
_SLICE_BYTES = 1 << 16


class ClientWriter:
    """Cuts off a client that keeps its reply waiting for too long."""

    def __init__(self, request: web.Request, status: int, headers: dict[str, str]) -> None:
        self.response = web.StreamResponse(status=status, headers=headers)
        self._request = request
        self._patience = MAX_BLOCKED_SECONDS

    async def write(self, data: bytes) -> None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._patience):
                if not self.response.prepared:
                    await self.response.prepare(self._request)
                for at in range(0, len(data), _SLICE_BYTES):
                    await self.response.write(data[at : at + _SLICE_BYTES])
        except TimeoutError:
            if self._request.transport:
                self._request.transport.abort()
            raise ConnectionResetError("the client reads too slowly") from None
        if (blocked := time.monotonic() - started) > 0.005:
            self._patience -= blocked


async def relay(request: web.Request, upstream: aiohttp.ClientResponse, headers: dict[str, str]) -> web.StreamResponse:
    status, content_type = upstream.status, upstream.headers.get("Content-Type", JSON)
    if content_type == relayed.BUILTIN_CONTENT_TYPE:
        head = await _read_head(upstream)
        status, content_type = head.status, head.headers["content-type"]
    headers = headers | {"Content-Type": content_type}
    if content_type.startswith(EVENTS):
        return await _relay_events(request, upstream, status, headers)
    if content_type.startswith(relayed.CONTENT_TYPE):
        return await _relay_own(request, upstream, headers)
    status, body = await read_whole(upstream, status, content_type)
    if not upstream.content.at_eof():
        return await _pass_on(request, body, upstream, status, headers)
    return await _send(request, status, body, headers if status == 200 else headers | {"Content-Type": JSON})


async def _read_head(upstream: aiohttp.ClientResponse) -> relayed.Head:
    line = await upstream.content.readline()
    if not line.endswith(b"\n"):
        raise RequestError(LOST, status=502, code="worker_lost")
    return relayed.read_head(line)


async def _relay_events(
    request: web.Request, upstream: aiohttp.ClientResponse, status: int, headers: dict[str, str]
) -> web.StreamResponse:
    """Only whole events are passed on, so that an error can follow at any point."""
    writer = ClientWriter(request, status, headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    unfinished = b""
    try:
        while True:
            try:
                chunk = await upstream.content.readany()
            except aiohttp.ClientError:
                request["failure"] = "worker lost"
                await writer.write(form_for(request).event(RequestError(LOST, status=502)))
                break
            if not chunk:
                break
            events, end, unfinished = (unfinished + chunk).rpartition(b"\n\n")
            await writer.write(events + end)
    except asyncio.CancelledError:
        if request.transport and not request.transport.is_closing():  # the server is stopping, not the client
            with contextlib.suppress(OSError):
                async with asyncio.timeout(0.1):
                    await writer.write(form_for(request).event(RequestError("The server is stopping.", status=503)))
                    await writer.response.write_eof()
        raise
    except ConnectionError:
        request["failure"] = "client lost"
    return writer.response


async def _relay_own(
    request: web.Request, upstream: aiohttp.ClientResponse, headers: dict[str, str]
) -> web.StreamResponse:
    """A GenerationHandler's reply, whose first line is its real head. A stream that fails is broken off."""
    head = await _read_head(upstream)
    headers = {name.lower(): value for name, value in headers.items()} | head.headers
    if head.is_stream:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"} | headers
        return await _pass_on(request, b"", upstream, head.status, headers)
    body = await _read_start(upstream)
    if not upstream.content.at_eof():
        return await _pass_on(request, body, upstream, head.status, headers)
    return await _send(request, head.status, body, headers)


async def _pass_on(
    request: web.Request, start: bytes, upstream: aiohttp.ClientResponse, status: int, headers: dict[str, str]
) -> web.StreamResponse:
    writer = ClientWriter(request, status, headers)
    try:
        await writer.write(start)
        async for chunk in upstream.content.iter_any():
            await writer.write(chunk)
    except (ConnectionError, aiohttp.ClientError):
        is_open = request.transport is not None and not request.transport.is_closing()
        request["failure"] = "worker lost" if is_open else "client lost"
        if request.transport:
            request.transport.abort()
    return writer.response


async def _read_start(upstream: aiohttp.ClientResponse) -> bytes:
    """The body, unless it is too large to hold."""
    body = bytearray()
    while len(body) < _MOST_HELD_BYTES and (chunk := await upstream.content.readany()):
        body += chunk
    return bytes(body)


async def read_whole(upstream: aiohttp.ClientResponse, status: int, content_type: str) -> tuple[int, bytes]:
    """A failure after the first frame comes under status 200, or as a reset. Here it gets a status of its own."""
    body = await _read_start(upstream)
    if own_status := _status_of_error(body, content_type):
        return (own_status if status == 200 else status), body
    if status == 413:
        raise RequestError("The body is over the max_request_size that --ts-config sets.", status=413)
    if status != 200:  # not the handler's, but TorchServe's own
        raise RequestError(f"{LOST} (TorchServe answered {status}.)", status=503 if status == 503 else 502)
    return 200, body


def _status_of_error(body: bytes, content_type: str) -> int | None:
    """None unless the body is one of the handler's errors. Plain text might only begin like one."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if body.startswith(_ERROR_STARTS):
            return 400 if json.loads(body)["error"]["type"] == "invalid_request_error" else 500
    return 500 if content_type.startswith(JSON) and body.startswith(b'{"error":"') else None  # KServe v2's


async def _send(request: web.Request, status: int, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
    if len(body) <= _SLICE_BYTES:
        return web.Response(status=status, body=body, headers=headers)
    writer = ClientWriter(request, status, headers | {"Content-Length": str(len(body))})
    try:
        await writer.write(body)
    except ConnectionError:
        request["failure"] = "client lost"
    return writer.response
