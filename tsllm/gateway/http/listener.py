"""Accepts connections, and keeps them within the process's limit of open files.

At the limit, the connection that has been silent longest gives way. asyncio's own server would instead take every
descriptor, and then log an error for each connection that it cannot accept.
"""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

MAX_CONNECTIONS = 16384
_SPARE_FILES = 64  # for TorchServe's pipes, its management calls, archives and imports
_GRACE_SECONDS = 0.5  # for a new connection to send its request
_RETRY_SECONDS = 0.05


def _most_connections() -> int:
    """Raises the soft limit of open files, as the JVM does. A request takes a second one, to TorchServe."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 2 * MAX_CONNECTIONS + _SPARE_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return max(1, (wanted - _SPARE_FILES) // 2)


class Listener:
    def __init__(self) -> None:
        self._most = _most_connections()
        self._last_active: dict[asyncio.BaseTransport, float] = {}  # longest ago first, and with some that have closed
        self._requests: dict[asyncio.BaseTransport, web.Request] = {}  # that are being handled

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (transport := request.transport) is None:
            return await handler(request)
        self._requests[transport] = request
        self._touch(transport)
        try:
            return await handler(request)
        finally:
            del self._requests[transport]
            self._touch(transport)

    async def accept_forever(self, listening: socket.socket, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listening)
                await self._make_room()
                transport, _ = await loop.connect_accepted_socket(server, connection)
            except OSError:  # the client has gone already, or something else has taken the descriptors
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._touch(transport)

    async def _make_room(self) -> None:
        while len(self._last_active) >= self._most:
            self._last_active = {each: when for each, when in self._last_active.items() if not each.is_closing()}
            if len(self._last_active) < self._most:
                return
            silent = self._silent()[: 1 + self._most // 16]  # several, so that this pass is not made for each newcomer
            for transport in silent:
                transport.close()
            await asyncio.sleep(0 if silent else _RETRY_SECONDS)

    def _silent(self) -> list[asyncio.BaseTransport]:
        """The connections that wait for their clients, and then those whose bodies are not whole."""
        before = time.monotonic() - _GRACE_SECONDS
        old = [transport for transport, when in self._last_active.items() if when < before]
        idle = [transport for transport in old if transport not in self._requests]
        return idle or [transport for transport in old if not self._requests[transport].content.is_eof()]

    def _touch(self, transport: asyncio.BaseTransport) -> None:
        self._last_active.pop(transport, None)
        if not transport.is_closing():
            self._last_active[transport] = time.monotonic()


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
