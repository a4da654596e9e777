"""The open requests of one worker. They fail when it ends, since TorchServe may never end them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator

import aiohttp

from tsllm.gateway.control.torchserve import translation
from tsllm.gateway.control.torchserve.frontend import Frontend
from tsllm.gateway.control.worker import WorkerLostError, WorkerReply, WorkerRequest


class _Room:
    """A semaphore of which a caller may take several places. Callers are served in order."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def take(self, places: int) -> None:
        async with self._turn:
            while self._free < places:
                self._freed.clear()
                await self._freed.wait()
            self._free -= places

    def give_back(self, places: int) -> None:
        self._free += places
        self._freed.set()


class OpenRequests:
    """`name` and `version` are TorchServe's for the worker.

    `most_posted` is for a handler that cannot be told of a hang-up. TorchServe runs such a request all the same, so it
    counts against that number until it is answered. Otherwise abandoned requests could fill TorchServe's queue.
    """

    def __init__(
        self, frontend: Frontend, name: str, version: str, *, is_ordinary: bool, most_posted: int | None
    ) -> None:
        self._frontend, self._name, self._version, self._is_ordinary = frontend, name, version, is_ordinary
        self._room = _Room(most_posted) if most_posted else None
        self._breakers: set[Callable[[], object]] = set()
        self._is_broken = False
        self.on_hang_up: Callable[[], None] = lambda: None

    @contextlib.asynccontextmanager
    async def open(self, request: WorkerRequest) -> AsyncIterator[WorkerReply]:
        headers = translation.request_headers(request, is_ordinary=self._is_ordinary)
        path = translation.request_path(request, self._name, self._version)
        response = None
        try:
            if self._room:
                response = await self._post_to_the_end(self._room, request, path, headers)
            else:
                response = await self._post(path, request.body, headers)
            with self._breakable(functools.partial(_break_off, response)):
                yield (
                    translation.ordinary_reply(response) if self._is_ordinary else await translation.our_reply(response)
                )
        finally:
            if request.id and not (response and response.content.is_eof()):
                self.on_hang_up()
            if response:
                response.close()

    def break_all(self) -> None:
        self._is_broken = True
        while self._breakers:
            self._breakers.pop()()

    async def _post(self, path: str, body: bytes, headers: dict[str, str]) -> aiohttp.ClientResponse:
        if self._is_broken:
            raise WorkerLostError
        try:
            async with asyncio.timeout(None) as waiting:
                with self._breakable(lambda: waiting.reschedule(0)):
                    return await self._frontend.post(path, body, headers)
        except (aiohttp.ClientError, TimeoutError):
            raise WorkerLostError from None

    async def _post_to_the_end(
        self, room: _Room, request: WorkerRequest, path: str, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        # BaseHandler explains or describes for a whole batch if its first row asks, so such a request goes alone.
        await room.take(places := 1 if request.kind == "predict" else room.size)
        posting = asyncio.create_task(self._post(path, request.body, headers))
        posting.add_done_callback(lambda _: room.give_back(places))
        try:
            return await asyncio.shield(posting)
        except asyncio.CancelledError:
            posting.add_done_callback(_discard)
            raise

    @contextlib.contextmanager
    def _breakable(self, breaker: Callable[[], object]) -> Iterator[None]:
        if self._is_broken:
            breaker()
        else:
            self._breakers.add(breaker)
        try:
            yield
        finally:
            self._breakers.discard(breaker)


def _break_off(response: aiohttp.ClientResponse) -> None:
    """A reply that has come whole can still be read."""
    if not response.content.is_eof():
        response.close()


def _discard(posting: "asyncio.Task[aiohttp.ClientResponse]") -> None:
    if not posting.cancelled() and not posting.exception():
        posting.result().close()
