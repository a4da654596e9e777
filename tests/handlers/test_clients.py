"""Real clients against real TorchServe."""

import asyncio
import importlib
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import anthropic
import grpc
import openai
import pydantic
import pytest
import ts
from langchain_openai import ChatOpenAI

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPTS = ["The capital of Italy is", "Un café, s'il"]


class Weather(pydantic.BaseModel):
    """Get the weather."""

    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.base_url("llm"), api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def expected(client):
    return [
        choice.text
        for choice in client.completions.create(model="llm", prompt=PROMPTS, max_tokens=4, temperature=0).choices
    ]


def test_openai(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("llm").id] == ["llm"]
    options = {"model": "llm", "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert client.chat.completions.parse(**options, response_format=Weather).choices[0].message.parsed.city
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**options, max_tokens=9000, stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_openai_tool_round_trip(client):
    options = {"model": "llm", "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}
    with client.chat.completions.stream(**options, messages=QUESTION, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Weather)
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}]
    assert client.chat.completions.create(**options, messages=history, max_tokens=4).usage.completion_tokens


def test_responses(client):
    options = {"model": "llm", "input": QUESTION, "temperature": 0}
    with client.responses.stream(**options) as stream:
        assert stream.get_final_response().output_text == client.responses.create(**options).output_text
    assert "Paris" in stream.get_final_response().output_text
    assert client.responses.parse(**options, text_format=Weather).output_parsed.city


def test_anthropic(server):
    client = anthropic.Anthropic(base_url=server.base_url("llm").removesuffix("/v1"), api_key="none", max_retries=0)
    options = {"model": "llm", "messages": QUESTION, "max_tokens": 9000, "extra_body": {"temperature": 0}}
    with client.messages.stream(**options, stop_sequences=["Paris"]) as stream:
        stopped = stream.get_final_message()
    assert client.beta.messages.create(**options).content[0].text.startswith(f"{stopped.content[0].text}Paris")
    assert client.messages.count_tokens(model="llm", messages=QUESTION).input_tokens > 10
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    assert Weather(**client.messages.create(**options, tools=tools, tool_choice={"type": "any"}).content[0].input)
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(**options, tool_choice={"type": "any"})
    assert raised.value.body["error"]["type"] == "invalid_request_error"


def test_langchain(server):
    model = ChatOpenAI(base_url=server.base_url("llm"), api_key="none", model="llm", temperature=0, max_retries=0)
    assert model.invoke(QUESTION).content == "".join(chunk.content for chunk in model.stream(QUESTION))
    assert model.bind_tools([Weather], tool_choice="Weather").invoke("Rome?").tool_calls[0]["name"] == "Weather"
    assert isinstance(model.with_structured_output(Weather).invoke("Rome?"), Weather)


def test_constrained_and_ordinary_requests_share_a_batch(client, expected):
    def complete(extra):
        return client.completions.create(model="llm", prompt=PROMPTS[0], max_tokens=4, temperature=0, extra_body=extra)

    with ThreadPoolExecutor(4) as pool:
        texts = [reply.choices[0].text for reply in pool.map(complete, [{}, {"guided_choice": [" Oslo"]}] * 2)]
    assert texts == [expected[0], " Oslo"] * 2


def test_kserve_rest(server, expected):
    kserve = pytest.importorskip("kserve")

    async def infer(protocol, data):
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol=protocol))
        try:
            return await client.infer(server.url, data, model_name="llm")
        finally:
            await client.close()

    assert asyncio.run(infer("v1", {"instances": [{"prompt": p, "max_tokens": 4} for p in PROMPTS]})) == {
        "predictions": expected
    }
    inputs = [kserve.InferInput("text_input", [2], "BYTES", PROMPTS)]
    response = asyncio.run(infer("v2", kserve.InferRequest("llm", inputs, "id-1", parameters={"max_tokens": 4})))
    assert (response.id, response.outputs[0].data) == ("id-1", expected)


def test_sagemaker_and_vertex(server, expected):
    def invoke(**request):
        return server.http.post(f"{server.url}/invocations", params={"model_name": "llm"}, **request)

    body = {"inputs": PROMPTS[0], "parameters": {"max_new_tokens": 4, "do_sample": False}}
    assert invoke(json=body).json() == [{"generated_text": expected[0]}]
    assert invoke(json={"messages": QUESTION, "max_tokens": 2}).json()["object"] == "chat.completion"
    vertex = {"instances": [{"prompt": p} for p in PROMPTS], "parameters": {"maxOutputTokens": 4}}
    assert server.predict("llm", json=vertex).json() == {"predictions": expected}
    assert "instances[1]" in server.predict("llm", json={"instances": ["a", ""]}).json()["error"]["message"]


def test_open_inference_grpc(server, expected):
    oip = pytest.importorskip("kserve.protocol.grpc.grpc_predict_v2_pb2")

    def infer(texts, tokens):
        request = oip.ModelInferRequest(model_name="llm", id="id-2")
        request.inputs.add(name="text_input", datatype="BYTES", shape=[len(texts)]).contents.bytes_contents.extend(
            texts
        )
        request.inputs.add(name="max_tokens", datatype="INT32", shape=[1]).contents.int_contents.append(tokens)
        with grpc.insecure_channel(server.grpc) as channel:
            route = "/org.pytorch.serve.grpc.openinference.GRPCInferenceService/ModelInfer"
            call = channel.unary_unary(route, type(request).SerializeToString, oip.ModelInferResponse.FromString)
            response = call(request, timeout=60)
        assert response.id == "id-2"
        return response.outputs[0].name, [json.loads(item) for item in response.outputs[0].contents.bytes_contents]

    assert infer([prompt.encode() for prompt in PROMPTS], 4) == ("text_output", expected)
    for texts, tokens, message in (([b"\xff"], 4, "UTF-8"), ([b"a"], 9000, "9001"), ([], 4, "raw_input_contents")):
        name, (error,) = infer(texts, tokens)
        assert name == "error"
        assert message in error["message"]


def test_torchserve_grpc(server, expected, tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(ts.__file__).parent / "frontend" / "model-server.jar") as jar:
        jar.extractall(tmp_path, [name for name in jar.namelist() if name.endswith(".proto")])
    protoc = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-I.",
        "--python_out=.",
        "--grpc_python_out=.",
        "inference.proto",
    ]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    messages, services = (importlib.import_module(name) for name in ("inference_pb2", "inference_pb2_grpc"))

    def request(**body):
        data = json.dumps({"prompt": PROMPTS[0], "max_tokens": 4, "temperature": 0} | body).encode()
        return messages.PredictionsRequest(model_name="llm", input={"data": data})

    with grpc.insecure_channel(server.grpc) as channel:
        stub = services.InferenceAPIsServiceStub(channel)
        assert json.loads(stub.Predictions(request(), timeout=60).prediction)["choices"][0]["text"] == expected[0]
        (only,) = stub.StreamPredictions(request(stream=True, max_tokens=40), timeout=60)
        assert only.prediction.endswith(b"data: [DONE]\n\n")
        (failed,) = stub.StreamPredictions(request(top_p=7), timeout=60)
        assert json.loads(failed.prediction)["error"]["param"] == "top_p"
        abandoned = stub.StreamPredictions(request(max_tokens=30, ignore_eos=True))
        stub.Predictions(request(max_tokens=1), timeout=60)
        abandoned.cancel()
        assert b"choices" in stub.Predictions(request(max_tokens=60, ignore_eos=True), timeout=60).prediction


def test_the_classifier(server):
    assert server.register("judge.mar").status_code == 200
    verdict, failure = server.predict("judge", json={"policy": "Be kind.", "content": ["Hello", ""]}).json()
    assert sum(verdict["probabilities"].values()) == pytest.approx(1)
    assert "empty" in failure["error"]["message"]
    assert server.predict("judge", content="Hello").json()["label"] in ("good", "very bad")
    server.http.delete(f"{server.management}/models/judge")
