"""Lists the archives of a store, for loading on demand, and follows the files that come and go there."""

import asyncio
import re
from pathlib import Path

from tsllm.archive.files import stamp_of
from tsllm.archive.ordinary import AnyArchive, open_archive, store_paths
from tsllm.errors import TsllmError
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.operations import Operations
from tsllm.gateway.control.preparation import Prepared
from tsllm.gateway.control.state import Records
from tsllm.gateway.control.version import ModelVersion

_POLL_SECONDS = 1.0


class ModelStore:
    def __init__(self, folder: Path, fleet: Fleet, operations: Operations) -> None:
        self._folder, self._fleet, self._operations = folder, fleet, operations
        self._tried: dict[Path, object] = {}  # the stamp that each had
        self._clashing: set[Path] = set()  # which have a name that is taken

    async def list_all(self) -> list[ModelVersion]:
        """At the start. The caller loads those that had been scaled up."""
        return await self._list(await asyncio.to_thread(self._stamps))

    async def follow(self) -> None:
        """A file counts as come, or as gone, once two polls in a row agree."""
        seen: dict[Path, object] = dict(self._tried)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                before, seen = seen, await asyncio.to_thread(self._stamps)
            except TsllmError:  # the whole store is away, which a volume may be for a moment
                continue
            self._unlist_all_but({*before, *seen})
            for version in await self._list({path: stamp for path, stamp in seen.items() if stamp == before.get(path)}):
                if version.workers:
                    self._fleet.tasks.start(self._operations.restore(version))

    def _stamps(self) -> dict[Path, object]:
        return {path: stamp for path in store_paths(self._folder) if (stamp := stamp_of(path))}

    async def _list(self, stamps: dict[Path, object]) -> list[ModelVersion]:
        """Of versions that come together, the lowest is first, and so the default."""
        fleet = self._fleet
        listed = {version.archive.path for version in fleet.catalog.versions if version.origin == "store"}
        found: list[Prepared] = []
        for path, stamp in stamps.items():
            if self._tried.get(path) != stamp and path not in listed:
                self._tried[path] = stamp
                try:
                    found.append(await asyncio.to_thread(self._prepare, path))
                except Exception as error:  # whatever one file does, the others are listed
                    fleet.report(f"Warning: {path.name} in the store is not served. {error}")
        arrival, added = next(fleet.catalog.arrivals) if found else 0, []
        for prepared in sorted(found, key=lambda each: _in_order(each.archive.version)):
            if not is_unregistered(fleet.state.records, prepared.archive) and not self._is_served(prepared.archive):
                version = await self._operations.as_saved(prepared, "store")
                try:
                    self._operations.add(version, arrival)
                except TsllmError as error:
                    self._operations.delete_adapters(version)
                    self._clashing.add(prepared.archive.path)
                    fleet.report(f"Warning: {prepared.archive.path.name} in the store is not served. {error}")
                else:
                    added.append(version)
                    await self._operations.save_default(version.name)
        return added

    def _prepare(self, path: Path) -> Prepared:
        archive = open_archive(path)
        return self._fleet.preparer.prepare(archive, archive.name, {})

    def _is_served(self, archive: AnyArchive) -> bool:
        model = self._fleet.catalog.models.get(archive.name)
        version = model and model.versions.get(archive.version)
        return bool(version and is_same_file(version.archive, archive))

    def _unlist_all_but(self, paths: set[Path]) -> None:
        """One that is loaded has a private copy, and stays until it is unloaded."""
        for version in self._fleet.catalog.versions:
            is_unused = not version.staged and not version.changing.locked()
            if version.origin == "store" and version.archive.path not in paths and is_unused:
                self._fleet.report(f"{version.name} {version.version} has left the store.")
                self._operations.remove(version)
                while self._clashing:  # one may have had its name
                    self._tried.pop(self._clashing.pop(), None)
        self._tried = {path: stamp for path, stamp in self._tried.items() if path in paths}


def is_same_file(first: AnyArchive, second: AnyArchive) -> bool:
    return first.path.resolve() == second.path.resolve()


def file_marks(archive: AnyArchive) -> list[tuple[int, int]]:
    return [(stamp.size, stamp.mtime_ns) for stamp in archive.files.stamp[1]] if archive.files.stamp else []


def is_unregistered(records: Records, archive: AnyArchive) -> bool:
    """An archive that was unregistered stays so, until it is registered again or its file changes."""
    return records.find(archive.name, archive.version).unregistered == file_marks(archive)


def _in_order(version: str) -> list[tuple[int, str]]:
    return [(len(part), part) for part in re.findall(r"\d+|\D+", version)]
