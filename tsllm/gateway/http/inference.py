"""Finds a request's model, waits for its turn, and forwards it. The protocols stay in the handler."""

import contextlib
import json
import re
import sys
import time
from dataclasses import replace
from typing import Literal

from aiohttp import web

from tsllm.errors import RequestError, shown
from tsllm.gateway.control.version import ModelVersion
from tsllm.gateway.control.waiting import QueueTicket
from tsllm.gateway.control.worker import WorkerRequest
from tsllm.gateway.http.context import RouteContext, is_ordinary, label
from tsllm.gateway.http.errors import no_workers
from tsllm.gateway.http.relay import relay
from tsllm.protocols.http.body import MAX_BODY_BYTES, check_body_size, check_json_size
from tsllm.protocols.http.fields import Json
from tsllm.protocols.routes import ROUTES, route_name

_STEP = re.compile(r"[\w-][\w.:-]*", re.ASCII)  # in the path of a user's own route; never "." or ".."
_PROMPT_KEYS = ("instructions", "system", "messages", "input", "prompt", "policy", "instances", "inputs")
_PROMPT_CHARACTERS = 16384
_BEST_PRIORITY = -sys.maxsize  # for a request whose body, and so whose priority, is not known yet

Kind = Literal["predict", "explain"]


class Inference:
    def __init__(self, context: RouteContext) -> None:
        self._context = context

    async def by_path(self, request: web.Request) -> web.StreamResponse:
        """The URL names the model."""
        version = self._context.find_by_path(request)
        return await self._read_and_forward(request, version, request.match_info.get("route", ""))

    async def explain(self, request: web.Request) -> web.StreamResponse:
        version = self._context.find_by_path(request)
        if not is_ordinary(version):
            raise RequestError(f"{version.name} has no explanations. Only an ordinary archive's handler gives them.")
        return await self._read_and_forward(request, version, "", "explain")

    async def invoke(self, request: web.Request) -> web.StreamResponse:
        """SageMaker's and Vertex AI's route. An ordinary archive's body may have a "model" with another meaning."""
        registry, named = self._context.registry, _named_in_query(request)
        try:
            version = self._context.find(named)
        except RequestError:
            return await self.by_body(request)
        if not is_ordinary(version):
            return await self.by_body(request)
        label(request, version, None)
        if named or len(registry.models) == 1:
            return await self._read_and_forward(request, version, "")
        body = await self._context.bodies.read(request, version.max_body_bytes, may_be_compressed=True)
        if len(body) <= MAX_BODY_BYTES and (_json_object(body) or {}).get("model") in [*registry.cards]:
            return await self._forward_by_body(request, body, MAX_BODY_BYTES)
        request["as_torchserve"] = True
        return await self._forward(request, version, "", body, QueueTicket(request["client"]))

    async def by_body(self, request: web.Request) -> web.StreamResponse:
        """The query or the body names the model, unless only one suits the route."""
        models = self._context.registry.models
        if len(models) == 1:  # so that a refusal is counted for it
            request["model"] = next(iter(models))
        limits = (model.default.max_body_bytes for model in models.values() if not is_ordinary(model.default))
        limit = max(limits, default=MAX_BODY_BYTES)
        check_body_size(body := await self._context.bodies.read(request, limit), limit)
        return await self._forward_by_body(request, body, limit)

    async def _forward_by_body(self, request: web.Request, body: bytes, limit: int) -> web.StreamResponse:
        """The body has been checked against `limit`."""
        value = _json_object(body)
        route = name if (name := route_name(request.path)) in ROUTES else ""
        if value is None and route and request.method == "POST" and len(self._context.registry.models) > 1:
            check_json_size(body.decode("latin-1"))
            raise RequestError('The body must be a JSON object such as {"model": "...", "messages": [...]}.')
        named = _named_in_query(request) or (value or {}).get("model")
        version = self._context.find(named, task=ROUTES[route].tasks if route else None)
        label(request, version, named)
        if route and is_ordinary(version):
            message = f"{version.name} is an ordinary TorchServe archive, which has no /{route}."
            raise RequestError(f"{message} Call it at /predictions/{version.name}.", "model", code="unsupported_model")
        request["as_torchserve"] = is_ordinary(version)
        ticket, value = _ticket(request, version, value, body), None  # a waiting request holds only its bytes
        if version.max_body_bytes < limit:
            check_body_size(body, version.max_body_bytes)
        return await self._forward(request, version, route, body, ticket)

    async def _read_and_forward(
        self, request: web.Request, version: ModelVersion, route: str, kind: Kind = "predict"
    ) -> web.StreamResponse:
        """The body is parsed only if the queue has a use for it: to choose a replica, or the order of waiting."""
        _check_route(version, route)
        ordinary = is_ordinary(version)
        request["as_torchserve"] = ordinary and not request.path.startswith("/v2/")
        try:
            version.check_room(request["client"], 0 if ordinary else _BEST_PRIORITY)
        except RequestError as error:
            if ordinary and error.status == 503 and not (version.workers or version.is_on_demand):
                raise no_workers(version.name, request.match_info.get("version")) from None
            raise
        limit = version.max_body_bytes
        body = await self._context.bodies.read(request, limit, may_be_compressed=ordinary)
        value = None
        if not ordinary:
            check_body_size(body, limit)
            if version.wants_prompt or (not version.has_free_slot and b'"priority"' in body):
                value = _json_object(body)
        ticket, value = _ticket(request, version, value, body), None
        ticket = replace(ticket, version=request.match_info.get("version"))
        return await self._forward(request, version, route, body, ticket, kind)

    async def _forward(
        self,
        request: web.Request,
        version: ModelVersion,
        route: str,
        body: bytes,
        ticket: QueueTicket,
        kind: Kind = "predict",
    ) -> web.StreamResponse:
        with self._context.bodies.holding(body):
            async with version.acquire(ticket) as replica:
                sent = WorkerRequest(
                    request["id"],
                    route,
                    body,
                    _headers(request, replica.card),
                    adapter=ticket.adapter,
                    client=ticket.client,
                    waited_seconds=time.monotonic() - request["arrived"],
                    kind=kind,
                )
                request["replica"] = replica.name
                async with replica.worker.request(sent) as reply:
                    return await relay(request, reply)


def _named_in_query(request: web.Request) -> str | None:
    return request.query.get("model_name") or request.query.get("model")


def _check_route(version: ModelVersion, route: str) -> None:
    if not route or route in ROUTES or route in ("v1/models", *(f"v1/models/{name}" for name in version.cards)):
        return
    if not (version.card.get("forward_headers") and len(route) < 1000 and all(map(_STEP.fullmatch, route.split("/")))):
        raise RequestError(f"There is no route {shown(route)} under a model. Try v1/chat/completions.", status=404)


def _headers(request: web.Request, card: Json) -> dict[str, str]:
    """A user's own handler sees the client's headers. The worker withholds the keys, and what TorchServe would obey."""
    headers = {str(name): value for name, value in request.headers.items()} if card.get("forward_headers") else {}
    if card.get("task") == "predict":
        return headers
    content_type = request.headers.get("Content-Type", "")
    if not re.fullmatch(r"[ -~]{0,200}", content_type):
        raise RequestError(f"The Content-Type {shown(content_type)} is not one.", status=415)
    headers = {name: value for name, value in headers.items() if name.lower() != "content-type"}
    # `curl -d` calls any body a form, which TorchServe would take apart. Untyped, the handler tells text from JSON.
    if content_type and not content_type.lower().startswith("application/x-www-form-urlencoded"):
        headers["Content-Type"] = content_type
    return headers


def _json_object(body: bytes) -> Json | None:
    with contextlib.suppress(ValueError, RecursionError, RequestError):  # the handler says what is wrong
        check_json_size(body.decode("latin-1"))
        return value if isinstance(value := json.loads(body), dict) else None
    return None


def _ticket(request: web.Request, version: ModelVersion, value: Json | None, body: bytes) -> QueueTicket:
    if is_ordinary(version):
        return QueueTicket(request["client"])
    prompt = _prompt(value, body) if version.wants_prompt else ""
    return QueueTicket(request["client"], _priority(value or {}), prompt, request.get("adapter"))


def _priority(value: Json) -> int:
    """KServe's and SageMaker's requests have it under "parameters". The handler refuses one that is no whole number."""
    options = value.get("parameters")
    given = value.get("priority", options.get("priority") if isinstance(options, dict) else None)
    return int(given) if type(given) is int or (isinstance(given, float) and given.is_integer()) else 0


def _prompt(value: Json | None, body: bytes) -> str:
    """Text that two requests share as far as their prompts do."""
    with contextlib.suppress(RecursionError):
        if text := "".join(str(value[key]) for key in _PROMPT_KEYS if value and value.get(key)):
            return text[:_PROMPT_CHARACTERS]
    return body[:_PROMPT_CHARACTERS].decode("latin-1")
