"""The whole gateway in this process, on a real port, over fake workers. Use it under `on_virtual_clock`."""

import asyncio
import contextlib
import json
import os
from typing import NamedTuple

import aiohttp
from yarl import URL

from support.fake_worker import FakeBackend, FakeMachine
from support.gateway import ADMIN_KEY, KEY
from support.torchserve import free_port
from tsllm.gateway.access_log import AccessLog
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.registry import Registry
from tsllm.gateway.control.tasks import until
from tsllm.gateway.http.keys import Keys
from tsllm.gateway.http.security import Security
from tsllm.gateway.monitoring import Monitoring
from tsllm.gateway.server import Gateway, GatewayOptions

_LOG = AccessLog(as_json=False, descriptor=os.open(os.devnull, os.O_WRONLY))


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: dict

    @property
    def json(self):
        return json.loads(self.body)


class FakeGateway:
    def __init__(self, server, backend, port, session):
        self.server, self.registry, self.backend, self.port = server, server.registry, backend, port
        self.session, self.ready = session, asyncio.Event()

    def open(self, method, path, *, key=KEY, headers=None, **options):
        """The path is sent as it is written."""
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        url = URL(f"http://127.0.0.1:{self.port}{path}", encoded=True)
        return self.session.request(method, url, headers=headers, **options)

    async def call(self, method, path, **options):
        async with self.open(method, path, **options) as response:
            return Answer(response.status, await response.read(), response.headers)

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, json=None, **options):
        return await self.call("POST", path, json=json, **options)

    async def admin(self, method, path, **options):
        return await self.call(method, path, key=ADMIN_KEY, **options)

    async def begin(self, method, path, **options):
        """Returns a task once the request has arrived. Cancel it to hang up."""
        task = asyncio.create_task(self.call(method, path, **options))
        await asyncio.sleep(0.01)
        return task

    async def connect(self, start):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(start.encode())
        return reader, writer


@contextlib.asynccontextmanager
async def fake_gateway(
    *archives,
    backend=None,
    machine=None,
    security=None,
    monitoring=None,
    wait=True,
    grace_seconds=30,
    delay_seconds=0,
    **options,
):
    """With a `store`, it has an admin key. Afterwards no worker or copy may be left."""
    backend, machine, port = backend or FakeBackend(), machine or FakeMachine(), free_port()
    machine.backend = backend
    security = security or Security(Keys(KEY, admin_key=ADMIN_KEY if "store" in options else None))
    registry = Registry(backend, RegistryOptions(is_managed=security.keys.has_admin, **options), machine)
    registry.subscribe(lambda replica, event: backend.events.append((replica, event)))
    address = GatewayOptions("127.0.0.1", port, grace_seconds, shutdown_delay_seconds=delay_seconds)
    server = Gateway(registry, backend, address, security, monitoring or Monitoring(_LOG))
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        gateway = FakeGateway(server, backend, port, session)
        gateway.running = asyncio.create_task(server.run(archives, gateway.ready.set))
        try:
            await asyncio.sleep(0.01)
            await until(lambda: not wait or gateway.ready.is_set() or gateway.running.done())
            yield gateway
        finally:
            server.stop()
            server.stop()
            await gateway.running
    assert not backend.alive and not backend.staged
    assert "A task of the registry has failed" not in backend.log, backend.log
