"""Embeddings and reranking, with real clients, on stock TorchServe and behind `tsllm serve`."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cohere
import grpc
import numpy as np
import openai
import pytest

from support.embedders import MINILM, QUERY, TEXTS
from support.models import ROOT
from support.torchserve import wait_for
from tsllm import LLM


@pytest.fixture(scope="module")
def minilm():
    return LLM(MINILM)


@pytest.fixture(scope="module")
def ranked(store):
    return LLM(store / "rerank.mar").rerank(QUERY, TEXTS)


@pytest.fixture(params=["stock", "gateway"])
def server(request):
    """With `base(name)`, under which a model's routes lie."""
    found = request.getfixturevalue(request.param)
    found.base = lambda name: f"{found.url}/predictions/{name}/1.0" if request.param == "stock" else found.url
    return found


def test_the_openai_client_embeds(server, minilm):
    client, expected = openai.OpenAI(base_url=f"{server.base('embed')}/v1", api_key="-"), minilm.embed(TEXTS)

    def vectors(**options):
        return np.array(
            [item.embedding for item in client.embeddings.create(model="embed", **options).data], np.float32
        )

    for form in (openai.omit, "float"):  # the client asks for base64 unless it is told
        np.testing.assert_array_equal(vectors(input=TEXTS, encoding_format=form), expected)
    ids = [minilm.encode(text, add_special_tokens=True) for text in TEXTS]
    np.testing.assert_array_equal(vectors(input=ids), expected)
    np.testing.assert_array_equal(vectors(input=ids[0]), expected[:1])
    short = expected[:1, :64] / np.linalg.norm(expected[0, :64])
    np.testing.assert_allclose(vectors(input=TEXTS[0], dimensions=64), short, atol=1e-6)
    reply = client.embeddings.create(model="embed", input=TEXTS, user="someone")
    assert (reply.model, reply.usage.prompt_tokens) == ("embed", sum(map(len, ids)))

    with pytest.raises(openai.BadRequestError, match=r"input\.1 has 302 tokens.*set truncate to true"):
        vectors(input=["a", "word " * 300])
    for options in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        np.testing.assert_array_equal(vectors(input="word " * 300, extra_body=options), minilm.embed("word " * 254))
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda i: vectors(input=TEXTS[i % 6 :] * 5), range(12)))
    assert all(np.array_equal(got, np.tile(expected[i % 6 :], (5, 1))) for i, got in enumerate(together))


def test_cohere_and_jina_clients_rerank(server, ranked):
    base = server.base("rerank")
    for client in (cohere.Client("-", base_url=base), cohere.ClientV2("-", base_url=base)):
        results = client.rerank(model="rerank", query=QUERY, documents=TEXTS, top_n=4).results
        assert [(each.index, each.relevance_score) for each in results] == ranked[:4]
    body = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "return_documents": True}
    results = server.http.post(f"{base}/v1/rerank", json=body).json()["results"]
    assert results == [each._asdict() | {"document": {"text": TEXTS[each.index]}} for each in ranked]


def test_the_models_own_urls_and_kserves_envelopes(server, minilm, ranked):
    kserve = pytest.importorskip("kserve")

    def predict(name, **request):
        return server.http.post(f"{server.url}/predictions/{name}", **request).json()

    async def infer(name, *tensors):
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        inputs = [kserve.InferInput(key, [len(texts)], "BYTES", texts) for key, texts in tensors]
        try:
            return (
                (await client.infer(server.url, kserve.InferRequest(name, inputs), model_name=name))
                .outputs[0]
                .as_numpy()
            )
        finally:
            await client.close()

    vectors, scores = minilm.embed(TEXTS), [each.relevance_score for each in sorted(ranked)]
    assert predict("embed", content=TEXTS[0]) == vectors[0].tolist()
    assert predict("embed", content='{"input": "a"}')["data"][0]["embedding"] == vectors[3].tolist()
    assert predict("embed", json={"instances": [TEXTS[0], {"text": TEXTS[1]}]}) == {"predictions": vectors[:2].tolist()}
    assert len(predict("embed", json={"inputs": "word " * 300, "parameters": {"truncate": True}})[0]) == 384
    np.testing.assert_array_equal(asyncio.run(infer("embed", ("text_input", TEXTS))), vectors)

    assert predict("rerank", json={"query": QUERY, "documents": TEXTS})["results"][0] == ranked[0]._asdict()
    pairs = [[QUERY, TEXTS[0]], {"query": QUERY, "document": TEXTS[1]}, {"text": QUERY, "text_pair": TEXTS[2]}]
    assert predict("rerank", json={"instances": pairs}) == {"predictions": scores[:3]}
    np.testing.assert_allclose(asyncio.run(infer("rerank", ("query", [QUERY]), ("documents", TEXTS))), scores, 1e-6)


def test_open_inference_grpc_gives_floats(stock, minilm):
    oip = pytest.importorskip("kserve.protocol.grpc.grpc_predict_v2_pb2")
    request = oip.ModelInferRequest(model_name="embed")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[2]).contents.bytes_contents.extend([b"a", b"b"])
    with grpc.insecure_channel(stock.grpc) as channel:
        route = "/org.pytorch.serve.grpc.openinference.GRPCInferenceService/ModelInfer"
        call = channel.unary_unary(route, type(request).SerializeToString, oip.ModelInferResponse.FromString)
        (output,) = call(request, timeout=60).outputs
    np.testing.assert_array_equal(np.reshape(output.contents.fp32_contents, output.shape), minilm.embed(["a", "b"]))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {"input": []}, "input has 0 items"),
        ("embeddings", {"input": ["a"] * 2049}, "may have 1 to 2048"),
        ("embeddings", {"input": ["a", None]}, "input must be a text"),
        ("embeddings", {"input": [[]]}, "input.0 is empty"),
        ("embeddings", {"input": [1, "a"]}, "token ids are 0 to 30521"),
        ("embeddings", {"input": [[30522]]}, "token ids are 0 to 30521"),
        ("embeddings", {"input": "a" * 6_000_000}, "has over 65536 characters"),
        ("embeddings", {"input": "a", "dimensions": 385}, "this model has 1 to 384"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "cannot be cut to 2 tokens"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "model": "llm"}, "generates text, and the request is for one that embeds"),
        ("chat/completions", {"messages": [], "model": "embed"}, "embeds texts, and the request is for one that gen"),
        ("rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents.0 must be a text or an object with one"),
        (
            "rerank",
            {"query": "a", "documents": ["b", "c " * 600], "truncate": False},
            "documents.1, with the query, has 604 tokens",
        ),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("rerank", {"documents": ["b"]}, "query is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause(route, body, message, gateway):
    response = gateway.http.post(f"/v1/{route}", json=body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True), response.text


def test_the_largest_request_is_answered_and_counted(gateway):
    before = gateway.metric("prompt_tokens_total", model_name="embed")
    reply = gateway.http.post("/v1/embeddings", json={"input": ["a"] * 2048}).json()
    assert [item["index"] for item in reply["data"]] == list(range(2048))
    wait_for(lambda: gateway.metric("prompt_tokens_total", model_name="embed") >= before + 3 * 2048)


def test_the_example_in_the_docs(gateway):
    command = [sys.executable, ROOT / "examples/application.py", gateway.url, "Where does the ferry leave from?"]
    assert "pier 4" in subprocess.check_output(command, text=True).lower()
    code = (ROOT / "examples/application.py").read_text().partition("client = ")[2]
    assert code in (ROOT / "docs/embeddings.md").read_text()
