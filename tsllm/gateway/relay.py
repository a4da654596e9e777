"""Passes TorchServe's reply on to the client, and turns its ways of failing into proper errors."""

import asyncio
import contextlib
import json
import time

import aiohttp
from aiohttp import web

from tsllm.errors import RequestError
from tsllm.gateway.errors import form_for
from tsllm.protocols import relayed

MAX_REPLY_BYTES = 256 << 20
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


async def relay_events(
    request: web.Request, upstream: aiohttp.ClientResponse, headers: dict[str, str]
) -> web.StreamResponse:
    """Only whole events are passed on, so that an error can follow at any point."""
    writer = ClientWriter(request, upstream.status, headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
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


async def relay_own(
    request: web.Request, upstream: aiohttp.ClientResponse, headers: dict[str, str]
) -> web.StreamResponse:
    """A GenerationHandler's reply, whose first line is its real head. A stream that fails is broken off."""
    line = await upstream.content.readline()
    if not line.endswith(b"\n"):
        raise RequestError(LOST, status=502, code="worker_lost")
    head = relayed.read_head(line)
    headers = {name.lower(): value for name, value in headers.items()} | head.headers
    if not head.is_stream:
        return await _send(request, head.status, await _read(upstream), headers)
    writer = ClientWriter(request, head.status, {"cache-control": "no-cache", "x-accel-buffering": "no"} | headers)
    try:
        await writer.write(b"")
        async for chunk in upstream.content.iter_any():
            await writer.write(chunk)
    except (ConnectionError, aiohttp.ClientError):
        is_open = request.transport is not None and not request.transport.is_closing()
        request["failure"] = "worker lost" if is_open else "client lost"
        if request.transport:
            request.transport.abort()
    return writer.response


async def _read(upstream: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in upstream.content.iter_any():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise RequestError(f"The reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB. Stream it.", status=502)
    return bytes(body)


async def read_whole(upstream: aiohttp.ClientResponse) -> tuple[int, bytes]:
    """A failure after the first frame comes under status 200, or as a reset. Here it gets a status of its own."""
    body = await _read(upstream)
    if _is_handlers_error(body, upstream.content_type):
        return (500 if upstream.status == 200 else upstream.status), body
    if upstream.status != 200:  # not the handler's, but TorchServe's own
        raise RequestError(
            f"{LOST} (TorchServe answered {upstream.status}.)", status=503 if upstream.status == 503 else 502
        )
    return 200, body


def _is_handlers_error(body: bytes, content_type: str) -> bool:
    """Plain text might only begin like one."""
    with contextlib.suppress(ValueError, AttributeError):
        if body.startswith(_ERROR_STARTS):
            return bool(json.loads(body)["error"].keys() >= {"message", "type"})
    return content_type == "application/json" and body.startswith(b'{"error":"')  # KServe v2's


async def send_whole(request: web.Request, status: int, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
    if status != 200:
        headers = headers | {"Content-Type": "application/json"}
    return await _send(request, status, body, headers)


async def _send(request: web.Request, status: int, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
    if len(body) <= _SLICE_BYTES:
        return web.Response(status=status, body=body, headers=headers)
    writer = ClientWriter(request, status, headers | {"Content-Length": str(len(body))})
    try:
        await writer.write(body)
    except ConnectionError:
        request["failure"] = "client lost"
    return writer.response
