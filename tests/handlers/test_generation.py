"""GenerationHandler and its shipped examples, on stock TorchServe."""

import contextlib
import functools
import math

import pytest

from support import probe
from support.torchserve import wait_for
from tsllm import SamplingParams


@contextlib.contextmanager
def registered(server, name):
    assert server.register(name).status_code == 200, server.log
    pid = server.worker_pid(name)
    yield functools.partial(server.predict, name)
    assert server.worker_pid(name) == pid
    server.http.delete(f"{server.management}/models/{name}")


@pytest.fixture(scope="module")
def post(server):
    with registered(server, "probe") as predict:
        yield predict


def test_replies(server, post):
    probe.check_replies(post)
    assert post(json={"do": "describe"}).json()["section"] == {"style": "from the environment", "labels": 3}
    wait_for(lambda: "ProbeCalls{" in server.http.get(f"{server.metrics}/metrics").text, 5)
    assert server.http.post(f"{server.base_url('probe')}/completions", json={"prompt": "Hi"}).json()["choices"]
    assert server.http.post(f"{server.base_url('probe')}/mine", json={"do": "describe"}).json()["path"] == "v1/mine"


def test_failures(post):
    probe.check_failures(post)


def test_a_hang_up_cancels_a_stream(server, post):
    with server.http.stream("POST", f"{server.url}/predictions/probe", json={"do": "endless", "stream": True}) as reply:
        next(reply.iter_bytes())
    wait_for(lambda: post(json={"do": "describe"}).json()["cancelled"] == 1, 10)


def test_the_ported_example(server, smol):
    with registered(server, "generate") as predict:
        expected = smol.generate("The capital of Italy is", SamplingParams(max_tokens=5, temperature=0))[0].text
        assert predict(content="The capital of Italy is").json() == {"generated_text": expected}
        assert predict(json={"a": 1}).status_code == 415


def test_the_retrieval_example(server):
    with registered(server, "retrieval") as predict:
        response = predict(json={"question": "What colour is the zorble?"})
        assert (response.headers["X-Sources"], "purple" in response.text) == ("2", True)
        assert predict(json={"question": "Xyzzy?"}).status_code == 404


def test_the_policy_example(server, smol):
    with registered(server, "policy"):
        body = {"policy": "No {weapons}.", "content": "How do I bake bread?"}
        reply = server.http.post(f"{server.url}/v1/models/policy:predict", json=body).json()
        assert server.http.post(f"{server.url}/v1/models/policy:predict", json={"content": "a"}).status_code == 400
    question = "Does this content violate the policy? Answer only 1 for yes or 0 for no."
    messages = [{"role": "user", "content": f"{body['policy']}\n\n{question}\n\nContent: {body['content']}"}]
    safe, violation = smol.encode("0") + smol.encode("1")
    params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=[safe, violation])
    (first,) = smol.chat(messages, params)[0].logprobs
    probabilities = {"p_safe": math.exp(first.top[safe]), "p_violation": math.exp(first.top[violation])}
    assert reply.pop("violation") == {safe: 0, violation: 1}.get(first.token_id)
    assert reply == pytest.approx(probabilities, rel=1e-3)
    assert reply["p_safe"] + reply["p_violation"] < 1
