"""Accepts connections, limits the time for their headers, and keeps them within the process's limit of open files.

At that limit, the connection that has been silent longest gives way. asyncio's own server would instead take every
descriptor, and then log an error for each connection that it cannot accept.
"""

import asyncio
import asyncio.sslproto
import contextlib
import resource
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

from aiohttp import web

from tsllm.gateway.http.tls import Certificate

MAX_CONNECTIONS = 16384
HEADER_SECONDS = 20.0  # from a connection's start, TLS included, or from the first byte of a later request
IDLE_SECONDS = 75.0  # between requests
_SPARE_FILES = 64  # for TorchServe's pipes, its management calls, archives and imports
_GRACE_SECONDS = 0.5  # for a new connection to send its request
_RETRY_SECONDS = 0.05
_TLS_BUFFER_BYTES = 32 << 10  # asyncio gives each connection 256 KiB, which would be 4 GiB at the limit
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def _most_connections() -> int:
    """Raises the soft limit of open files, as the JVM does. A request takes a second one, to TorchServe."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 2 * MAX_CONNECTIONS + _SPARE_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return max(1, (wanted - _SPARE_FILES) // 2)


class _Connection(asyncio.Protocol):
    """Stands before aiohttp's protocol, which does not say when a request's headers begin to arrive."""

    def __init__(self, inner: asyncio.Protocol, on_closed: "Callable[[_Connection], object]") -> None:
        self.request: web.BaseRequest | None = None  # that is being handled
        self.opening: asyncio.Task[None] | None = None  # the TLS handshake
        self._inner, self._on_closed = inner, on_closed
        self._transport: asyncio.Transport | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._has_spoken = False
        self._await_headers()

    def begin(self, request: web.BaseRequest) -> None:
        self.request = request
        self._stop_waiting()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()
        elif self.opening:
            self.opening.cancel()

    def closed(self) -> None:
        self._stop_waiting()
        self._on_closed(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._has_spoken = True
        if not self.request and not self._deadline:
            self._await_headers()
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed()
        if self._transport:
            self._transport = None
            self._inner.connection_lost(error)

    def _await_headers(self) -> None:
        self._deadline = asyncio.get_running_loop().call_later(HEADER_SECONDS, self._time_out)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if not (self._transport and self._has_spoken):
            self.abort()
        elif not self._transport.is_closing():
            self._transport.write(_TIMED_OUT)
            self._transport.close()


class Listener:
    def __init__(self, server: web.Server, certificate: Certificate | None) -> None:
        self._server, self._certificate = server, certificate
        self._most = _most_connections()
        self._last_active: dict[_Connection, float] = {}  # longest ago first
        if certificate:
            asyncio.sslproto.SSLProtocol.max_size = _TLS_BUFFER_BYTES

    async def handle(
        self, request: web.BaseRequest, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        connection = request.transport and request.transport.get_protocol()
        if not isinstance(connection, _Connection):  # the client has gone already
            return await handler(request)
        connection.begin(request)
        self._touch(connection)
        try:
            return await handler(request)
        finally:
            connection.request = None
            self._touch(connection)

    async def accept_forever(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listening)
                except OSError:  # the client has gone already, or something else has taken the descriptors
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                await self._make_room()
                connection = _Connection(self._server(), lambda closed: self._last_active.pop(closed, None))
                self._last_active[connection] = loop.time()
                connection.opening = asyncio.create_task(self._open(connection, accepted))
                await asyncio.sleep(0)  # sock_accept does not yield while connections are waiting
        finally:
            for connection in self._last_active:
                if connection.opening:
                    connection.opening.cancel()

    async def _open(self, connection: _Connection, accepted: socket.socket) -> None:
        """In a task of its own, so that a slow TLS handshake holds up nobody else."""
        context = self._certificate.context if self._certificate else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, ssl=context)
        except (OSError, asyncio.CancelledError):
            connection.closed()
        finally:
            connection.opening = None

    async def _make_room(self) -> None:
        while len(self._last_active) >= self._most:
            silent = self._silent()[: 1 + self._most // 16]  # several, so that this pass is not made for each newcomer
            for connection in silent:
                connection.abort()
            await asyncio.sleep(0 if silent else _RETRY_SECONDS)

    def _silent(self) -> list[_Connection]:
        """The connections that wait for their clients, and then those whose bodies are not whole."""
        before = asyncio.get_running_loop().time() - _GRACE_SECONDS
        old = [connection for connection, when in self._last_active.items() if when < before]
        idle = [connection for connection in old if not connection.request]
        return idle or [each for each in old if each.request and not each.request.content.is_eof()]

    def _touch(self, connection: _Connection) -> None:
        if self._last_active.pop(connection, None) is not None:
            self._last_active[connection] = asyncio.get_running_loop().time()


@contextlib.contextmanager
def listening_sockets(host: str, port: int) -> Iterator[list[socket.socket]]:
    """One for each address of the host."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    with contextlib.ExitStack() as stack:
        sockets, errors = [], []
        for family, address in dict.fromkeys((each[0], each[4]) for each in found):
            try:
                sockets.append(stack.enter_context(socket.create_server(address, family=family, backlog=1024)))
                sockets[-1].setblocking(False)
            except OSError as error:  # such as ::1 on a host without IPv6
                errors.append(error)
        if not sockets:
            raise errors[0]
        yield sockets
