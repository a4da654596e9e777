"""Passes a worker's reply on to the client."""

import asyncio
import contextlib
import re

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.gateway.control.worker import WorkerLostError, WorkerReply
from tsllm.gateway.http.errors import form_for

_MOST_HELD_BYTES = 8 << 20  # of an unstreamed reply; a larger one is passed on as it comes
# In all, for one reply. While a client does not read, the JVM holds what is generated, so this bounds that.
MAX_BLOCKED_SECONDS = 30.0
_SLICE_BYTES = 1 << 16
# These describe the connection to the worker, or are the gateway's to set.
_NOT_RELAYED = re.compile(r"connection|keep-alive|transfer-encoding|content-length|x-request-id|access-control-.*")
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class ClientWriter:
    """Cuts off a client that keeps its reply waiting for too long."""

    def __init__(self, request: web.Request, status: int, headers: dict[str, str]) -> None:
        self.response = web.StreamResponse(status=status, headers=headers)
        self._request = request
        self._patience = MAX_BLOCKED_SECONDS

    async def write(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        started = loop.time()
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
        if (blocked := loop.time() - started) > 0.005:
            self._patience -= blocked


async def relay(request: web.Request, reply: WorkerReply) -> web.StreamResponse:
    """Raises WorkerLostError if the worker ends before anything has been sent."""
    headers = {name: value for name, value in reply.headers.items() if not _NOT_RELAYED.fullmatch(name)}
    headers.setdefault("x-content-type-options", "nosniff")
    if reply.is_stream:
        writer = ClientWriter(request, reply.status, _STREAM_HEADERS | headers)
        return await (_relay_events(request, reply, writer) if reply.is_builtin else _pass_on(request, reply, writer))
    body = bytearray()
    async for chunk in reply.body:
        body += chunk
        if len(body) >= _MOST_HELD_BYTES:
            return await _pass_on(request, reply, ClientWriter(request, reply.status, headers), bytes(body))
    return await _send(request, reply.status, bytes(body), headers)


async def _relay_events(request: web.Request, reply: WorkerReply, writer: ClientWriter) -> web.StreamResponse:
    """Only whole events are passed on, so that an error event can follow at any point."""
    unfinished = b""
    try:
        try:
            async for chunk in reply.body:
                events, end, unfinished = (unfinished + chunk).rpartition(b"\n\n")
                await writer.write(events + end)
        except WorkerLostError as error:
            request["failure"] = "worker lost"
            await writer.write(form_for(request).event(error))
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


async def _pass_on(
    request: web.Request, reply: WorkerReply, writer: ClientWriter, start: bytes = b""
) -> web.StreamResponse:
    """The reply's format has no way to say that it failed, so a failure breaks the connection."""
    try:
        await writer.write(start)
        async for chunk in reply.body:
            await writer.write(chunk)
    except (ConnectionError, WorkerLostError) as error:
        request["failure"] = "worker lost" if isinstance(error, WorkerLostError) else "client lost"
        if request.transport:
            request.transport.abort()
    return writer.response


async def _send(request: web.Request, status: int, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
    if len(body) <= _SLICE_BYTES:
        return web.Response(status=status, body=body, headers=headers)
    writer = ClientWriter(request, status, headers | {"content-length": str(len(body))})
    try:
        await writer.write(body)
    except ConnectionError:
        request["failure"] = "client lost"
    return writer.response
