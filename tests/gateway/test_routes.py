"""The routes on a real server. test_inference.py has what needs no real worker."""

import asyncio
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.gateway import ADMIN_KEY, ENDLESS, KEY
from support.loras import save_lora
from support.torchserve import free_port, tsllm_command, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


def test_openai_routes_by_the_bodys_model(gateway):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == ["long", "markup", "agent", "probe"]
    assert client.models.retrieve("long").max_model_len == 32768
    options = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
    whole = client.chat.completions.create(model="long", **options)
    chunks = client.chat.completions.create(model="long", stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert "<b>" in client.completions.create(model="markup", prompt="Hi", max_tokens=1).choices[0].text
    with pytest.raises(openai.NotFoundError, match="has long, markup"):
        client.completions.create(model="gpt-4", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.completions.create(model="long", prompt="Hi", top_p=3)


def test_the_other_protocols(gateway):
    kserve = pytest.importorskip("kserve")
    few = {"parameters": {"max_tokens": 2}}
    text = gateway.http.put("/predictions/long", json={"prompt": "a&b=c", "max_tokens": 2, "temperature": 0}).json()
    expected = text["choices"][0]["text"]
    as_curl = gateway.http.post(
        "/predictions/long/1.0", content="a&b=c", headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert as_curl.text.startswith(expected)
    assert gateway.http.post("/v1/models/long:predict", json={"instances": ["a&b=c"], **few}).json() == {
        "predictions": [expected]
    }
    assert gateway.http.post("/invocations?model_name=long", json={"inputs": "a&b=c", **few}).json() == [
        {"generated_text": expected}
    ]
    assert gateway.http.get("/predictions/long/1.0/v1/models").json()["data"][0]["id"] == "long"
    assert gateway.http.get("/v2/models/long/versions/1.0").json()["outputs"][0]["name"] == "text_output"

    async def with_the_sdk():
        client, key = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")), {"Authorization": f"Bearer {KEY}"}
        assert await client.is_server_live(gateway.url) and await client.is_server_ready(gateway.url)
        assert await client.is_model_ready(gateway.url, "long", headers=key)
        request = kserve.InferRequest("long", [kserve.InferInput("text_input", [1], "BYTES", ["a&b=c"])], **few)
        return (await client.infer(gateway.url, request, "long", headers=key)).outputs[0].data

    assert asyncio.run(with_the_sdk()) == [expected]


def test_spare_slashes_make_no_difference(gateway):
    assert gateway.http.get(f"{gateway.url}//v1//models/").json()["data"][0]["id"] == "long"
    assert gateway.http.post("/v1//tokenize/?model_name=long", json={"prompt": "a"}).json()["count"] == 1
    for path in ("/tokenizer_info?model=long", "/predictions/long/1.0//tokenizer_info/"):
        assert gateway.http.get(path).json()["eos_token"] == "<|im_end|>"


def test_keys(gateway):
    assert {gateway.status(path) for path in ("/health", "/ready", "/ping", "/metrics", "/")} == {200}
    for header in ("", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é"):
        response = gateway.http.get("/v1/models", headers={"Authorization": header.encode()})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    for url in (f"{gateway.torchserve}/predictions/long", f"{gateway.management}/models"):
        assert gateway.http.get(url).status_code == 400  # TorchServe's own ports want its own tokens
    for process in gateway.family():
        assert not [name for name in process.environ() if name.startswith(("TSLLM_API_KEY", "TSLLM_ADMIN_KEY"))]
        assert ADMIN_KEY not in str([process.environ(), process.cmdline()])


def test_sighup_reads_the_keys_again_and_stops_nothing(gateway):
    before = gateway.family()
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "Read the API keys in key again." in gateway.log)
    assert gateway.http.post("/v1/completions", json={"model": "long", "prompt": "Hi", "max_tokens": 1}).is_success
    assert gateway.family() == before


def test_an_adapter_comes_and_goes_while_its_model_serves(gateway):
    def complete(model):
        body = {"model": model, "prompt": "Hi", "max_tokens": 1, "temperature": 0, "logprobs": 1}
        return gateway.http.post("/v1/completions", json=body)

    def logprob(model):
        return complete(model).json()["choices"][0]["logprobs"]["token_logprobs"][0]

    model = AutoModelForCausalLM.from_pretrained(gateway.folder / "model")
    tuned, before, workers = save_lora(gateway.folder / "tuned", model), logprob("long"), gateway.family()
    prompt = gateway.http.post("/tokenize", json={"model": "long", "prompt": "Hi"}).json()["tokens"]
    expected = tuned(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    admin, body = (
        {"Authorization": f"Bearer {ADMIN_KEY}"},
        {"lora_name": "tuned", "lora_path": "tuned", "model": "long"},
    )
    assert gateway.http.post("/v1/load_lora_adapter", json=body, headers=admin).status_code == 200
    assert logprob("tuned") == pytest.approx(expected, abs=1e-3) != logprob("long") == before
    assert gateway.http.post("/v1/unload_lora_adapter", json=body, headers=admin).status_code == 200
    assert (complete("tuned").status_code, logprob("long"), gateway.family()) == (404, before, workers)


def test_a_failure_after_the_first_frame_is_a_500(gateway):
    bang = gateway.http.post("/tokenize", json={"model": "markup", "prompt": "!"}).json()["tokens"][0]
    body = {"model": "markup", "prompt": "Hi", "max_tokens": 600, "logit_bias": {bang: 100}}
    response = gateway.http.post("/v1/completions", json=body)
    assert (response.status_code, "no shouting" in response.text) == (500, True)


@pytest.mark.parametrize("stream", [True, False])
def test_overload_is_refused_and_clients_that_leave_free_their_places(gateway, stream):
    def load():
        return gateway.metric("num_requests_running", model_name="long"), gateway.metric(
            "num_requests_waiting", model_name="long"
        )

    body, brief = ENDLESS | {"model": "long", "stream": stream}, {"model": "long", "prompt": "Hi", "max_tokens": 1}
    refusals = gateway.metric("http_responses_total", model_name="long", status=429)
    running = [gateway.send(body) for _ in range(2)]
    wait_for(lambda: load() == (2, 0))
    waiting = [gateway.send(body) for _ in range(2)]
    wait_for(lambda: load() == (2, 2))
    refused = gateway.http.post("/v1/completions", json=brief)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert gateway.metric("http_responses_total", model_name="long", status=429) == refusals + 1
    assert gateway.http.post("/v1/completions", json=brief | {"model": "markup"}).status_code == 200
    for connection in waiting:
        connection.close()
    wait_for(lambda: load() == (2, 0), 5)
    running.pop().close()
    assert gateway.http.post("/v1/completions", json=brief, timeout=5).status_code == 200
    running.pop().close()  # the last, after which the handler is not called again
    wait_for(lambda: load() == (0, 0) and gateway.metric("kv_cache_usage_perc") == 0, 5)


def test_the_log_has_a_line_a_request_and_none_of_its_text(gateway):
    response = gateway.http.post(
        "/v1/completions", json={"model": "long", "prompt": "confidential", "max_tokens": 3, "ignore_eos": True}
    )
    gateway.http.get("/confidential")
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nconfidential {KEY}\r\n\r\n".encode())
        connection.recv(100)
    wait_for(lambda: "(unknown) 404" in gateway.log and response.headers["X-Request-Id"] in gateway.log)
    (line,) = [line for line in gateway.log.splitlines() if response.headers["X-Request-Id"] in line]
    assert "POST /v1/completions 200" in line
    assert "output_tokens=3" in line
    assert "confidential" not in gateway.log


def test_the_log_and_the_histograms_count_from_a_requests_arrival(gateway):
    def queued():
        return gateway.metric("request_queue_time_seconds_sum", model_name="long")

    def line_of(client_id):
        return wait_for(lambda: [line for line in gateway.log.splitlines() if f"client_id={client_id}" in line])[0]

    def post(client_id, **body):
        body = {"model": "long", "prompt": "Hi", "max_tokens": 1} | body
        return gateway.http.post("/v1/completions", json=body, headers={"X-Request-Id": client_id})

    running = [gateway.send(ENDLESS | {"model": "long"}) for _ in range(2)]
    wait_for(lambda: gateway.metric("num_requests_running", model_name="long") == 2)
    before = queued()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(post, "mine-1")
        wait_for(lambda: gateway.metric("num_requests_waiting", model_name="long") == 1)
        time.sleep(1)
        for connection in running:
            connection.close()
    fields = dict(field.split("=") for field in line_of("mine-1").split() if "=" in field)
    assert 1 <= float(fields["queue_seconds"]) <= float(fields["first_token_seconds"])
    assert (fields["reply_id"], fields["finish_reason"]) == (waiting.result().json()["id"], "length")
    assert fields["cached_tokens"] == "0"
    wait_for(lambda: queued() >= before + 1, 5)

    post("mine-2", top_p=3), post("mine-3", confidential=1), post("mine-4", model="confidential"), post("a b")
    reasons = [line_of(f"mine-{number}").partition("reason=")[2].split()[0] for number in (2, 3, 4)]
    assert reasons == ["invalid_top_p", "unsupported_parameter", "model_not_found"]
    assert line_of("(unfit)") and "confidential" not in gateway.log
    assert "long: Native runner ready" in gateway.log


def test_v2_errors_are_strings(gateway):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [""]}
    for model, status, message in (("long", 400, "empty"), ("other", 404, "no model")):
        response = gateway.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]})
        assert (response.status_code, message in response.json()["error"]) == (status, True)


def test_chat_in_the_terminal(gateway):
    command = "chat", gateway.url, "--api-key", KEY, "--max-tokens", "3"
    proxied = os.environ | {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    result = tsllm_command(*command, "--model", "markup", input="Hi\n/clear\nAgain\n", env=proxied)
    assert result.stdout == "<img src=x onerror=alert(1)><b>bold</b>\ufffd[2J\n" * 2
    assert result.stderr.count("tokens/s") == 2
    assert "401" in tsllm_command("chat", gateway.url, input="Hi\n").stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "tsllm serve" in tsllm_command("chat", f"127.0.0.1:{unused.getsockname()[1]}").stderr


def test_bench(gateway, tmp_path):
    url = f"{gateway.url}/v1"
    bench = "bench", f"a={url}", f"b={url}", "--workload", "single", "--model", "long"
    results = json.loads(tsllm_command(*bench, f"--api-key={KEY}", "--json", "--chart", tmp_path / "c.png").stdout)
    assert [(r["workload"], r["target"]) for r in results] == [("single", "a"), ("single", "b")]
    assert all(r["output_tokens_per_s"] > 0 < r["time_to_first_token_ms"]["p99"] for r in results)
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    assert "output tokens/s" in tsllm_command("bench", f"a={url}", *bench[3:], f"--api-key={KEY}", "--no-stream").stdout
    assert "answered 401" in tsllm_command(*bench).stderr
