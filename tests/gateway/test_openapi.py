"""/openapi.json and /version."""

import re

import jsonschema
import pytest
from openapi_spec_validator import validate

import tsllm
from support.fake_archives import fake_archive
from support.fake_gateway import fake_gateway
from support.virtual_clock import on_virtual_clock
from tsllm.gateway.http.middleware import access_of


@pytest.mark.parametrize("has_admin", [False, True])
@on_virtual_clock
async def test_the_document_is_valid_and_has_every_route_and_no_other(tmp_path, has_admin, monkeypatch):
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/v1/endpoints/1/deployedModels/2:predict")
    async with fake_gateway(fake_archive(tmp_path, "llm"), **({"store": tmp_path} if has_admin else {})) as gateway:
        validate(document := (await gateway.get("/openapi.json")).json)
        listed = {
            (method.upper(), path): each for path, item in document["paths"].items() for method, each in item.items()
        }
        served = {
            (route.method, re.sub(r"\{(\w+):[^}]*\}", r"{\1}", route.path)): access_of(route.handler)
            for route in gateway.server.routes
            if not route.path.startswith("/static/")
        } | {("GET", "/metrics"): "open"}
        assert listed.keys() == served.keys()
        assert (("POST", "/models") in listed) == (("POST", "/v1/load_lora_adapter") in listed) == has_admin
        for (method, path), operation in listed.items():
            without_key = await gateway.call(method, re.sub(r"\{\w+\}", "x", path), key=None)
            assert without_key.status == (401 if operation["security"] else 200), path
            assert (operation["security"] == [{"admin": []}]) == (served[method, path] == "admin")


@on_virtual_clock
async def test_its_schemas_take_what_clients_send(tmp_path):
    async with fake_gateway(fake_archive(tmp_path, "llm")) as gateway:
        document = (await gateway.get("/openapi.json")).json
        assert (await gateway.get("/version", key=None)).json == {"version": tsllm.__version__}
    schema = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    body = {"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "user": "ann", "max_tokens": 5}
    assert validator.is_valid(body)
    assert not any(validator.is_valid(body | wrong) for wrong in ({"messages": []}, {"model": 1}, {"n": 0}))
