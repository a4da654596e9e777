"""A real classifier and a tiny reranker that answers yes or no, on stock TorchServe and behind `tsllm serve`."""

import asyncio
import json

import numpy as np
import pytest
from transformers import pipeline

from support.answerers import qwen_prompt, save_as_published
from support.commands import run_tsllm
from support.embedders import QUERY, TEXTS
from support.gateway import serving
from support.torchserve import wait_for

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LABELS = ["NEGATIVE", "POSITIVE"]
REVIEWS = ["A fine film.", "A waste of two hours.", "It was what it was, more or less."]


@pytest.fixture(scope="module")
def expected():
    scores = pipeline("text-classification", SST2, top_k=None, device="cpu")(REVIEWS)
    return np.array([[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in scores])


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    return save_as_published(tmp_path_factory.mktemp("answerer"))


@pytest.fixture(scope="module")
def archives(answerer, store):
    for name, model in (("sentiment", SST2), ("judge", answerer[0])):
        built = run_tsllm("build", model, "--name", name, "--store", store)
        assert built.returncode == 0, built.stderr
    return store


@pytest.fixture(scope="module")
def both(archives, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("both"), archives / "sentiment.mar", archives / "judge.mar") as running:
        yield running


def check_classifier(server, base, expected):
    data = server.http.post(f"{base}/classify", json={"input": REVIEWS}).json()["data"]
    np.testing.assert_allclose([item["probs"] for item in data], expected, atol=1e-5)
    assert [item["label"] for item in data] == [LABELS[index] for index in expected.argmax(1)]
    objects = [
        {"label": item["label"], "probabilities": dict(zip(LABELS, item["probs"], strict=True))} for item in data
    ]
    assert server.http.post(f"{server.url}/predictions/sentiment", content=REVIEWS[0]).json() == objects[0]
    reply = server.http.post(f"{server.url}/v1/models/sentiment:predict", json={"instances": REVIEWS})
    assert reply.json() == {"predictions": objects}
    kserve = pytest.importorskip("kserve")

    async def infer():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        request = kserve.InferRequest("sentiment", [kserve.InferInput("text", [3], "BYTES", REVIEWS)])
        try:
            return (await client.infer(server.url, request, model_name="sentiment")).outputs[0].as_numpy()
        finally:
            await client.close()

    np.testing.assert_allclose(asyncio.run(infer()), expected, atol=1e-5)


def test_the_gateway_gives_transformers_scores_and_accounts_for_them(both, expected):
    check_classifier(both, both.url, expected)
    wait_for(lambda: both.metric("prompt_tokens_total", model_name="sentiment") > 0)
    wait_for(lambda: any("/classify" in line and "sentiment" in line for line in both.log.splitlines()))
    assert both.http.get("/v1/models/sentiment").json()["labels"] == LABELS
    assert both.http.get("/v2/models/sentiment").json()["outputs"] == [
        {"name": "probs", "datatype": "FP32", "shape": [-1, 2]}
    ]
    assert {"/classify", "/v1/score"} <= both.http.get("/openapi.json").json()["paths"].keys()


def test_requests_with_no_name_reach_the_reranker_and_share_their_query(both, answerer):
    chances = [answerer[1](qwen_prompt(QUERY, text), "no", "yes").softmax(0)[1].item() for text in TEXTS[:2]]
    reply = both.http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS[:2]}).json()
    assert [each["relevance_score"] for each in reply["results"]] == pytest.approx(sorted(chances)[::-1], abs=1e-5)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    scores = both.http.post("/v1/score", json={"text_1": QUERY, "text_2": TEXTS[:2]}).json()["data"]
    assert [each["score"] for each in scores] == pytest.approx(chances, abs=1e-5)


@pytest.mark.large
def test_inspect_and_doctor_know_both_kinds(archives):
    for name, task in (("sentiment", "classify"), ("judge", "rerank")):
        assert json.loads(run_tsllm("inspect", archives / f"{name}.mar", "--json").stdout)["task"] == task
        assert (examined := run_tsllm("doctor", archives / f"{name}.mar")).returncode == 0, examined.stdout


def test_stock_torchserve_gives_transformers_scores(archives, stock, expected):
    assert stock.register("sentiment.mar").status_code == 200, stock.log
    check_classifier(stock, f"{stock.url}/predictions/sentiment/1.0", expected)
