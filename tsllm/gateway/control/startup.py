"""Loads the models of the command line, and then those that were registered before the restart."""

import asyncio
from collections.abc import Sequence

from tsllm.archive.ordinary import AnyArchive, OrdinaryArchive, open_archive
from tsllm.errors import SettingsError, about
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.given_loras import model_for_loras
from tsllm.gateway.control.operations import Operations
from tsllm.gateway.control.preparation import Prepared
from tsllm.gateway.control.shares import NoRoomError
from tsllm.gateway.control.state import VersionRecord
from tsllm.gateway.control.store import ModelStore, is_unregistered
from tsllm.gateway.control.version import ModelVersion
from tsllm.utils.sizes import format_size


class Startup:
    def __init__(self, fleet: Fleet, operations: Operations) -> None:
        self._fleet, self._operations = fleet, operations

    async def run(self, archives: Sequence[AnyArchive], store: ModelStore | None) -> None:
        """Raises TsllmError if a model of the command line does not load. Any other is left out, with a warning."""
        await self._fleet.state.load()
        given = await self._add_given(archives)
        others = [*await self._add_registered(), *(await store.list_all() if store else ())]
        self._check_settings_have_models()
        await self._load_together(given)
        await asyncio.gather(*map(self._operations.restore, others))
        for name, saved in self._fleet.state.records.models.items():
            if (model := self._fleet.catalog.models.get(name)) and saved.default not in (None, model.default.version):
                self._fleet.report(
                    f"Warning: the default version of {name} is {model.default.version}, since {saved.default} is gone."
                )

    async def _add_given(self, archives: Sequence[AnyArchive]) -> list[ModelVersion]:
        fleet, options = self._fleet, self._fleet.options
        adapted = model_for_loras(archives) if fleet.preparer.for_startup.get("lora_modules") else None
        is_alone = len(archives) * options.replicas == 1 and not (options.expects_more_models or options.memory_limit)
        arrival, versions = next(fleet.catalog.arrivals), []
        for archive in archives:
            if is_unregistered(fleet.state.records, archive):
                fleet.report(
                    f"Warning: {archive.name} {archive.version} is not served, since it was unregistered. Register it "
                    "again, or change its file."
                )
                continue
            given = {} if isinstance(archive, OrdinaryArchive) else dict(fleet.preparer.for_startup)
            if archive.name != adapted:
                given.pop("lora_modules", None)
            with about(archive.name if len(archives) > 1 else None):
                prepared = await asyncio.to_thread(
                    fleet.preparer.prepare, archive, archive.name, given, is_alone=is_alone
                )
            versions.append(await self._operations.as_saved(prepared, "command"))
            self._operations.add(versions[-1], arrival)
        return versions

    async def _add_registered(self) -> list[ModelVersion]:
        fleet, versions = self._fleet, []
        for name, saved in list(fleet.state.records.models.items()):
            for number, record in list(saved.versions.items()):
                model = fleet.catalog.models.get(name)
                if record.path is None or (model and number in model.versions):
                    continue
                try:
                    prepared = await asyncio.to_thread(self._prepare, name, record)
                    if (found := prepared.archive.version) != number:
                        await fleet.state.change(lambda records: records.renumber(name, number, found))  # noqa: B023
                    self._operations.add(version := await self._operations.as_saved(prepared, "api"))
                except Exception as error:  # whatever one file does, the others are restored
                    fleet.report(f"Warning: {name} {number} is not restored. {error}")
                    continue
                versions.append(version)
        return versions

    def _prepare(self, name: str, record: VersionRecord) -> Prepared:
        assert record.path
        handler = record.settings.get("handler")
        archive = open_archive(self._fleet.state.absolute(record.path), handler if isinstance(handler, str) else None)
        return self._fleet.preparer.prepare(archive, name, record.settings)

    def _check_settings_have_models(self) -> None:
        fleet = self._fleet
        for name in [name for name in fleet.preparer.names_with_settings if name not in fleet.catalog.models]:
            message = f"There are settings for {name}, and no model has that name"
            if not fleet.options.expects_more_models:
                raise SettingsError(f"{message}. The models are {', '.join(fleet.catalog.models)}.")
            fleet.report(f"Warning: {message} yet.")

    async def _load_together(self, versions: list[ModelVersion]) -> None:
        """Their shares are planned at once, so that each gets its part whatever their order."""
        fleet, launcher = self._fleet, self._operations.launcher
        wish = launcher.wish([(version, version.workers) for version in versions])
        try:
            shares = await fleet.room.take(wish, lambda: True)
        except NoRoomError as error:
            if scaled := [version for version in versions if version.workers > version.usual_workers]:
                for version in scaled:
                    fleet.report(f"Warning: {version.name} is not scaled to {version.workers} workers again. {error}")
                    version.workers = version.usual_workers
                return await self._load_together(versions)
            assert isinstance(error.owner, ModelVersion)
            with about(error.owner.name if len(versions) > 1 else None):
                raise
        for version in versions:
            if not version.is_on_demand:
                await launcher.stage(version)

        async def load(version: ModelVersion) -> None:
            async with version.changing:
                await launcher.start(version, version.workers, [share for share in shares if share.owner is version])

        await asyncio.gather(*(fleet.tasks.run(load(version)) for version in versions if version.workers))
        if any(version.need.is_ordinary for version in versions) and (excess := fleet.shares.excess()):
            raise SettingsError(f"Once loaded, the models need {format_size(excess)} more than --memory-limit.")
        for version in versions:
            version.is_established = True
        return None
