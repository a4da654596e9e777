"""One copy of a model: a name, a share of the machine, and the worker that runs there now."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsllm.errors import TsllmError, about
from tsllm.gateway.control.shares import Share
from tsllm.gateway.control.worker import Worker


@dataclass(eq=False)
class ServedAdapter:
    name: str
    copy: Path | None = None  # of its files; None for one that comes with the archive
    is_proven: bool = True  # False while it is restored, and no worker has loaded it yet
    is_leaving: bool = False  # it takes no more requests
    num_requests: int = 0  # that wait or run


class Replica:
    worker: Worker  # from the start of its first

    def __init__(self, name: str, model: str, version: str, share: Share) -> None:
        self.name, self.model, self.version, self.share = name, model, version, share
        self.card: dict[str, Any] = {}
        self.adapters: dict[str, ServedAdapter] = {}  # that its worker has loaded
        self.pid, self.started_at = 0, 0.0
        self.is_on_gpu = bool(share.gpus)
        self.threads: int | None = None  # that its worker was last told to use
        self.load = 0  # requests
        self.last_used = float("-inf")
        self.ready = False
        self.is_late = False  # in answering the watchdog
        self.is_silent = False  # so late that it is taken for stuck, though its worker is busy and may yet answer
        self.is_leaving = False  # its worker is about to be replaced
        self.retired = asyncio.Event()  # it gets no more requests, and ends after its last
        self.ended = asyncio.Event()
        # Why its first worker did not load, or None.
        self.first_load: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._holds = 0

    @property
    def takes_requests(self) -> bool:
        return self.ready and not self.is_leaving

    @property
    def is_idle(self) -> bool:
        return not self.load and not self._holds

    def use_threads(self, count: int) -> None:
        count = max(1, count)
        if self.ready:
            if count != (self.threads or self.share.threads):
                self.worker.set_threads(count)
            self.threads = count

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Like a request, this keeps a retired replica from ending."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def differs_from(self, adapters: Mapping[str, ServedAdapter]) -> bool:
        return self.adapters != adapters

    async def set_adapters(self, wanted: Mapping[str, ServedAdapter]) -> None:
        """Have its worker load and unload until it has these. A worker that replaces it meanwhile is left alone."""
        worker, loaded = self.worker, self.adapters
        for name in [name for name, adapter in loaded.items() if wanted.get(name) is not adapter]:
            await worker.unload_adapter(name)
            loaded.pop(name, None)
        for name, adapter in [(name, adapter) for name, adapter in wanted.items() if name not in loaded]:
            assert adapter.copy
            try:
                with about(f"The adapter {name} did not load"):
                    await worker.load_adapter(name, adapter.copy)
            except TsllmError as error:
                raise AdapterError(adapter, error) from None
            loaded[name], adapter.is_proven = adapter, True


class AdapterError(TsllmError):
    def __init__(self, adapter: ServedAdapter, cause: TsllmError) -> None:
        super().__init__(str(cause))
        self.adapter, self.cause = adapter, cause
