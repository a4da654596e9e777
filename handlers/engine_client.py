"""`self.llm` of a GenerationHandler: calls from many threads that join the engine's one batch."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from tsllm.engine.generation import Generation
from tsllm.engine.outputs import Update
from tsllm.engine.thread import EngineThread
from tsllm.errors import TsllmError
from tsllm.generator import TextGenerator
from tsllm.loading.loader import LoadedModel


class RequestCancelled(BaseException):
    """The client has gone. Like asyncio's CancelledError, it passes through `except Exception`."""


class RequestScope:
    """The generations that one request has started, which end when its client goes."""

    def __init__(self, engine: EngineThread, arrived: float) -> None:
        self.generations: list[Generation] = []
        self.is_cancelled = False
        self._engine = engine
        self._arrived = arrived
        self._request = object()
        self._lock = threading.Lock()

    def add(self, generations: list[Generation]) -> None:
        with self._lock:
            self.check()
            for generation in generations if not self.generations else ():  # later ones did not wait since then
                generation.arrived = self._arrived
            for generation in generations:
                generation.request = self._request
            self.generations += generations
            self._engine.add(generations)

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            self._engine.abort(generation for generation in self.generations if not generation.finish_reason)

    def check(self) -> None:
        if self.is_cancelled:
            raise RequestCancelled


current_scope: ContextVar[RequestScope | None] = ContextVar("current_scope", default=None)


class EngineClient(TextGenerator):
    """Has the methods of `tsllm.LLM`. Any thread may call them, and `initialize` too."""

    def __init__(self, model: LoadedModel, engine: EngineThread | None) -> None:
        self._model = model
        self._engine = engine

    @property
    def model(self) -> LoadedModel:
        return self._model

    def close(self) -> None:
        """Does nothing, since the engine lives as long as its worker."""

    def _run(self, generations: list[Generation]) -> None:
        finished = threading.Semaphore(0)
        for generation in generations:
            generation.listener = lambda update: finished.release() if update.finish_reason else None
        with self._running(generations):
            for _ in generations:
                finished.acquire()

    def _follow(self, generation: Generation) -> Iterator[Update]:
        changed = threading.Event()
        generation.listener = lambda update: changed.set()
        with self._running([generation]):
            while changed.wait():
                changed.clear()
                for update in generation.take():
                    yield update
                    if update.finish_reason:
                        return

    @contextlib.contextmanager
    def _running(self, generations: list[Generation]) -> Iterator[None]:
        """Outside a request, TorchServe may not be calling, so this caller keeps the engine going."""
        if self._engine is None:
            raise TsllmError("Only rank 0 generates. In initialize, look at the LOCAL_RANK variable first.")
        scope = current_scope.get()
        with contextlib.nullcontext() if scope else self._engine.reading():
            if scope:
                scope.add(generations)
            else:
                self._engine.add(generations)
            try:
                yield
            finally:
                if unfinished := [generation for generation in generations if not generation.finish_reason]:
                    self._engine.abort(unfinished)
        if scope:
            scope.check()
