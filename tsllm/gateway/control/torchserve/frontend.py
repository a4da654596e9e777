"""One run of TorchServe's JVM as the gateway sees it: its HTTP APIs, and its log by worker."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import aiohttp

from tsllm.errors import TsllmError
from tsllm.torchserve.config import ServerConfig
from tsllm.torchserve.log import Record, replica_of, worker_of
from tsllm.torchserve.process import TorchServe

_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 0.2


class Frontend:
    """Making one starts the JVM. Do that on the main thread, inside the event loop."""

    def __init__(self, folder: Path, config: ServerConfig, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._urls = {api: config.url(f"{api}_address") for api in ("inference", "management", "metrics")}
        self._tokens: dict[str, str] = {}
        self._listeners: dict[str, Callable[[Record], None]] = {}  # by registered name
        self._retired: deque[str] = deque(maxlen=256)  # workers whose last records must not reach a namesake
        self.on_end: set[Callable[[str], None]] = set()  # each is told why the JVM has ended
        self.process = TorchServe(folder, config, functools.partial(self._from_thread, asyncio.get_running_loop()))

    async def wait_until_listening(self) -> None:
        while self.process.is_running:
            self._tokens = self.process.read_tokens() or {}
            if self._tokens and await self.answers():
                return
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        raise TsllmError(f"TorchServe did not start. Its last lines:\n{self.process.last_lines}")

    async def answers(self) -> bool:
        """Waits for as long as the JVM is stuck."""
        try:
            async with self._call("GET", "management", "models?limit=1"):
                return True
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def register(self, name: str, folder: str, on_record: Callable[[Record], None]) -> None:
        """Start a worker for a folder of the store. A synchronous call would block a thread that streams need."""
        self._listeners[name] = on_record
        query = f"url={folder}&model_name={name}&initial_workers=1&synchronous=false"
        try:
            async with self._call("POST", "management", f"models?{query}") as response:
                if not response.ok:
                    raise TsllmError(f"TorchServe refused to register it: {' '.join((await response.text()).split())}")
        except (aiohttp.ClientError, TimeoutError):
            raise TsllmError("TorchServe did not answer while it was being registered.") from None

    def has(self, name: str) -> bool:
        """Whether `register` has been called for it, with any outcome."""
        return name in self._listeners

    async def unregister(self, name: str) -> None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._call("DELETE", "management", f"models/{name}"):
                pass

    def forget(self, name: str, worker: str | None) -> None:
        """`worker` is the log's name for the worker that the registered name had."""
        self._listeners.pop(name, None)
        if worker:
            self._retired.append(worker)

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        headers = {**headers, "Authorization": f"Bearer {self._tokens['inference']}"}
        url = f"{self._urls['inference']}/{path}"
        return await self._session.post(url, data=body, headers=headers, allow_redirects=False)

    async def metrics(self) -> str:
        async with self._session.get(f"{self._urls['metrics']}/metrics", timeout=aiohttp.ClientTimeout(5)) as response:
            response.raise_for_status()
            return await response.text()

    async def stop(self, reason: str) -> None:
        self.process.kill()
        for callback in list(self.on_end):
            callback(reason)
        await asyncio.to_thread(self.process.stop)

    def _call(self, method: str, api: str, path: str) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = {"Authorization": f"Bearer {self._tokens[api]}"}
        return self._session.request(method, f"{self._urls[api]}/{path}", headers=headers)

    def _from_thread(self, loop: asyncio.AbstractEventLoop, record: Record) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(self._hear, record)

    def _hear(self, record: Record) -> None:
        worker = worker_of(record)
        if worker and (listener := self._listeners.get(replica_of(worker))) and worker not in self._retired:
            listener(record)
