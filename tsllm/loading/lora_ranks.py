"""Adapters that come and go under tensor parallelism.

Each rank reads its own share on a thread of its own, and goes on with its steps meanwhile. Rank 0 asks between steps
whether all have finished, and only then has them switch.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tsllm.checkpoints.lora import ADAPTER_WEIGHTS
from tsllm.checkpoints.lora_config import ADAPTER_CONFIG
from tsllm.engine.engine import Engine
from tsllm.errors import ModelError, RequestError
from tsllm.loading.lora_store import LoraStore, PreparedAdapter, out_of_memory
from tsllm.runners.process_group import Ranks
from tsllm.runners.ranks import on_all_ranks
from tsllm.utils.files import Stamp

_POLL_SECONDS = 0.02


class RankedLoraStore:
    """Every rank makes one while it loads. Only that of rank 0 is called, and it prepares one adapter at a time."""

    def __init__(self, own: LoraStore, ranks: Ranks, engine: Engine) -> None:
        self._own, self._ranks, self._engine = own, ranks, engine
        self._reader = ThreadPoolExecutor(1, "tsllm-adapters")
        self._reading: Future[PreparedAdapter] = Future()
        self._start_all = on_all_ranks(ranks, "start_adapter", self._start)
        self._have_all_read = on_all_ranks(ranks, "poll_adapter", self._have_read)
        self._check_all = on_all_ranks(ranks, "check_adapter", self._check)
        self._discard_all = on_all_ranks(ranks, "discard_adapter", self._discard)
        self._add_all = on_all_ranks(ranks, "add_adapter", self._add)
        self._remove_all = on_all_ranks(ranks, "remove_adapter", own.remove)

    @property
    def nbytes(self) -> dict[int, int]:
        return self._own.nbytes

    def prepare(self, name: str, folder: Path, source: str) -> None:
        """Each rank keeps what it has prepared."""
        stamps = _stamps(folder)
        self._between_steps(self._start_all, name, str(folder.absolute()), source)
        while not self._between_steps(self._have_all_read):
            time.sleep(_POLL_SECONDS)
        try:
            self._between_steps(self._check_all)
            if _stamps(folder) != stamps:  # the ranks may have read different files
                raise ModelError(f"{folder} changed while it was being read. Try again once it is whole.")
        except Exception as error:
            self._between_steps(self._discard_all)
            if isinstance(
                error, RequestError
            ):  # a store raises no other, and another rank's arrives without its status
                raise out_of_memory(str(error)) from error
            raise

    def add(self, number: int, prepared: None) -> None:
        self._add_all(number)

    def remove(self, number: int) -> None:
        self._remove_all(number)

    def _between_steps(self, command: Callable[..., Any], *arguments: Any) -> Any:
        return self._engine.between_steps(lambda: command(*arguments)).result()

    def _start(self, name: str, folder: str, source: str) -> None:
        self._reading = self._reader.submit(self._own.prepare, name, Path(folder), source)

    def _have_read(self) -> bool:
        return bool(self._ranks.least(int(self._reading.done())))

    def _check(self) -> None:
        self._reading.result()

    def _discard(self) -> None:
        self._reading = Future()

    def _add(self, number: int) -> None:
        prepared = self._reading.result()
        self._discard()
        self._own.add(number, prepared)


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        with contextlib.suppress(OSError):
            stamps[name] = Stamp.of(folder / name)
    return stamps
