"""Loads an archive that has changed beside the old one, switches to it, and lets the old one finish."""

import asyncio
import weakref

from tsllm.archive.files import stamp_of
from tsllm.errors import RequestError
from tsllm.gateway.control.events import RELOAD_FAULTS, Reloaded
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.operations import Operations
from tsllm.gateway.control.tasks import until
from tsllm.gateway.control.version import ModelVersion

_POLL_SECONDS = 0.5


class Reloader:
    def __init__(self, fleet: Fleet, operations: Operations) -> None:
        self._fleet, self._operations = fleet, operations

    async def watch(self) -> None:
        """An archive is tried once it has been the same for two polls, and then not again until it changes.

        Without --watch, only models that load on demand and are not loaded follow their files.
        """
        tried: weakref.WeakKeyDictionary[ModelVersion, object] = weakref.WeakKeyDictionary()
        seen: dict[ModelVersion, object] = {}
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            watched = [each for each in self._fleet.catalog.versions if self._is_watched(each)]
            before, seen = seen, await asyncio.to_thread(_stamps, watched)
            for version, stamp in seen.items():
                is_new = stamp not in (None, tried.get(version, version.archive.files.stamp))
                if is_new and stamp == before.get(version) and not version.changing.locked():
                    tried[version] = stamp
                    self._fleet.tasks.start(self._reload_locked(version))

    async def reload(self, old: ModelVersion) -> None:
        """The caller holds the old version's lock. Raises RequestError if the old one stays."""
        fleet, is_loaded = self._fleet, bool(old.replicas)
        fleet.report(f"The archive of {old.name} has changed.{' Loading it beside the old one.' * is_loaded}")
        try:
            prepared = await asyncio.to_thread(fleet.preparer.prepare_again, old.prepared)
            if old.origin == "store" and prepared.own_name != old.name and not old.is_removed:
                self._operations.remove(old)  # the store lists the other model that the file now holds
                return
            await self._operations.replace(old, new := ModelVersion(fleet, prepared, old.origin, old.workers, old.url))
        except Exception as error:  # whatever the new file does, the old one must go on serving
            if old.is_removed:
                raise old.gone() from None
            code = error.code if isinstance(error, RequestError) else None
            fleet.emit(None, Reloaded(old.name, fault := code if code and code in RELOAD_FAULTS else "bad_archive"))
            fleet.report(
                f"The new archive of {old.name} is not served{', and the old one still is' * is_loaded}: {error}"
            )
            raise RequestError(str(error), status=507 if fault == "no_memory" else 500, code=fault) from None
        fleet.emit(None, Reloaded(old.name, "success"))
        fleet.report(f"{old.name} now serves its new archive, version {new.version}.")
        if is_loaded:
            fleet.tasks.start(self._report_end(old))
        if new.version != old.version and old.name in fleet.state.records.models:
            await fleet.state.change(lambda records: records.renumber(old.name, old.version, new.version))

    def _is_watched(self, version: ModelVersion) -> bool:
        return self._fleet.options.watch or (version.is_on_demand and not version.staged)

    async def _reload_locked(self, version: ModelVersion) -> None:
        async with version.changing:
            if not version.is_removed:
                await self.reload(version)

    async def _report_end(self, old: ModelVersion) -> None:
        await until(lambda: old not in self._fleet.unlisted)
        self._fleet.report(f"The old archive of {old.name} has finished its requests, and is unloaded.")


def _stamps(versions: list[ModelVersion]) -> dict[ModelVersion, object]:
    return {version: stamp_of(version.archive.path) for version in versions}
