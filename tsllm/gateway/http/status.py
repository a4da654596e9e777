"""The routes that say what the server has and how it is. None of them reaches a worker."""

from aiohttp import web

import tsllm
from tsllm.gateway.http.context import RouteContext, is_ordinary
from tsllm.gateway.http.errors import torchserve_response
from tsllm.gateway.http.middleware import open_route
from tsllm.protocols.http.fields import Json


class Status:
    def __init__(self, context: RouteContext) -> None:
        self._context = context

    @open_route
    async def live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    @open_route
    async def health(self, request: web.Request) -> web.Response:
        """Routers probe this path, and so do liveness probes. So it fails only for a server that is ending anyway."""
        if self._context.is_draining:
            return web.json_response({"live": True, "draining": True}, status=503)
        return web.json_response({"live": True})

    @open_route
    async def load(self, request: web.Request) -> web.Response:
        """vllm-router asks with no key."""
        return web.json_response({"load": sum(version.num_requests for version in self._context.registry.versions)})

    @open_route
    async def ready(self, request: web.Request) -> web.Response:
        ready = self._context.is_ready
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    @open_route
    async def ping(self, request: web.Request) -> web.Response:
        ready = self._context.is_ready
        return torchserve_response({"status": "Healthy" if ready else "Unhealthy"}, 200 if ready else 503)

    @open_route
    async def version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": tsllm.__version__})

    async def models(self, request: web.Request) -> web.Response:
        """OpenAI's list and KServe v1's share this path, and so the reply."""
        cards = self._context.registry.cards
        return web.json_response({"object": "list", "data": [*cards.values()], "models": [*cards]})

    async def model(self, request: web.Request) -> web.Response:
        version, name = self._context.find_by_path(request), request.match_info["name"]
        ready = version.is_ready and not self._context.is_draining
        return web.json_response(version.cards[name] | {"name": name, "ready": ready}, status=200 if ready else 503)

    async def server_metadata(self, request: web.Request) -> web.Response:
        return web.json_response({"name": "tsllm", "version": tsllm.__version__, "extensions": []})

    async def model_metadata(self, request: web.Request) -> web.Response:
        version = self._context.find_by_path(request)
        tensors: Json = {"inputs": [], "outputs": []} if is_ordinary(version) else _tensors(version.card)
        versions = [*self._context.registry.models[version.name].versions]
        name = request.match_info["name"]
        return web.json_response({"name": name, "versions": versions, "platform": "tsllm", **tensors})


def _tensors(card: Json) -> Json:
    width = [len(card["labels"])] if "labels" in card else [-1] * (card.get("task") == "embed")
    output = {"datatype": card.get("output_type", "BYTES"), "shape": [-1, *width]}
    return {
        "inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [{"name": card.get("output_name"), **output}],
    }
