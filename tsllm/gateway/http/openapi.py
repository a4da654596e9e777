"""The OpenAPI document at /openapi.json, made from the table of routes and the requests' schemas."""

import re
from collections.abc import Sequence

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

import tsllm
from tsllm.gateway.http.endpoints import Endpoint
from tsllm.gateway.http.middleware import access_of
from tsllm.protocols.http.fields import Json, Object

_VARIABLE = re.compile(r"\{(\w+)(?::[^}]*)?\}")
_MODEL = {"type": "string", "description": "A model or an adapter. It may be left out if only one suits the route."}
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key, or the admin key."},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "An API key, or the admin key."},
    "admin": {"type": "http", "scheme": "bearer", "description": "The admin key."},
}
_RESPONSES = {
    "200": {"description": "The reply, as the route's own API defines it."},
    "default": {"description": "An error, in the form of the route's own API."},
}
_METRICS = {"summary": "Prometheus metrics", "responses": _RESPONSES, "security": []}  # which make_app adds


def openapi_document(endpoints: Sequence[Endpoint], *, needs_key: bool) -> Json:
    bodies = dict.fromkeys(body for endpoint in endpoints for body in endpoint.bodies)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    schemas = definitions["$defs"]
    for schema in schemas.values():
        schema.pop("additionalProperties", None)  # fields without an effect, such as "user", are accepted
    reference_to = {body: references[body, "validation"] for body in bodies}
    for body in bodies:
        if issubclass(body, Object):
            schemas[reference_to[body]["$ref"].rpartition("/")[2]]["properties"]["model"] = _MODEL

    security: dict[str, list[Json]] = {"open": [], "key": [{"bearer": []}, {"apiKey": []}] if needs_key else []}
    security["admin"] = [{"admin": []}]
    paths: dict[str, Json] = {"/metrics": {"get": _METRICS}}
    for endpoint in endpoints:
        operation = _operation(endpoint, reference_to) | {"security": security[access_of(endpoint.handler)]}
        paths.setdefault(_VARIABLE.sub(r"{\1}", endpoint.path), {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "tsllm", "version": tsllm.__version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SCHEMES},
    }


def _operation(endpoint: Endpoint, reference_to: dict[type[BaseModel], Json]) -> Json:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _VARIABLE.findall(endpoint.path)
    ]
    if endpoint.query:
        fields = endpoint.query.model_json_schema()["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    operation: Json = {"summary": endpoint.summary, "parameters": parameters, "responses": _RESPONSES}
    if forms := [reference_to[body] for body in endpoint.bodies]:
        content = {"application/json": {"schema": {"anyOf": forms} if len(forms) > 1 else forms[0]}}
        operation["requestBody"] = {"required": endpoint.query not in endpoint.bodies, "content": content}
    elif endpoint.method in ("POST", "PUT") and access_of(endpoint.handler) != "admin":
        operation["requestBody"] = {"content": {"application/json": {}, "*/*": {}}}
    return operation
