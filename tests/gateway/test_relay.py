import asyncio
import contextlib
import socket

from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from tsllm.gateway.http import relay


def test_little_is_held_for_a_reader_that_stalls(monkeypatch):
    monkeypatch.setattr(relay, "MAX_BLOCKED_SECONDS", 0.2)

    async def run():
        held, ended = [], asyncio.Event()

        async def endless(request):
            writer = relay.ClientWriter(request, 200, {})
            with contextlib.suppress(ConnectionResetError):
                while True:
                    await writer.write(bytes(1 << 16))
                    held.append(request.transport.get_write_buffer_size())
            ended.set()
            return writer.response

        app = web.Application()
        app.router.add_get("/", endless)
        async with Server(app, host="127.0.0.1") as server:
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                await asyncio.wait_for(ended.wait(), 30)
        return max(held)

    assert asyncio.run(run()) < 1 << 20
