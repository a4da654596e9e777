"""The gateway's one table of routes."""

import json
import os
from collections.abc import Iterator

from aiohttp import web

from tsllm.gateway.http import page, parameters
from tsllm.gateway.http.adapters import AdapterRoutes
from tsllm.gateway.http.context import RouteContext
from tsllm.gateway.http.endpoints import Endpoint
from tsllm.gateway.http.inference import Inference
from tsllm.gateway.http.keys import Keys
from tsllm.gateway.http.management import Management
from tsllm.gateway.http.openapi import openapi_document
from tsllm.gateway.http.status import Status
from tsllm.protocols.routes import ROUTES, route_name

_NAME = "{name:[^/:]+}"
_V2_MODELS = (f"/v2/models/{_NAME}", f"/v2/models/{_NAME}/versions/{{version}}")
_METHODS = ("GET", "POST", "PUT")  # TorchServe treats them alike, and `curl -T` sends PUT


def route_table(context: RouteContext, keys: Keys, default_workers: int) -> list[web.RouteDef]:
    """Without an admin key, the management routes do not exist."""
    document = b""

    async def openapi(request: web.Request) -> web.Response:
        nonlocal document
        document = document or json.dumps(openapi_document(endpoints, needs_key=keys.required)).encode()
        return web.Response(body=document, content_type="application/json")

    status, inference = Status(context), Inference(context)
    table = [
        Endpoint("GET", "/", page.serve_file, "The chat page"),
        Endpoint("GET", "/openapi.json", openapi, "This document"),
        *_status(status),
        *_inference(inference),
    ]
    if keys.has_admin and (store := context.registry.options.store):
        table += _admin(Management(context, store, default_workers), AdapterRoutes(context, store))
    vertex = list(_vertex(status, inference))
    taken = {(each.method, each.path) for each in vertex}
    endpoints = vertex + [each for each in table if (each.method, each.path) not in taken]
    files = [web.get(path, page.serve_file) for path in page.FILES if path != "/"]
    return [endpoint.route() for endpoint in endpoints] + files


def _status(status: Status) -> Iterator[Endpoint]:
    yield Endpoint("GET", "/v2/health/live", status.live, "Whether the gateway runs")
    yield Endpoint("GET", "/health", status.health, "Whether the gateway runs and is not stopping")
    yield Endpoint("GET", "/get_load", status.load, "How many requests run or wait, for vllm-router")
    for path in ("/ready", "/v2/health/ready"):
        yield Endpoint("GET", path, status.ready, "Whether the models take requests")
    yield Endpoint("GET", "/ping", status.ping, "Whether the models take requests, in TorchServe's words")
    yield Endpoint("GET", "/version", status.version, "tsllm's version")
    yield Endpoint("GET", "/v1/models", status.models, "The models and adapters")
    yield Endpoint("GET", f"/v1/models/{_NAME}", status.model, "One model, and whether it is ready")
    yield Endpoint("GET", "/v2", status.server_metadata, "KServe's server metadata")
    for path in _V2_MODELS:
        yield Endpoint("GET", path, status.model_metadata, "KServe's model metadata")
        yield Endpoint("GET", f"{path}/ready", status.model, "One model, and whether it is ready")


def _inference(inference: Inference) -> Iterator[Endpoint]:
    for name, route in ROUTES.items():
        yield Endpoint(route.method, f"/{name}", inference.by_body, route.summary, route.bodies)
    yield Endpoint("POST", "/invocations", inference.invoke, "SageMaker's prediction")
    yield Endpoint("POST", f"/models/{_NAME}/invoke", inference.by_path, "SageMaker's prediction, of one of several")
    yield Endpoint("POST", f"/v1/models/{_NAME}:predict", inference.by_path, "KServe v1's prediction")
    yield Endpoint("POST", f"/v1/models/{_NAME}:explain", inference.explain, "KServe v1's explanation")
    for path in _V2_MODELS:
        yield Endpoint("POST", f"{path}/infer", inference.by_path, "KServe v2's prediction")
        yield Endpoint("POST", f"{path}/explain", inference.explain, "KServe v2's explanation")
    for method in _METHODS:
        for path in (_NAME, f"{_NAME}/{{version}}"):
            yield Endpoint(method, f"/predictions/{path}", inference.by_path, "TorchServe's prediction")
            yield Endpoint(method, f"/explanations/{path}", inference.explain, "TorchServe's explanation")
        path = f"/predictions/{_NAME}/{{version}}/{{route:.*}}"
        yield Endpoint(method, path, inference.by_path, "A route under a model, such as v1/chat/completions")


def _admin(models: Management, adapters: AdapterRoutes) -> Iterator[Endpoint]:
    register, scale = parameters.RegisterModel, parameters.ScaleWorkers
    yield Endpoint("GET", "/models", models.list_models, "List the models", query=parameters.ListModels)
    yield Endpoint("POST", "/models", models.register, "Register an archive of the store", (register,), register)
    for path in ("/models/{name}", "/models/{name}/{version}"):
        yield Endpoint("GET", path, models.describe, "Describe a version, or `all`", query=parameters.DescribeModel)
        yield Endpoint("PUT", path, models.scale, "Set a version's number of workers", (scale,), scale)
        yield Endpoint("DELETE", path, models.unregister, "Unregister a version")
    yield Endpoint("PUT", "/models/{name}/{version}/set-default", models.set_default, "Make a version the default")
    yield Endpoint("POST", "/v1/load_lora_adapter", adapters.load, "Load an adapter", (parameters.LoadAdapterRequest,))
    yield Endpoint(
        "POST", "/v1/unload_lora_adapter", adapters.unload, "Unload an adapter", (parameters.UnloadAdapterRequest,)
    )


def _vertex(status: Status, inference: Inference) -> Iterator[Endpoint]:
    """Vertex AI names these two routes in the environment. They win over any others of the same path."""
    if path := os.environ.get("AIP_HEALTH_ROUTE"):
        yield Endpoint("GET", f"/{route_name(path)}", status.ready, "Whether the models take requests, for Vertex AI")
    if path := os.environ.get("AIP_PREDICT_ROUTE"):
        yield Endpoint("POST", f"/{route_name(path)}", inference.invoke, "Vertex AI's prediction")
