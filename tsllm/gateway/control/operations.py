"""The few operations that start-up, --watch, the management API and loading on demand all call.

Each changes the catalog in one step, with no await in it, so a request sees the state before or after. Slow work on
one version is ordered by its lock. Removing a version takes no lock: it marks it, and the slow work then gives up.
"""

from tsllm.errors import RequestError
from tsllm.gateway.control.adapters import Adapters, hand_over
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.launcher import Launcher
from tsllm.gateway.control.preparation import Prepared
from tsllm.gateway.control.state import Records
from tsllm.gateway.control.tasks import until
from tsllm.gateway.control.version import ModelVersion, Origin


class Operations:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.launcher = Launcher(fleet)
        self.adapters = Adapters(fleet, self.load_on_demand)

    async def as_saved(self, prepared: Prepared, origin: Origin) -> ModelVersion:
        """A new version, with the workers and adapters that it had before the restart."""
        record = self._fleet.state.records.find(prepared.archive.name, prepared.archive.version)
        version = ModelVersion(self._fleet, prepared, origin, record.workers or 0, record.url)
        if record.workers is None and origin == "command":
            version.workers = version.usual_workers
        await self.adapters.restore(version)
        return version

    def add(self, version: ModelVersion, arrival: int | None = None) -> None:
        self._fleet.catalog.add(version, arrival)
        saved = self._fleet.state.records.models.get(version.name)
        if saved and saved.default == version.version and (version.origin != "api" or self._fleet.is_starting):
            self._fleet.catalog.set_default(version)
        self._fleet.on_change()
        for warning in version.prepared.warnings:
            self._fleet.report(f"{version.name}: {warning}")

    async def load(self, version: ModelVersion) -> None:
        """Give a version that has just been added its workers. If that fails, it is removed again."""
        try:
            async with version.changing:
                if not version.is_on_demand:
                    await self.launcher.stage(version)
                if version.workers and not version.is_removed:
                    await self.launcher.add_replicas(version, version.workers)
            if version.is_removed:
                raise version.gone()
        except Exception as cause:
            error = version.gone() if version.is_removed else cause
            if not version.is_removed:
                await self._take_back(version, error if isinstance(error, RequestError) else None)
            await until(lambda: version not in self._fleet.unlisted)
            raise error from None
        version.is_established = True

    async def _take_back(self, version: ModelVersion, error: RequestError | None) -> None:
        model = self._fleet.catalog.models[version.name]
        was_default = model.default is version
        self.remove(version, error)
        if was_default and model.versions and not self._fleet.is_starting:
            await self.set_default(model.default)

    async def restore(self, version: ModelVersion) -> None:
        """Give a version from before the restart its workers. The server goes on without one that fails."""
        try:
            if version.origin != "store":
                await self.load(version)
            elif workers := version.workers:
                version.workers = 0  # if this fails, it still loads on demand
                await self.scale(version, workers)
        except RequestError as error:
            self._fleet.report(f"Warning: {version.name} {version.version} is not restored. {error}")

    async def save_default(self, name: str) -> None:
        """Once a model has several versions, so that the order in which a restart finds them does not matter."""
        model, saved = self._fleet.catalog.models.get(name), self._fleet.state.records.models.get(name)
        if model and len(model.versions) > 1 and not (saved and saved.default):
            await self.set_default(model.default)

    async def set_default(self, version: ModelVersion) -> None:
        self._fleet.catalog.set_default(version)
        await self._fleet.state.change(lambda records: setattr(records.model(version.name), "default", version.version))

    async def load_on_demand(self, version: ModelVersion, *, only_for_waiters: bool = False) -> None:
        """The caller holds the version's lock."""
        count = version.usual_workers
        await self.launcher.add_replicas(version, count, lambda: not only_for_waiters or version.num_waiting > 0)

    async def scale(self, version: ModelVersion, workers: int) -> None:
        """Returns once the new workers serve, or the surplus ones have finished their requests and stopped."""
        async with version.locked() as version:
            try:
                while (missing := workers - len(version.replicas)) > 0 and not version.is_removed:
                    await self.launcher.add_replicas(version, missing)
            except RequestError as error:
                raise version.gone() if version.is_removed else error from None
            if version.is_removed:
                raise version.gone()
            version.workers, version.is_established = workers, True
            await self._fleet.state.change(lambda records: _record_workers(records, version, workers))
            if not workers and not version.is_on_demand:
                await until(lambda: not version.num_waiting or version.num_loads)
            by_worth = sorted(version.replicas, key=lambda each: (not each.takes_requests, each.is_late, -each.load))
            version.retire(surplus := [] if version.is_removed else by_worth[workers:])
        for replica in surplus:
            await replica.ended.wait()

    async def replace(self, old: ModelVersion, new: ModelVersion) -> None:
        """Load `new` beside `old`, whose lock the caller holds, and switch to it. If that fails, `old` serves on."""
        hand_over(old, new)
        self._fleet.unlisted.add(new)
        old.candidate = new
        try:
            self._fleet.catalog.check_names(new, old)
            if count := new.workers or len(old.replicas):
                await self.launcher.add_replicas(new, count, lambda: not old.is_removed, replaces=old)
            elif not new.is_on_demand:
                await self.launcher.stage(new)
            if old.is_removed:
                raise old.gone()
            self._fleet.catalog.replace(old, new)
        except Exception:
            new.is_removed, old.candidate = True, None
            await self.launcher.close(new)
            raise
        self._fleet.unlisted.discard(new)
        for adapter in new.adapters.values():
            adapter.is_proven &= bool(count)
        new.is_established, new.last_used = True, old.last_used
        self._withdraw(old, old.gone())

    def remove(self, version: ModelVersion, error: RequestError | None = None) -> None:
        """It stays among the fleet's unlisted versions until its requests have finished and its files are gone."""
        self._fleet.catalog.remove(version)
        self._withdraw(version, error or version.gone())

    def delete_adapters(self, version: ModelVersion) -> None:
        for adapter in version.adapters.values():
            self.adapters.delete(adapter)

    def _withdraw(self, version: ModelVersion, error: RequestError) -> None:
        self._fleet.unlisted.add(version)
        self._fleet.on_change()
        version.withdraw(error)
        self._fleet.tasks.start(self._close(version))

    async def _close(self, version: ModelVersion) -> None:
        await self.launcher.close(version)
        if not version.successor:
            self.delete_adapters(version)


def _record_workers(records: Records, version: ModelVersion, workers: int) -> None:
    records.version(version.name, version.version).workers = workers
