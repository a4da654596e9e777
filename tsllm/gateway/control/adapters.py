"""Loads and unloads adapters while their model serves. An adapter is on every replica of its version, or on none."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from tsllm.archive.ordinary import OrdinaryArchive
from tsllm.checkpoints.hub.sources import find_adapter
from tsllm.errors import RequestError, TsllmError, shown
from tsllm.gateway.control.catalog import name_taken
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.replica import AdapterError, Replica, ServedAdapter
from tsllm.gateway.control.state import Records
from tsllm.gateway.control.tasks import until
from tsllm.gateway.control.version import ModelVersion
from tsllm.settings import MAX_LORAS, Settings
from tsllm.utils.files import Stamp
from tsllm.utils.scratch import scratch_folder


class Adapters:
    """`load_model` gives a worker to a version that loads on demand. It is called with the version's lock held."""

    def __init__(self, fleet: Fleet, load_model: Callable[[ModelVersion], Awaitable[None]]) -> None:
        self._fleet, self._catalog, self._load_model = fleet, fleet.catalog, load_model
        self._cleanup = contextlib.ExitStack()
        self._folder: Path | None = None

    def close(self) -> None:
        self._cleanup.close()

    async def load(self, name: str, path: Path, model: str | None) -> None:
        version = self._base(model)
        self._check(name, version)
        self._catalog.coming_adapters.add(name)
        try:
            adapter = await self._copied(name, path)
            try:
                async with version.locked() as version:
                    await self._load_everywhere(version, adapter)
            except BaseException:
                self.delete(adapter)
                raise
        finally:
            self._catalog.coming_adapters.discard(name)
        saved = {name: self._fleet.state.relative(path)}
        await self._fleet.state.change(lambda all_: all_.version(version.name, version.version).adapters.update(saved))

    async def unload(self, name: str) -> None:
        """Several versions of a model may each have come with it."""
        if holders := [version for version in self._catalog.versions if version.serves(name)]:
            adapters = {version: version.adapters[name] for version in holders}
            for adapter in adapters.values():
                adapter.is_leaving = True

            def record(records: Records) -> None:
                for version, adapter in adapters.items():
                    _record_unload(records, version, adapter)

            await self._fleet.state.change(record)
            await asyncio.gather(*(self._unload(*each) for each in adapters.items()))
        else:
            await self._forget_saved(name)

    async def _unload(self, version: ModelVersion, adapter: ServedAdapter) -> None:
        await until(lambda: not adapter.num_requests)
        with contextlib.suppress(RequestError):  # its model has gone meanwhile
            async with version.locked() as current:
                if current.adapters.get(adapter.name) is adapter:
                    del current.adapters[adapter.name]
                    self._fleet.on_change()
                await self._set_everywhere(current)
        self.delete(adapter)

    async def restore(self, version: ModelVersion) -> None:
        """Give a version that is not listed yet the adapters that it had before the restart."""
        record = self._fleet.state.records.find(version.name, version.version)
        for name in record.unloaded_adapters:
            version.adapters.pop(name, None)
        for name, path in record.adapters.items():
            try:
                self._check(name, version)
                version.adapters[name] = await self._copied(name, self._fleet.state.absolute(path))
                version.adapters[name].is_proven = False
            except TsllmError as error:
                self._fleet.report(f"Warning: the adapter {name} of {version.name} is not restored. {error}")

    def delete(self, adapter: ServedAdapter) -> None:
        if adapter.copy:
            shutil.rmtree(adapter.copy, ignore_errors=True)

    def _base(self, model: str | None) -> ModelVersion:
        if model:
            return self._catalog.get(model)
        ours = [each.default for each in self._catalog.models.values() if each.default.card.get("task") != "predict"]
        return ours[0] if len(ours) == 1 else self._catalog.find(None, task="generate")

    def _check(self, name: str, version: ModelVersion) -> None:
        try:
            Settings.parse({"lora_modules": {name: "."}})
        except TsllmError:
            message = f"An adapter cannot be named {shown(name)}. Give up to 100 letters, digits and '_.-'."
            raise RequestError(message, "lora_name") from None
        taken = (self._catalog.models, self._catalog.adapters, self._catalog.coming_adapters, version.adapters)
        if name == version.name or any(name in names for names in taken):
            raise name_taken(name, 400)
        if isinstance(version.archive, OrdinaryArchive):
            raise RequestError(f"{version.name} takes no adapters, since `tsllm build` did not make it.", "model")
        if len(version.adapters) >= MAX_LORAS:
            raise RequestError(f"{version.name} has {MAX_LORAS} adapters, which is the limit.")

    async def _copied(self, name: str, path: Path) -> ServedAdapter:
        self._folder = self._folder or self._cleanup.enter_context(scratch_folder())
        adapter = ServedAdapter(name, Path(tempfile.mkdtemp(dir=self._folder)))
        try:
            await asyncio.to_thread(_copy, path, adapter)
        except (TsllmError, OSError) as error:
            self.delete(adapter)
            raise RequestError(str(error), "lora_path", status=400 if isinstance(error, TsllmError) else 500) from None
        return adapter

    async def _load_everywhere(self, version: ModelVersion, adapter: ServedAdapter) -> None:
        """A replica that is still starting loads the version's adapters itself, before it is ready."""
        if version.is_on_demand and not version.replicas:
            await self._load_model(version)
        wanted = version.adapters | {adapter.name: adapter}
        if not any(replica.ready for replica in version.replicas):
            status, why = (503, "is loading or restarting") if version.replicas else (409, "has no workers")
            raise RequestError(f"{version.name} {why}, so it cannot load an adapter now.", status=status)
        try:
            while lacking := [each for each in version.replicas if each.ready and each.differs_from(wanted)]:
                if errors := await _set(lacking, wanted):
                    raise errors[0]
            if version.is_removed:
                raise version.gone()
        except TsllmError as error:
            await self._set_everywhere(version)
            cause = error.cause if isinstance(error, AdapterError) else error
            raise cause if isinstance(cause, RequestError) else RequestError(str(cause)) from None
        version.adapters[adapter.name] = adapter
        self._fleet.on_change()

    async def _set_everywhere(self, version: ModelVersion) -> None:
        """Unload what the version does not have. If a worker fails at that, no request reaches what it keeps."""
        await _set([replica for replica in version.replicas if replica.ready], version.adapters)

    async def _forget_saved(self, name: str) -> None:
        """An adapter that could not be restored still has its record."""

        def holders(records: Records) -> list[dict[str, str]]:
            every = [record.adapters for model in records.models.values() for record in model.versions.values()]
            return [adapters for adapters in every if name in adapters]

        if not holders(self._fleet.state.records):
            raise RequestError(f"There is no adapter {shown(name)}.", "lora_name", status=404, code="model_not_found")
        await self._fleet.state.change(lambda records: [adapters.pop(name) for adapters in holders(records)])


def hand_over(old: ModelVersion, new: ModelVersion) -> None:
    """A version that replaces another keeps the adapters that were loaded, and not those that were unloaded."""
    for name in old.built_in_adapters.keys() & new.built_in_adapters.keys():
        new.built_in_adapters[name] = old.built_in_adapters[name]
    dropped = old.built_in_adapters.keys() - old.adapters.keys()
    new.adapters = {name: adapter for name, adapter in new.built_in_adapters.items() if name not in dropped}
    new.adapters |= {name: adapter for name, adapter in old.adapters.items() if adapter.copy}


async def _set(replicas: list[Replica], wanted: Mapping[str, ServedAdapter]) -> list[BaseException]:
    with contextlib.ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(replica.held())
        results = await asyncio.gather(*(each.set_adapters(wanted) for each in replicas), return_exceptions=True)
    return [result for result in results if result]


def _copy(path: Path, adapter: ServedAdapter) -> None:
    assert adapter.copy
    if not path.is_dir():
        raise RequestError(f"There is no folder {shown(path.name)}.")
    for file in find_adapter(str(path.absolute())).files:
        stamp = Stamp.of(file)
        shutil.copyfile(file, adapter.copy / file.name)
        stamp.check(file)


def _record_unload(records: Records, version: ModelVersion, adapter: ServedAdapter) -> None:
    record = records.version(version.name, version.version)
    record.adapters.pop(adapter.name, None)
    if not adapter.copy and adapter.name not in record.unloaded_adapters:
        record.unloaded_adapters.append(adapter.name)
