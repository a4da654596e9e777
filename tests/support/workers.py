"""Workers on a real TorchServe, driven as the registry drives them."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from support.torchserve import write_config
from tsllm.gateway.control.torchserve.backend import TorchServeBackend
from tsllm.gateway.control.worker import WorkerRequest
from tsllm.protocols.worker_events import Failed, Loaded
from tsllm.torchserve.config import ServerConfig

SECONDS = 180


def stock_archive(store, name, handler, *options, version="1.0", **model_yaml):
    """Made by the real torch-model-archiver."""
    if model_yaml:
        (config := store / f"{name}.yaml").write_text(yaml.safe_dump(model_yaml))
        options += ("--config-file", config)
    command = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", name, "--version", version]
    command += ["--handler", handler, "--export-path", store, "--archive-format", "zip-store", *options]
    (scratch := store / f"{name}.tmp").mkdir()  # it deletes $TMPDIR/NAME
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"TMPDIR": str(scratch)})
    return store / f"{name}.mar"


@dataclass
class Answer:
    status: int
    headers: dict
    is_stream: bool
    is_builtin: bool
    chunks: list

    @property
    def content(self):
        return b"".join(self.chunks)

    def json(self):
        return json.loads(self.content)


class Running:
    """A worker, and the events that it has given so far."""

    def __init__(self, worker):
        self.worker, self.events = worker, []
        self.reading = asyncio.create_task(self._read())

    async def _read(self):
        async for event in self.worker.events():
            self.events.append(event)

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    async def event(self, kind, **fields):
        def found():
            return [each for each in self.all(kind) if all(getattr(each, k) == v for k, v in fields.items())]

        await until(lambda: found() or self.reading.done())
        assert found(), self.events
        return found()[0]

    async def send(self, body=b"", route="", headers=None, id="id", **more):
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"} | (headers or {})
        async with self.worker.request(WorkerRequest(id, route, body, headers or {}, **more)) as reply:
            chunks = [chunk async for chunk in reply.body]
            return Answer(reply.status, dict(reply.headers), reply.is_stream, reply.is_builtin, chunks)


async def until(condition):
    deadline = time.monotonic() + SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)
    return result


class Bench:
    """A backend whose event loop runs on a thread of its own, so that it is alive between tests too."""

    def __init__(self, folder, properties=""):
        (private := folder / "private").mkdir(mode=0o700)
        self.folder, self.reports, self._loop = private, [], asyncio.new_event_loop()
        write_config(config := folder / "ts.properties")
        config.write_text(config.read_text() + properties)
        self.backend = TorchServeBackend(private, ServerConfig.load(config), self.reports.append)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.run(self.backend.__aenter__())
        return self

    def __exit__(self, *exception):
        self.run(self.backend.__aexit__())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(2 * SECONDS)

    @contextlib.asynccontextmanager
    async def worker(self, archive, replica=None, **share):
        """It has loaded, or failed to."""
        staged = await self.backend.stage(archive)
        running = Running(staged.new_worker(replica or archive.name, share))
        try:
            await running.worker.start()
            await running.event((Loaded, Failed))
            yield running
        finally:
            await running.worker.stop()
            await staged.discard()
            await running.reading

    @contextlib.contextmanager
    def keeping(self, archive, **share):
        """For a fixture."""
        manager = self.worker(archive, **share)
        running = self.run(manager.__aenter__())
        try:
            assert running.all(Loaded), running.events
            yield running
        finally:
            self.run(manager.__aexit__(None, None, None))
