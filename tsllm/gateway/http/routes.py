"""The gateway's routes. It finds the model and forwards; the protocols stay in the handler."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from typing import Any

from aiohttp import web
from yarl import URL

import tsllm
from tsllm.errors import RequestError, shown
from tsllm.gateway.control.backend import Backend, Model
from tsllm.gateway.http import page
from tsllm.gateway.http.bodies import BodyReader
from tsllm.protocols.http.body import check_body_size, check_json_size
from tsllm.protocols.routes import ROUTES, route_name

_OPEN_PATHS = ("/health", "/ready", "/ping", "/metrics", "/v2/health/live", "/v2/health/ready")
_NAME = "{name:[^/:]+}"
_STEP = re.compile(r"[\w-][\w.:-]*", re.ASCII)  # in the path of a user's own route; never "." or ".."
_VERTEX_ROUTES = {"AIP_HEALTH_ROUTE": "/ready", "AIP_PREDICT_ROUTE": "/invocations"}  # its names for these two
_PROMPT_CHARACTERS = 16384


class Routes:
    def __init__(self, backend: Backend, is_draining: Callable[[], bool]) -> None:
        self._backend, self._is_draining = backend, is_draining
        self.bodies = BodyReader()
        self._vertex_routes = [
            f"/{route_name(os.environ.get(name) or usual)}" for name, usual in _VERTEX_ROUTES.items()
        ]
        self.open_paths = {*_OPEN_PATHS, *page.FILES, self._vertex_routes[0]}  # which need no key

    def table(self) -> list[web.RouteDef]:
        v2 = [f"/v2/models/{_NAME}", f"/v2/models/{_NAME}/versions/{{version}}"]
        predictions = [f"/predictions/{_NAME}{rest}" for rest in ("", "/{version}", "/{version}/{route:.*}")]
        table = [
            *(web.get(path, page.serve_file) for path in page.FILES),
            *(web.get(path, self._health) for path in ("/health", "/v2/health/live")),
            *(web.get(path, self._ready) for path in ("/ready", "/ping", "/v2/health/ready")),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.get(f"/v1/models/{_NAME}", self._model),
            web.get("/v2", self._server_metadata),
            *(web.get(path, self._model_metadata) for path in v2),
            *(web.get(f"{path}/ready", self._model) for path in v2),
            *(web.route(route.method, f"/{name}", self._by_body) for name, route in ROUTES.items()),
            web.post("/invocations", self._by_body),
            *(web.post(path, self._by_path) for path in (f"/v1/models/{_NAME}:predict", *(f"{p}/infer" for p in v2))),
            *(web.route(method, path, self._by_path) for path in predictions for method in ("GET", "POST", "PUT")),
        ]
        health, predict = self._vertex_routes
        vertex = [web.get(health, self._ready), web.post(predict, self._by_body)]
        taken = {(route.method, route.path) for route in vertex}
        return vertex + [route for route in table if (route.method, route.path) not in taken]

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        ready = self._backend.ready and not self._is_draining()
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=(await self._backend.metrics()).encode(), headers=headers)

    async def _models(self, request: web.Request) -> web.Response:
        """OpenAI's list and KServe v1's share this path, and so the reply."""
        cards = {name: card for model in self._backend.models.values() for name, card in model.cards.items()}
        return web.json_response({"object": "list", "data": [*cards.values()], "models": [*cards]})

    async def _model(self, request: web.Request) -> web.Response:
        model = self._named(request)
        ready = model.balancer.is_healthy and not self._is_draining()
        name = request["named"]
        return web.json_response(model.cards[name] | {"name": name, "ready": ready}, status=200 if ready else 503)

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return web.json_response({"name": "tsllm", "version": tsllm.__version__, "extensions": []})

    async def _model_metadata(self, request: web.Request) -> web.Response:
        model, texts = self._named(request), {"datatype": "BYTES", "shape": [-1]}
        output = {
            "datatype": model.card.get("output_type", "BYTES"),
            "shape": [-1] * (1 + (model.card.get("task") == "embed")),
        }
        tensors = {
            "inputs": [{"name": "text_input", **texts}],
            "outputs": [{"name": model.card.get("output_name"), **output}],
        }
        return web.json_response(
            {"name": request["named"], "versions": [model.version], "platform": "tsllm", **tensors}
        )

    async def _by_path(self, request: web.Request) -> web.StreamResponse:
        model, route = self._named(request), request.match_info.get("route", "")
        is_own = model.card.get("forward_headers") and all(map(_STEP.fullmatch, route.split("/"))) and len(route) < 1000
        if not is_own and route not in (
            "",
            "v1/models",
            *(f"v1/models/{name}" for name in (model.name, *model.loras)),
            *ROUTES,
        ):
            raise RequestError(f"There is no route {shown(route)} under a model. Try v1/chat/completions.", status=404)
        model.balancer.check_room()
        body = await self.bodies.read(request, model.max_body_bytes)
        value = _json_object(body) if len(model.balancer.replicas) > 1 else None
        prompt, value = _prompt(value, body), None
        return await self._forward(request, model, route, body, prompt)

    async def _by_body(self, request: web.Request) -> web.StreamResponse:
        if len(self._backend.models) == 1:  # so that a refusal is counted for it
            request["model"] = next(iter(self._backend.models))
        limit = max(model.max_body_bytes for model in self._backend.models.values())
        value = _json_object(body := await self.bodies.read(request, limit))
        route = name if (name := route_name(request.path)) in ROUTES else ""
        if value is None and route and request.method == "POST" and len(self._backend.models) > 1:
            check_json_size(body.decode("latin-1"))
            raise RequestError('The body must be a JSON object such as {"model": "...", "messages": [...]}.')
        named = request.query.get("model_name") or request.query.get("model") or (value or {}).get("model")
        model = self._backend.find(named, task=ROUTES[route].task if route else None)
        request["model"], request["named"] = model.name, named
        prompt, value = _prompt(value, body), None  # a waiting request holds no more than its bytes
        if model.max_body_bytes < limit:
            check_body_size(body, model.max_body_bytes)
        return await self._forward(request, model, route, body, prompt)

    async def _forward(
        self, request: web.Request, model: Model, route: str, body: bytes, prompt: str
    ) -> web.StreamResponse:
        with self.bodies.holding(body):
            return await self._backend.forward(request, model, route, body, _content_type(request), prompt)

    def _named(self, request: web.Request) -> Model:
        model = self._backend.find(request.match_info["name"], request.match_info.get("version"))
        request["model"], request["named"] = model.name, request.match_info["name"]
        return model


def with_plain_path(request: web.BaseRequest) -> web.BaseRequest:
    """The request without doubled or trailing slashes. A redirect would not do: few clients repeat a POST."""
    path = f"/{route_name(request.rel_url.raw_path)}"
    if path == request.rel_url.raw_path:
        return request
    return request.clone(rel_url=URL.build(path=path, query_string=request.rel_url.raw_query_string, encoded=True))


def _content_type(request: web.Request) -> str:
    """`curl -d` calls any body a form, which TorchServe would take apart. Untyped, the handler tells text from JSON."""
    given = request.headers.get("Content-Type", "")
    if not re.fullmatch(r"[ -~]{0,200}", given):
        raise RequestError(f"The Content-Type {shown(given)} is not one.", status=415)
    return "" if given.lower().startswith("application/x-www-form-urlencoded") else given


def _json_object(body: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError, RequestError):  # the handler says what is wrong
        check_json_size(body.decode("latin-1"))
        return value if isinstance(value := json.loads(body), dict) else None
    return None


def _prompt(value: dict[str, Any] | None, body: bytes) -> str:
    """Text that two requests share as far as their prompts do."""
    keys = ("instructions", "system", "messages", "input", "prompt", "policy", "instances", "inputs")
    with contextlib.suppress(RecursionError):
        if text := "".join(str(value[key]) for key in keys if value and value.get(key)):
            return text[:_PROMPT_CHARACTERS]
    return body[:_PROMPT_CHARACTERS].decode("latin-1")
