"""`self.llm` of a GenerationHandler: calls from many threads that join the engine's one batch."""

import contextlib
import threading
from collections.abc import Iterator

from tsllm.api.generator import TextGenerator
from tsllm.engine.generation import Generation
from tsllm.engine.outputs import Update
from tsllm.engine.thread import EngineThread
from tsllm.errors import TsllmError
from tsllm.handlers.scope import RequestScope
from tsllm.loading.loaded_model import LoadedModel
from tsllm.work.cancellation import Stage, current_work
from tsllm.work.clients import current_client, salted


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
        with Stage("engine"), self._running(generations):
            for _ in generations:
                finished.acquire()

    def _follow(self, generation: Generation) -> Iterator[Update]:
        changed = threading.Event()
        generation.listener = lambda update: changed.set()
        with self._running([generation]):
            while True:
                with Stage("engine"):
                    changed.wait()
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
        scope = work if isinstance(work := current_work.get(), RequestScope) else None
        for generation in () if scope else generations:
            generation.cache_salt = salted(generation.cache_salt, current_client())
        with contextlib.nullcontext() if scope else self._engine.reading():
            with Stage("engine"):
                (scope or self._engine).add(generations)
            try:
                yield
            finally:
                if unfinished := [generation for generation in generations if not generation.finish_reason]:
                    with Stage("engine"):
                        self._engine.abort(unfinished)
        if scope:
            scope.check()
