"""The one owner of the gateway's models, versions, adapters and shares. docs/fleet.md describes what it does.

Its operations refuse with a RequestError that has the status of TorchServe's management API. They run to their end even
if the caller is cancelled.
"""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tsllm.archive.ordinary import AnyArchive
from tsllm.errors import RequestError, SettingsError, TsllmError
from tsllm.gateway.control.catalog import Model
from tsllm.gateway.control.fleet import Fleet, Listener
from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.on_demand import OnDemand
from tsllm.gateway.control.operations import Operations
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.reloader import Reloader
from tsllm.gateway.control.startup import Startup
from tsllm.gateway.control.state import Records, VersionRecord
from tsllm.gateway.control.store import ModelStore, file_marks, is_same_file
from tsllm.gateway.control.tasks import until
from tsllm.gateway.control.version import ModelVersion
from tsllm.gateway.control.worker import WorkerBackend

MAX_WORKERS = 256  # of one version


class Registry:
    """Enter it, and call `start`. Leaving it stops all workers at once."""

    def __init__(self, backend: WorkerBackend, options: RegistryOptions, machine: Machine | None = None) -> None:
        if options.on_demand and not options.store:
            raise SettingsError("--on-demand needs a --store.")
        self.options = options
        self._fleet = Fleet(backend, options, machine or Machine(), lambda version: self._on_demand.demand(version))
        self._catalog, self._tasks, self._operations = self._fleet.catalog, self._fleet.tasks, Operations(self._fleet)
        self._from_command: set[tuple[str, str]] = set()  # names and versions
        self._reloader = Reloader(self._fleet, self._operations)
        self._on_demand: OnDemand = OnDemand(self._fleet, self._operations, self._reloader)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        versions = [*self._catalog.versions, *self._fleet.unlisted]
        for version in versions:
            version.is_removed = True
            version.refuse_waiting(RequestError("The server is stopping.", status=503))
        await self._tasks.close()
        for version in versions:
            if staged := version.staged:
                version.staged = None
                await staged.discard()
        self._operations.adapters.close()

    async def start(self, archives: Sequence[AnyArchive]) -> None:
        """Load these, and what was registered before. Raises TsllmError if one of these does not load."""
        options, self._from_command = self.options, {(archive.name, archive.version) for archive in archives}
        store = (
            ModelStore(options.store, self._fleet, self._operations) if options.store and options.on_demand else None
        )
        await self._tasks.run(Startup(self._fleet, self._operations).run(archives, store))
        self._fleet.is_starting = False
        if options.watch or store:
            self._tasks.start(self._reloader.watch())
        if store:
            self._tasks.start(store.follow())
        if store and options.idle_timeout:
            self._tasks.start(self._on_demand.unload_idle(options.idle_timeout))

    def subscribe(self, listener: Listener) -> None:
        self._fleet.listeners.append(listener)

    @property
    def models(self) -> Mapping[str, Model]:
        return self._catalog.models

    @property
    def versions(self) -> list[ModelVersion]:
        return self._catalog.versions

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        """Of the models and the adapters, by name."""
        return self._catalog.cards

    @property
    def capacity(self) -> int:
        """The requests that all versions together may hold, running and waiting."""
        return self._fleet.capacity

    @property
    def ready(self) -> bool:
        """A version that has not served yet, that has no workers, or that is not the default, does not count."""
        defaults = (model.default for model in self._catalog.models.values())
        expected = (version for version in defaults if version.workers and version.is_established)
        return not self._fleet.is_starting and all(version.is_healthy for version in expected)

    def find(self, name: object, version: str | None = None, task: str | tuple[str, ...] | None = None) -> ModelVersion:
        """The version with this name, or with such an adapter. A request need not name the only model for its task."""
        if self._fleet.is_starting:
            try:
                return self._catalog.find(name, version, task)
            except RequestError:  # it may not be listed yet
                raise _starting() from None
        return self._catalog.find(name, version, task)

    async def register(
        self,
        archive: AnyArchive,
        workers: int = 1,
        wait: bool = True,
        *,
        name: str | None = None,
        given: Mapping[str, Any] | None = None,
        url: str | None = None,
    ) -> ModelVersion:
        """Without `wait`, it returns once the version is listed, and a load that then fails removes it again."""
        self._check(workers)
        version, loading = await self._tasks.run(self._list(archive, workers, name or archive.name, given or {}, url))
        if wait:
            await self._tasks.result_of(loading)
        return version

    async def unregister(self, name: str, version: str | None = None, wait: bool = True) -> None:
        """New requests no longer reach it. With `wait`, it returns when its own have finished and its workers ended."""
        self._check()
        removed = await self._tasks.run(self._unregister(name, version))
        await until(lambda: not wait or removed not in self._fleet.unlisted)

    async def scale(self, name: str, version: str | None, workers: int, wait: bool = True) -> None:
        """With --on-demand, a version with no workers loads at its next request."""
        self._check(workers)
        found = self._catalog.get(name, version)
        if (missing := workers - len(found.replicas)) > 0 and not found.changing.locked():
            self._check_room(found, missing)
        scaling = self._begin(found, workers, self._operations.scale(found, workers), "is not scaled")
        if wait:
            await self._tasks.result_of(scaling)

    async def set_default(self, name: str, version: str) -> None:
        self._check()

        async def switch() -> None:
            await self._operations.set_default(self._catalog.get(name, version))

        await self._tasks.run(switch())

    async def load_adapter(self, name: str, path: Path, model: str | None = None) -> None:
        """Into the default version of `model`, which need not be named if only one model suits."""
        self._check()
        await self._tasks.run(self._operations.adapters.load(name, path, model))

    async def unload_adapter(self, name: str) -> None:
        """New requests no longer reach it. It returns when its own have finished and it is unloaded."""
        self._check()
        await self._tasks.run(self._operations.adapters.unload(name))

    def _check(self, workers: int = 0) -> None:
        if self._fleet.is_starting:
            raise _starting()
        if not 0 <= workers <= MAX_WORKERS:
            raise RequestError(f"A version can have 0 to {MAX_WORKERS} workers, not {workers}.")

    def _check_room(self, version: ModelVersion, count: int) -> None:
        self._fleet.room.check(self._operations.launcher.wish([(version, count)]), self._fleet.shares.usage())

    def _begin(
        self, version: ModelVersion, workers: int, work: Coroutine[Any, Any, None], failure: str
    ) -> "asyncio.Task[None]":
        """From this moment on, requests wait for the workers. A failure is logged, since its caller may have gone."""
        task = self._tasks.start(work)
        if workers:
            version.expect_workers_from(task)

        def report(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and isinstance(error := task.exception(), TsllmError):
                self._fleet.report(f"{version.name} {version.version} {failure}. {error}")

        task.add_done_callback(report)
        return task

    async def _list(
        self, archive: AnyArchive, workers: int, name: str, given: Mapping[str, Any], url: str | None
    ) -> "tuple[ModelVersion, asyncio.Task[None]]":
        try:
            prepared = await asyncio.to_thread(self._fleet.preparer.prepare, archive, name, given)
        except TsllmError as error:
            raise RequestError(str(error)) from None
        version = ModelVersion(self._fleet, prepared, "api", workers, url)
        listed = self._catalog.models[name].versions.get(version.version) if name in self._catalog.models else None
        if listed and listed.origin == "store" and is_same_file(listed.archive, archive):
            self._check_room(version, workers)
            return version, self._begin(listed, workers, self._adopt(listed, version), "is not registered")
        self._catalog.check_names(version)
        self._check_room(version, workers)
        self._operations.add(version)
        return version, self._begin(version, workers, self._load(version), "is not registered")

    async def _load(self, version: ModelVersion) -> None:
        await self._operations.load(version)
        await self._save(version)

    async def _adopt(self, listed: ModelVersion, version: ModelVersion) -> None:
        """A script copies a file to the store and registers it. That must work when --on-demand has seen it first."""
        async with listed.locked() as old:
            if old.origin != "store":
                self._catalog.check_names(version)
            await self._operations.replace(old, version)
        await self._save(version, keeps_adapters=True)

    async def _save(self, version: ModelVersion, *, keeps_adapters: bool = False) -> None:
        state, settings = self._fleet.state, dict(version.prepared.given)
        values = {"path": state.relative(version.archive.path), "url": version.url, "workers": version.workers}

        def edit(records: Records) -> None:
            old = records.find(version.name, version.version) if keeps_adapters else VersionRecord()
            record = old.model_copy(update=values | {"settings": dict(settings), "unregistered": None})
            records.model(version.name).versions[version.version] = record

        await state.change(edit)
        await self._operations.save_default(version.name)

    async def _unregister(self, name: str, number: str | None) -> ModelVersion | None:
        state = self._fleet.state
        try:
            version = self._catalog.get(name, number)
        except RequestError:
            saved = state.records.models.get(name)  # one that could not be restored still has its record
            dormant = [key for key, each in saved.versions.items() if each.path] if saved else []
            if not (dormant := [key for key in dormant if number in (None, key)]):
                raise
            await state.change(lambda records: [records.forget(name, key) for key in dormant])
            return None
        model = self._catalog.models[name]
        if version is model.default and len(model.versions) > 1:
            raise RequestError(f"Cannot remove default version for model {name}", status=403)
        self._operations.remove(version)
        is_listed = self.options.on_demand and version.prepared.own_name == name
        comes_back = is_listed or version.is_from_startup or (name, version.version) in self._from_command

        def edit(records: Records) -> None:
            records.forget(name, version.version)
            if comes_back:
                records.version(name, version.version).unregistered = file_marks(version.archive)

        await state.change(edit)
        return version


def _starting() -> RequestError:
    return RequestError("The server is still loading its models.", status=503, code="not_ready")
