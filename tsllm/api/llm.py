"""The engine without a server."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tsllm.api.generator import TextGenerator
from tsllm.archive.reader import open_model
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.generation import Generation
from tsllm.engine.outputs import Update
from tsllm.errors import TsllmError
from tsllm.loading.loaded_model import LoadedModel
from tsllm.loading.loader import load_model


class LLM(TextGenerator):
    """A hub id, a model folder, a llama2.c file or an archive, loaded in this process.

    Settings given here win over an archive's. An archive's handler and engine are never run, and a model's own
    code only with trust_remote_code=True.
    """

    def __init__(self, model: str | Path | Checkpoint, *, revision: str | None = None, **settings: Any) -> None:
        with open_model(model, settings, revision) as (checkpoint, self.settings):
            self._model: LoadedModel | None = load_model(checkpoint, self.settings)
        if reservation := self._model.plan.reservation:
            reservation.release_working_memory()
        self._lock = threading.Lock()
        self._dropped: list[Generation] = []  # of streams that were closed, perhaps by the collector during a step

    @property
    def model(self) -> LoadedModel:
        if self._model is None:
            raise TsllmError("This LLM is closed.")
        return self._model

    def close(self) -> None:
        """Free the weights, the cache and the threads, once the last prefixes are in prefix_cache_dir."""
        model, self._model = self._model, None
        if model:
            model.finish_writes()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, generations: list[Generation]) -> None:
        self._step(generations, lambda: all(generation.finish_reason for generation in reversed(generations)))

    def _follow(self, generation: Generation) -> Iterator[Update]:
        """The lock is free between tokens, so the loop that reads them may make calls of its own."""
        new = [generation]
        try:
            while True:
                self._step(new, lambda: generation.has_updates)
                new = []
                for update in generation.take():
                    yield update
                    if update.finish_reason:
                        return
        finally:
            self._dropped.append(generation)
            if self._model and not self._lock.locked():
                self._step([], lambda: True)

    def _step(self, new: list[Generation], is_done: Callable[[], bool]) -> None:
        engine = self.model.engine
        with self._lock:
            try:
                while self._dropped:
                    engine.abort(self._dropped.pop())
                for generation in new:
                    engine.add(generation)
                while not is_done():
                    engine.step()
            except BaseException:  # Ctrl-C too
                engine.abort_all()
                raise
