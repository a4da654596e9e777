"""The WorkerBackend: one TorchServe in a private folder, and the archives that are staged for it."""

import asyncio
import contextlib
import itertools
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import aiohttp

from tsllm.archive.ordinary import AnyArchive
from tsllm.errors import ModelError, RequestError
from tsllm.gateway.control.torchserve.jvm_keeper import JvmKeeper
from tsllm.gateway.control.torchserve.site import Site
from tsllm.gateway.control.torchserve.worker import TorchServeWorker
from tsllm.torchserve import family
from tsllm.torchserve.config import ServerConfig
from tsllm.torchserve.gateway_config import for_gateway
from tsllm.torchserve.private_copy import copy_engine
from tsllm.torchserve.requirements import install_requirements
from tsllm.torchserve.store import StoredArchive

_COPIES_AT_ONCE = 4
# TorchServe's own series have the registered name, and a handler's have the name that the model is served by.
_SERIES_OWNER = re.compile(r'ts_(?:inference|queue)_\w+\{model_name="([^"]*)"|[^{]*\{(?:.*,)?ModelName="([^"]*)"')


class TorchServeBackend:
    """Enter it on the main thread. `folder` is empty and private, and `report` takes a line for the operator."""

    def __init__(self, folder: Path, server_config: ServerConfig, report: Callable[[str], None]) -> None:
        self._folder, self._config, self._report = folder.resolve(), server_config, report
        self._numbers = itertools.count()
        self._staged: Counter[str] = Counter()  # by served name, with a zero for those that have gone
        # Not the loop's own threads, which a worker's start and end need.
        self._copying = ThreadPoolExecutor(_COPIES_AT_ONCE, "tsllm-copy")

    async def __aenter__(self) -> Self:
        family.adopt_orphans()
        config = for_gateway(self._config, self._folder)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._copying.shutdown, wait=False, cancel_futures=True)
            session = aiohttp.ClientSession(
                # TorchServe sees that a client has gone by its connection, and does not keep every one open.
                connector=aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Content-Type", "Accept-Encoding", "Accept", "User-Agent"),
                auto_decompress=False,
            )
            await stack.enter_async_context(session)
            keeper = JvmKeeper(self._folder, config, session, self._report)
            self._site = Site(self._folder, config.properties, keeper)
            copy_engine(self._site.engine)
            stack.push_async_callback(self._stop_all)
            await keeper.start()
            self._keeping = self._site.run(keeper.keep())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._keeping.cancel()
        await asyncio.wait([self._keeping])
        await self._stack.aclose()

    async def stage(self, archive: AnyArchive) -> "StagedCopy":
        place = self._folder / f"archive-{next(self._numbers)}"
        copying = self._copying.submit(self._store, archive, place)
        try:
            stored = await asyncio.wrap_future(copying)
        except BaseException:  # after a cancellation, the thread runs on
            copying.add_done_callback(lambda _: shutil.rmtree(place, ignore_errors=True))
            raise
        self._staged[archive.name] += 1
        return StagedCopy(self._site, stored, lambda: self._staged.subtract([archive.name]))

    async def metrics(self) -> str:
        """The JVM never drops a series, so those of models that have gone are left out here."""
        try:
            if not (frontend := self._site.keeper.frontend):
                raise RequestError("TorchServe is being started again.", status=503)
            text = await frontend.metrics()
        except (aiohttp.ClientError, TimeoutError):
            raise RequestError("TorchServe's metrics port does not answer.", status=503) from None
        return "".join(line for line in text.splitlines(keepends=True) if not self._has_gone(line))

    def _has_gone(self, series: str) -> bool:
        if not (match := _SERIES_OWNER.match(series)):
            return False
        return self._staged.get(match[2]) == 0 if match[1] is None else match[1] not in self._site.names

    def _store(self, archive: AnyArchive, place: Path) -> StoredArchive:
        try:
            stored = StoredArchive(archive, place)
            if stored.requirements_file and self._config.properties.get("install_py_dep_per_model") == "true":
                install_requirements(stored.requirements_file, place)
        except OSError as error:
            raise ModelError(f"Cannot copy {archive.path} to {self._folder}: {error.strerror or error}.") from None
        return stored

    async def _stop_all(self) -> None:
        await self._site.keeper.stop("The server is stopping.")
        if lives := list(self._site.tasks):
            _, waiting = await asyncio.wait(lives, timeout=1)
            for life in waiting:  # for a JVM
                life.cancel()
            await asyncio.wait(lives)


class StagedCopy:
    def __init__(self, site: Site, stored: StoredArchive, on_discard: Callable[[], None]) -> None:
        self._site, self._stored = site, stored
        self._on_discard: Callable[[], None] | None = on_discard

    def new_worker(self, replica: str, share: Mapping[str, Any]) -> TorchServeWorker:
        return TorchServeWorker(self._site, self._stored, replica, share)

    async def discard(self) -> None:
        if on_discard := self._on_discard:
            self._on_discard = None
            on_discard()
            await asyncio.to_thread(shutil.rmtree, self._stored.place, ignore_errors=True)
