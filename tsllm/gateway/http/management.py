"""TorchServe's management API over the registry, with TorchServe's own replies, statuses and error bodies."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from tsllm.archive.ordinary import AnyArchive, OrdinaryArchive, open_archive
from tsllm.errors import RequestError, TsllmError
from tsllm.gateway.control.catalog import Model
from tsllm.gateway.control.version import ModelVersion
from tsllm.gateway.control.waiting import QueueTicket
from tsllm.gateway.control.worker import WorkerRequest
from tsllm.gateway.http.context import RouteContext, is_ordinary
from tsllm.gateway.http.descriptions import describe
from tsllm.gateway.http.errors import TorchServeError, not_registered, torchserve_response
from tsllm.gateway.http.middleware import admin_route
from tsllm.gateway.http.parameters import (
    DescribeModel,
    ListModels,
    Parameters,
    RegisterModel,
    ScaleWorkers,
    Schema,
    read_parameters,
)
from tsllm.gateway.http.store_paths import find_in_store
from tsllm.protocols.http.fields import Json

_PAGE = 100  # the most models in one list
_PROCESSING = "Processing worker updates..."


class Management:
    """`default_workers` is TorchServe's default_workers_per_model, which an ordinary archive gets."""

    def __init__(self, context: RouteContext, store: Path, default_workers: int) -> None:
        self._context, self._registry = context, context.registry
        self._store, self._default_workers = store, default_workers
        self._max_workers: WeakKeyDictionary[ModelVersion, int] = WeakKeyDictionary()  # only shown, as in TorchServe

    @admin_route
    async def list_models(self, request: web.Request) -> web.Response:
        given = await self._parameters(request, ListModels)
        first = max(given.next_page_token, 0)
        end = first + (given.limit if 0 <= given.limit <= _PAGE else _PAGE)
        models = self._registry.models
        listed = [{"modelName": name, "modelUrl": models[name].default.url} for name in sorted(models)[first:end]]
        return torchserve_response(({"nextPageToken": str(end)} if end <= len(models) else {}) | {"models": listed})

    @admin_route
    async def describe(self, request: web.Request) -> web.Response:
        given = await self._parameters(request, DescribeModel)
        name, number = request.match_info["name"], request.match_info.get("version")
        if number == "all":
            return torchserve_response([self._describe(each) for each in self._model(name).versions.values()])
        version = self._version(name, number)
        custom = await _customized_metadata(request, version) if given.customized and is_ordinary(version) else {}
        return torchserve_response([self._describe(version) | custom])

    @admin_route
    async def register(self, request: web.Request) -> web.Response:
        given = await self._parameters(request, RegisterModel, is_change=True)
        if given.url is None:
            raise RequestError("Parameter url is required.", "url")
        if given.runtime not in (None, "python", "python3"):
            raise RequestError(f"Invalid RuntimeType value: {given.runtime}", "runtime")
        archive = await asyncio.to_thread(self._open, given.url, given.handler)
        name = given.model_name or archive.name
        listed = self._registry.models[name].versions.get(archive.version) if name in self._registry.models else None
        if listed and listed.origin != "store":  # --on-demand may have listed the file before its script registers it
            raise RequestError(f"Model version {archive.version} is already registered for model {name}", status=409)
        workers, most = self._initial_workers(archive, given.initial_workers)
        with _as_failed_start(name, archive.version):
            version = await self._registry.register(
                archive, workers=workers, wait=given.synchronous, name=name, given=_keys(archive, given), url=given.url
            )
        self._max_workers[version] = most
        registered = f'Model "{name}" Version: {version.version} registered with {workers} initial workers'
        if not workers:
            return _status(f"{registered}. Use scale workers API to add workers for the model.")
        return _status(registered) if given.synchronous else _status(_PROCESSING, 202)

    @admin_route
    async def scale(self, request: web.Request) -> web.Response:
        given = await self._parameters(request, ScaleWorkers, is_change=True)
        name, number = request.match_info["name"], request.match_info.get("version", given.model_version)
        most = given.min_worker if given.max_worker is None else given.max_worker
        if most < given.min_worker:
            raise RequestError("max_worker cannot be less than min_worker.", "max_worker")
        version = self._version(name, number)
        with _as_failed_start(name, version.version):
            await self._registry.scale(name, version.version, given.min_worker, wait=given.synchronous)
        self._max_workers[version] = most
        if not given.synchronous:
            return _status(_PROCESSING, 202)
        which = f"{name}, version: {number}" if number else name
        return _status(f"Workers scaled to {given.min_worker} for model: {which}")

    @admin_route
    async def set_default(self, request: web.Request) -> web.Response:
        await self._parameters(request, Parameters, is_change=True)
        name, number = request.match_info["name"], request.match_info["version"]
        if number not in self._model(name).versions:
            message = f"Model version {number} does not exist for model {name}"  # here without its colons
            raise TorchServeError(message, "ModelVersionNotFoundException", status=404, code="model_not_found")
        await self._registry.set_default(name, number)
        return _status(f'Default version successfully updated for model "{name}" to "{number}"')

    @admin_route
    async def unregister(self, request: web.Request) -> web.Response:
        await self._parameters(request, Parameters, is_change=True)
        name, number = request.match_info["name"], request.match_info.get("version")
        try:
            await self._registry.unregister(name, number)
        except RequestError as error:
            if error.status == 403:
                message = f"Cannot remove default version for model {name}"
                raise TorchServeError(message, "InvalidModelVersionException", status=403) from None
            if error.status == 404:
                raise not_registered(name, number if name in self._registry.models else None) from None
            raise
        return _status(f'Model "{name}" unregistered')

    async def _parameters(self, request: web.Request, schema: type[Schema], *, is_change: bool = False) -> Schema:
        request["as_torchserve"] = True
        given = await read_parameters(request, schema, self._context.bodies)
        if is_change:
            self._context.check_started()
        return given

    def _model(self, name: str) -> Model:
        if name not in self._registry.models:
            raise not_registered(name)
        return self._registry.models[name]

    def _version(self, name: str, number: str | None) -> ModelVersion:
        model = self._model(name)
        if number is not None and number not in model.versions:
            raise not_registered(name, number)
        return model.default if number is None else model.versions[number]

    def _describe(self, version: ModelVersion) -> Json:
        most = max(self._max_workers.get(version, 0), version.workers)
        return describe(version, most, self._registry.options.max_waiting)

    def _open(self, url: str, handler: str | None) -> AnyArchive:
        path = find_in_store(self._store, url)
        if handler and (Path(handler).is_absolute() or ".." in handler):
            raise RequestError("handler must be a file in the archive, or the name of a built-in handler.", "handler")
        try:
            return open_archive(path, handler)
        except TsllmError as error:
            raise TorchServeError(str(error), "InvalidModelException", status=400, code="bad_archive") from None

    def _initial_workers(self, archive: AnyArchive, asked: int | None) -> tuple[int, int]:
        """The minimum and the maximum. An ordinary archive's YAML wins, as on TorchServe. Ours always says 1 there."""
        if not isinstance(archive, OrdinaryArchive):
            count = self._registry.options.replicas if asked in (None, -1) else asked
            return count, count
        least, most = archive.yaml.get("minWorkers"), archive.yaml.get("maxWorkers")
        if isinstance(least, int) and isinstance(most, int) and 0 < least <= most:
            return least, most
        count = self._default_workers if asked is None else max(asked, 0)
        return count, count


def _keys(archive: AnyArchive, given: RegisterModel) -> dict[str, Any]:
    """The parameters as the keys that are laid over the archive's YAML."""
    keys: dict[str, Any]
    if isinstance(archive, OrdinaryArchive):
        timeouts = {"responseTimeout": given.response_timeout, "startupTimeout": given.startup_timeout}
        keys = {"handler": given.handler, "batchSize": given.batch_size, "maxBatchDelay": given.max_batch_delay}
        keys |= {key: value for key, value in timeouts.items() if key not in archive.yaml}  # as on TorchServe
    elif given.handler:
        raise RequestError(f"{archive.path.name} is a tsllm archive, whose handler is chosen at build.", "handler")
    else:
        keys = {"max_num_seqs": given.batch_size, "startup_timeout": given.startup_timeout}
    return {key: value for key, value in keys.items() if value not in (None, -1)}


@contextlib.contextmanager
def _as_failed_start(name: str, version: str) -> Iterator[None]:
    """TorchServe's words, which scripts may look for, and then the cause, which TorchServe leaves in its log."""
    try:
        yield
    except RequestError as error:
        if error.status in (500, 507):
            error.args = (f"Failed to start workers for model {name} version: {version}. {error}",)
        raise


async def _customized_metadata(request: web.Request, version: ModelVersion) -> Json:
    """What an ordinary handler's describe_handle returns. It waits its turn like any request."""
    headers = {str(name): value for name, value in request.headers.items()}
    sent = WorkerRequest(request["id"], "", b"", headers, client=request["client"], kind="describe")
    ticket = QueueTicket(request["client"], version=version.version)
    async with version.acquire(ticket) as replica, replica.worker.request(sent) as reply:
        body = b"".join([chunk async for chunk in reply.body])
    if reply.status != 200:
        raise RequestError(f"The handler of {version.name} failed to describe it.", status=reply.status)
    try:
        value = json.loads(body or "null")
    except (ValueError, RecursionError):
        value = {}
    return {} if value is None else {"customizedMetadata": value if isinstance(value, dict) else {}}


def _status(message: str, status: int = 200) -> web.Response:
    return torchserve_response({"status": message}, status)
