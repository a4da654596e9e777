"""Loads a model when a request asks for it, and unloads it when it has been idle."""

import asyncio
import weakref
from typing import NamedTuple

from tsllm.archive.files import stamp_of
from tsllm.errors import RequestError
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.keeper import LONGEST_PAUSE_SECONDS
from tsllm.gateway.control.launcher import LoadError
from tsllm.gateway.control.operations import Operations
from tsllm.gateway.control.reloader import Reloader
from tsllm.gateway.control.room import idle_seconds
from tsllm.gateway.control.tasks import now
from tsllm.gateway.control.version import ModelVersion

_POLL_SECONDS = 0.5


class _Failure(NamedTuple):
    error: RequestError
    pause: float
    until: float


class OnDemand:
    def __init__(self, fleet: Fleet, operations: Operations, reloader: Reloader) -> None:
        self._fleet, self._operations, self._reloader = fleet, operations, reloader
        self._failures: weakref.WeakKeyDictionary[ModelVersion, _Failure] = weakref.WeakKeyDictionary()

    def demand(self, version: ModelVersion) -> None:
        """For a while after a load has failed, requests get its error, so that it cannot keep unloading others."""
        if (failure := self._failures.get(version)) and now() < failure.until:
            version.refuse_waiting(failure.error)
        else:
            version.is_demanded = True
            self._fleet.tasks.start(self._load(version))

    async def unload_idle(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for version in self._fleet.catalog.versions:
                is_settled = version.replicas and version.is_on_demand and not version.changing.locked()
                if is_settled and idle_seconds(version) >= seconds:
                    self._fleet.report(f"Unloading {version.name} {version.version}, which has been idle.")
                    version.retire(version.replicas)

    async def _load(self, version: ModelVersion) -> None:
        try:
            async with version.changing:
                if version.is_on_demand and not version.replicas and not version.is_removed:
                    await self._load_current(version)
            self._failures.pop(version, None)
        except Exception as cause:
            error = cause if isinstance(cause, RequestError) else LoadError(f"{version.name} did not load: {cause!r}")
            if not version.is_removed:
                self._fleet.report(f"{version.name} {version.version} is not loaded. {error}")
                pause = min(2 * last.pause + 1, LONGEST_PAUSE_SECONDS) if (last := self._failures.get(version)) else 1
                error = RequestError(str(error), status=error.status, code=error.code)  # which holds no frames
                self._failures[version] = _Failure(error, pause, now() + pause)
                version.refuse_waiting(error)
        version.is_demanded = False
        version.refresh()
        await self._operations.launcher.unstage(version)

    async def _load_current(self, version: ModelVersion) -> None:
        """If its file has changed since it was listed, its requests go to the version that is there now."""
        if (
            not version.staged
            and await asyncio.to_thread(stamp_of, version.archive.path) != version.archive.files.stamp
        ):
            await self._reloader.reload(version)
        else:
            self._fleet.report(f"Loading {version.name} {version.version} for a request.")
            await self._operations.load_on_demand(version, only_for_waiters=True)
