"""A backend whose workers are objects, and a registry that runs on it.

@on_virtual_clock
async def test_it(tmp_path):
    async with running(fake_archive(tmp_path, "llm")) as (registry, backend):
        assert (await ask(registry, "llm"))["version"] == "1.0"
"""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field, replace

import pytest

from support.fake_archives import GB
from tsllm.archive.ordinary import OrdinaryArchive
from tsllm.errors import RequestError, TsllmError
from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.registry import Registry
from tsllm.gateway.control.waiting import QueueTicket
from tsllm.gateway.control.worker import WorkerLostError, WorkerReply, WorkerRequest
from tsllm.protocols.http.body import MAX_BODY_BYTES
from tsllm.protocols.worker_events import Failed, Loaded, Notice, RequestFinished


@dataclass
class FakeMachine(Machine):
    memory: int = 1000 * GB
    num_cores: int = 8
    nodes: dict = field(default_factory=dict)
    all_gpus: tuple = ()
    backend: "FakeBackend | None" = None  # whose workers use the memory

    def threads(self):
        return self.num_cores

    def cores(self):
        return self.num_cores

    def numa_nodes(self):
        return self.nodes

    def free_memory(self):
        return self.memory - sum(worker.memory_bytes() for worker in (self.backend.alive if self.backend else ()))

    def reserved_memory(self):
        return 0

    def has_gpu_driver(self):
        return bool(self.all_gpus)

    def gpus(self, device):
        return tuple(gpu for gpu in self.all_gpus if device in ("auto", "cuda", f"cuda:{gpu.index}"))


@dataclass
class Behaviour:
    """`respond(worker, request)` is a coroutine function that gives a WorkerReply, in place of the echo."""

    load_seconds: float = 1.0
    stop_seconds: float = 0.1
    adapter_seconds: float = 0.1
    reply_seconds: float = 0.0  # unless the request's JSON has "seconds"
    load_error: str | None = None
    stage_error: str | None = None
    adapter_error: str | None = None
    memory: int | None = None  # by default, a little more than its weights
    card: dict = field(default_factory=dict)
    respond: object = None


class FakeWorker:
    """It echoes who served a request. Tests may call `die` and `emit`, and set `is_frozen` and `is_spinning`."""

    def __init__(self, staged, name, share):
        self.staged, self.archive, self.name, self.share = staged, staged.archive, name, dict(share)
        self.slots = int(self.archive.yaml.get("batchSize", 1))
        self.state = "new"  # then loading, loaded, dead and stopped
        self.adapters = dict.fromkeys(self.archive.lora_names, b"")
        self.requests, self.open_requests, self.cancelled = [], [], []
        self.threads, self.adapter_error = share.get("num_threads"), None
        self.is_frozen = self.is_spinning = self.was_stopped_with_requests = False
        self._events, self._ended, self._loading = asyncio.Queue(), asyncio.Event(), None

    @property
    def behaviour(self):
        return self.staged.backend.behaviour_of(self.archive)

    async def start(self):
        if self.state == "new":
            self.state = "loading"
            self._loading = asyncio.get_running_loop().call_later(self.behaviour.load_seconds, self._finish_loading)

    def _finish_loading(self):
        if self.behaviour.load_error:
            self.die(self.behaviour.load_error)
            return
        card = {"id": self.archive.name, "object": "model", "created": 0, "max_body_bytes": MAX_BODY_BYTES}
        is_ordinary = isinstance(self.archive, OrdinaryArchive)
        card |= {"task": "predict", "forward_headers": True} if is_ordinary else {"task": self.archive.manifest.task}
        self.state = "loaded"
        self.emit(Loaded(card | self.behaviour.card, pid=1000 + self.staged.backend.workers.index(self)))

    def emit(self, event):
        self._events.put_nowait(event)

    def die(self, reason="It was killed."):
        if self.state in ("loading", "loaded"):
            self.emit(Failed(reason))
            self._end()

    def _end(self):
        self.state = "dead"
        self._ended.set()
        if self._loading:
            self._loading.cancel()

    async def stop(self):
        self.was_stopped_with_requests |= self.state == "loaded" and bool(self.open_requests)
        if self.state != "stopped":
            self._end()
            await asyncio.sleep(self.behaviour.stop_seconds)
        self.state = "stopped"
        self.emit(None)

    async def events(self):
        while event := await self._events.get():
            yield event
            if isinstance(event, Failed):
                return

    async def ping(self):
        while (self.is_frozen or self.is_spinning) and self.state == "loaded":
            await asyncio.sleep(0.1)

    def cpu_seconds(self):
        return asyncio.get_running_loop().time() * self.is_spinning

    def memory_bytes(self):
        if self.state in ("new", "stopped"):
            return 0
        has_weights = not isinstance(self.archive, OrdinaryArchive) and "device" not in self.share
        return self.behaviour.memory or 300_000_000 + (has_weights and self.archive.manifest.memory["weight_bytes"])

    async def work(self, seconds):
        """Raises WorkerLostError if it ends first."""
        if seconds and self.state == "loaded":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._ended.wait()
        if self.state != "loaded":
            raise WorkerLostError

    @contextlib.asynccontextmanager
    async def request(self, request):
        await self.work(0)
        assert len(self.open_requests) < self.slots
        assert not request.adapter or request.adapter in self.adapters
        self.requests.append(request)
        self.open_requests.append(request)
        started = asyncio.get_running_loop().time()
        try:
            yield await (self.behaviour.respond or FakeWorker._echo)(self, request)
        except asyncio.CancelledError:
            self.cancelled.append(request)
            raise
        finally:
            self.open_requests.remove(request)
            seconds, model = asyncio.get_running_loop().time() - started, request.adapter or self.archive.name
            if self.state == "loaded":
                self.emit(RequestFinished(request.id, request.client, model, seconds, 3, 2, finish_reason="stop"))

    async def _echo(self, request):
        seconds = self.behaviour.reply_seconds
        with contextlib.suppress(ValueError, KeyError, TypeError):
            seconds = float(json.loads(request.body)["seconds"])
        await self.work(seconds)
        echo = {"model": self.archive.name, "version": self.archive.version, "replica": self.name}
        echo |= {"adapter": request.adapter, "route": request.route, "body": request.body.decode("latin-1")}
        return reply(json.dumps(echo).encode())

    async def load_adapter(self, name, path):
        assert name not in self.adapters
        await self.work(self.behaviour.adapter_seconds)
        if error := self.adapter_error or self.behaviour.adapter_error:
            raise RequestError(error)
        try:
            self.adapters[name] = (path / "adapter_model.safetensors").read_bytes()
        except OSError as error:
            raise RequestError(str(error)) from None

    async def unload_adapter(self, name):
        assert name not in [request.adapter for request in self.open_requests]
        await self.work(self.behaviour.adapter_seconds)
        del self.adapters[name]

    def set_threads(self, count):
        self.threads = count


def reply(*chunks, status=200, content_type="application/json", is_stream=False, **headers):
    async def body():
        for chunk in chunks:
            yield chunk

    return WorkerReply(status, {"content-type": content_type, **headers}, is_stream, body(), is_builtin=True)


class FakeStaged:
    def __init__(self, backend, archive):
        self.backend, self.archive = backend, archive

    def new_worker(self, replica, share):
        assert self in self.backend.staged
        self.backend.workers.append(worker := FakeWorker(self, replica, share))
        return worker

    async def discard(self):
        assert not [worker for worker in self.backend.alive if worker.staged is self]
        self.backend.staged.remove(self)
        await asyncio.sleep(0)


class FakeBackend:
    def __init__(self, **behaviour):
        self.behaviour = Behaviour(**behaviour)
        self._own = {}
        self.workers, self.staged = [], []  # every worker that was made, and the copies that are not discarded
        self.events = []  # each with its replica, as `running` hears them from the registry
        self.metrics_text = ""

    def behave(self, name, version=None, **changes):
        """For one model, or one version of it. Without changes, it is like the others again."""
        self._own[name, version] = changes

    def behaviour_of(self, archive):
        changes = self._own.get((archive.name, None), {}) | self._own.get((archive.name, archive.version), {})
        return replace(self.behaviour, **changes) if changes else self.behaviour

    @property
    def alive(self):
        return [worker for worker in self.workers if worker.state != "stopped"]

    def workers_of(self, name):
        return [worker for worker in self.alive if worker.archive.name == name]

    @property
    def log(self):
        return "\n".join(event.message for _, event in self.events if isinstance(event, Notice))

    async def stage(self, archive):
        await asyncio.sleep(self.behaviour_of(archive).load_seconds / 10)
        if error := self.behaviour_of(archive).stage_error:
            raise TsllmError(error)
        archive.files.check_unchanged()
        self.staged.append(staged := FakeStaged(self, archive))
        return staged

    async def metrics(self):
        return self.metrics_text


@contextlib.asynccontextmanager
async def running(*archives, backend=None, machine=None, **options):
    """A registry that has started, and its backend. Afterwards no worker or copy may be left."""
    backend, machine = backend or FakeBackend(), machine or FakeMachine()
    machine.backend = backend
    async with Registry(backend, RegistryOptions(**options), machine) as registry:
        registry.subscribe(lambda replica, event: backend.events.append((replica, event)))
        await registry.start(archives)
        yield registry, backend
    assert not backend.alive and not backend.staged
    assert "A task of the registry has failed" not in backend.log, backend.log


async def refusal_of(call):
    """The RequestError that awaiting it must raise."""
    with pytest.raises(RequestError) as refusal:
        await call
    return refusal.value


async def status_of(call):
    return (await refusal_of(call)).status


async def ask(registry, name, version=None, *, seconds=0.0, **ticket):
    """One request, as a route would make it. Returns the worker's echo."""
    found = registry.find(name, version, task="generate")
    adapter = name if name in found.adapters else None
    request = WorkerRequest("id", "", json.dumps({"seconds": seconds}).encode(), adapter=adapter)
    async with (
        found.acquire(QueueTicket(adapter=adapter, version=version, **ticket)) as replica,
        replica.worker.request(request) as answer,
    ):
        return json.loads(b"".join([chunk async for chunk in answer.body]))
