"""`tsllm serve --watch`: loads a replaced archive beside the old one, switches to it, and lets the old one finish."""

import asyncio
import itertools
from collections.abc import Callable

from tsllm.archive.reader import stamp_of
from tsllm.errors import TsllmError
from tsllm.gateway.access_log import AccessLog
from tsllm.gateway.control.backend import Backend, Model
from tsllm.gateway.control.balancer import Replica
from tsllm.torchserve.deployment import Deployment, NoRoomError
from tsllm.torchserve.process import TorchServe
from tsllm.torchserve.store import StoredModel

_POLL_SECONDS = 0.5
_LAST_METRICS_SECONDS = 0.5  # for a drained worker to publish that it has no requests


class Reloader:
    """`server` gives the TorchServe that has loaded, or None while it starts."""

    def __init__(
        self, deployment: Deployment, backend: Backend, server: Callable[[], TorchServe | None], access_log: AccessLog
    ) -> None:
        self._deployment, self._backend, self._server, self._access_log = deployment, backend, server, access_log
        self._numbers = itertools.count(1)
        self._tried = [archive.files.stamp for archive in deployment.archives]

    async def run(self) -> None:
        """An archive is tried once it has been the same for two polls, and then not again until it changes."""
        seen = list(self._tried)
        async with asyncio.TaskGroup() as retirements:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                for index, archive in enumerate(self._deployment.archives):
                    before, seen[index] = seen[index], stamp_of(archive.path)
                    if seen[index] in (None, self._tried[index]) or seen[index] != before:
                        continue
                    if server := self._server():
                        self._tried[index] = seen[index]
                        await self._reload(index, server, retirements)

    async def _reload(self, index: int, server: TorchServe, retirements: asyncio.TaskGroup) -> None:
        old = self._deployment.models[index]
        model, metrics = self._backend.models[old.name], self._backend.own_metrics
        self._access_log.event(f"The archive of {old.name} has changed. Loading it beside the old one.")
        new: StoredModel | None = None
        try:
            archive, new = await asyncio.to_thread(self._deployment.stage, index, next(self._numbers))
            for name in new.replicas:
                await asyncio.to_thread(server.register, name)
            card = await self._backend.card_of(Replica(new.replicas[0], new.version, ready=True))
            if self._server() is not server:
                raise TsllmError("TorchServe died meanwhile.")
        except Exception as error:  # whatever the new file does, the old one must go on serving
            fault = "no_memory" if isinstance(error, NoRoomError) else "load_failed" if new else "bad_archive"
            metrics.reloads[old.name, fault] += 1
            metrics.reload_faults[old.name] = fault
            self._access_log.event(f"The new archive of {old.name} is not served, and the old one still is: {error}")
            if new:
                await self._remove(new, server)
            return
        self._deployment.archives[index], self._deployment.models[index] = archive, new
        retired = model.switch_to(new, card)
        metrics.reloads[old.name, "success"] += 1
        metrics.reload_faults.pop(old.name, None)
        self._access_log.event(f"{old.name} now serves its new archive, version {new.version}.")
        retirements.create_task(self._retire(model, old, retired, server))

    async def _retire(self, model: Model, old: StoredModel, replicas: list[Replica], server: TorchServe) -> None:
        while any(replica.load for replica in replicas):
            await asyncio.sleep(0.05)
        await asyncio.sleep(_LAST_METRICS_SECONDS)
        await self._remove(old, server)
        self._access_log.event(f"The old archive of {model.name} has finished its requests, and is unloaded.")

    async def _remove(self, stored: StoredModel, server: TorchServe) -> None:
        for name in stored.replicas if server is self._server() else ():
            await asyncio.to_thread(server.unregister, name)
        await asyncio.to_thread(self._deployment.discard, stored)
