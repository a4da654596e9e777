"""vLLM's routes that load and unload a LoRA adapter, with its replies."""

import asyncio
from pathlib import Path

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.gateway.http.context import RouteContext
from tsllm.gateway.http.middleware import admin_route
from tsllm.gateway.http.parameters import LoadAdapterRequest, UnloadAdapterRequest, read_parameters
from tsllm.gateway.http.store_paths import find_in_store
from tsllm.protocols.http.fields import unsupported


class AdapterRoutes:
    def __init__(self, context: RouteContext, store: Path) -> None:
        self._context, self._registry, self._store = context, context.registry, store

    @admin_route
    async def load(self, request: web.Request) -> web.Response:
        request["as_vllm"] = True
        given = await read_parameters(request, LoadAdapterRequest, self._context.bodies)
        if not (given.lora_name and given.lora_path):
            raise RequestError("Both 'lora_name' and 'lora_path' must be provided.")
        self._context.check_started()
        if any(given.lora_name in version.adapters for version in self._registry.versions):
            if given.load_inplace:
                raise unsupported("load_inplace", "Unload the adapter first, or load the new one under another name.")
            raise RequestError(f"The lora adapter '{given.lora_name}' has already been loaded.", "lora_name")
        path = await asyncio.to_thread(find_in_store, self._store, given.lora_path)
        await self._registry.load_adapter(given.lora_name, path, given.model)
        return web.Response(text=f"Success: LoRA adapter '{given.lora_name}' added successfully.")

    @admin_route
    async def unload(self, request: web.Request) -> web.Response:
        request["as_vllm"] = True
        name = (await read_parameters(request, UnloadAdapterRequest, self._context.bodies)).lora_name
        if not name:
            raise RequestError("'lora_name' needs to be provided to unload a LoRA adapter.", "lora_name")
        self._context.check_started()
        try:
            await self._registry.unload_adapter(name)
        except RequestError as error:
            if error.status == 404:
                error.args = (f"The lora adapter '{name}' cannot be found.",)
            raise
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")
