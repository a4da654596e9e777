"""The handler's life on real TorchServe."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.replies import events
from support.torchserve import wait_for
from tsllm import SamplingParams

QUESTION = "The capital of France is"
ENDLESS = {"prompt": "Count:", "max_tokens": 8000, "ignore_eos": True}
JSON = {"Content-Type": "application/json"}


def greedy(llm, prompt, tokens):
    return llm.generate(prompt, SamplingParams(max_tokens=tokens, temperature=0))[0].text


def test_plain_text_with_curl(server, smol, tmp_path):
    (tmp_path / "prompt.txt").write_text(QUESTION)
    command = [
        "curl",
        "-sS",
        "-w",
        "|%{content_type}",
        "-X",
        "PUT",
        f"{server.url}/predictions/llm",
        "-T",
        tmp_path / "prompt.txt",
    ]
    assert subprocess.check_output(command, text=True) == greedy(smol, QUESTION, 256) + "|text/plain; charset=utf-8"
    assert re.search(r"Native runner ready .* \d+ threads", server.log)


def test_a_stream_arrives_in_frames_and_equals_the_whole(server, smol):
    body = {"prompt": "Once upon a time", "max_tokens": 60, "temperature": 0}
    with server.http.stream("POST", f"{server.url}/predictions/llm", json=body | {"stream": True}) as response:
        frames = list(response.iter_raw())
    assert response.headers["content-type"] == "text/event-stream"
    assert len(frames) > 1
    streamed = "".join(event["choices"][0]["text"] for event in events(b"".join(frames)))
    assert streamed == server.predict("llm", json=body).json()["choices"][0]["text"] == greedy(smol, body["prompt"], 60)


def test_each_request_is_measured(server):
    request_id = server.predict("llm", json={"prompt": "a secret", "max_tokens": 3}).headers["x-request-id"]
    wait_for(lambda: re.search(rf"{request_id}: 2 prompt tokens, \d generated in .* tokens/s", server.log))
    assert re.search(rf"HandlerTime.*{request_id}", server.log)
    wait_for(lambda: re.search(r'HandlerTime\{.*"llm"', server.http.get(f"{server.metrics}/metrics").text))
    assert "a secret" not in server.log


BAD = [
    ({"content": b""}, 400, "empty"),
    ({"content": b"\xff\xfa text"}, 400, "UTF-8"),
    ({"content": b'{"prompt": ', "headers": JSON}, 400, "not valid JSON"),
    ({"content": b"[" * 200_000, "headers": JSON}, 400, "nested"),
    ({"content": b"null", "headers": JSON}, 400, "must be an object"),
    ({"content": b"word " * 9000}, 400, "8192 tokens, and the request needs 9002"),
    ({"content": b"a" * 6_000_000}, 400, "8192 tokens"),
    ({"json": {"prompt": [49152]}}, 400, "49152"),
    ({"json": {"prompt": "a", "max_tokens": 9000, "stream": True}}, 400, "9001"),
    (
        {"content": b'{"prompt": "1+1"}', "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        415,
        "curl -d",
    ),
]


def test_bad_requests_get_their_own_errors_and_disturb_nobody(server, smol):
    prompts = [f"Chapter {i}." for i in range(6)]
    with ThreadPoolExecutor(16) as pool:
        good = [
            pool.submit(server.predict, "llm", json={"prompt": p, "max_tokens": 30, "temperature": 0}) for p in prompts
        ]
        bad = [pool.submit(server.predict, "llm", **request) for request, _, _ in BAD]
    for future, (_, status, message) in zip(bad, BAD, strict=True):
        assert (future.result().status_code, future.result().headers["content-type"]) == (status, "application/json")
        assert message in future.result().json()["error"]["message"]
    assert [future.result().json()["choices"][0]["text"] for future in good] == [greedy(smol, p, 30) for p in prompts]
    assert server.http.post(f"{server.base_url('llm')}/moderations", json={}).status_code == 404


def test_bodies_as_people_send_them(server):
    text = json.dumps({"prompt": "café", "max_tokens": 0, "echo": True}, ensure_ascii=False)
    for request in (
        {"content": text.encode()},
        {"content": text.encode("utf-8-sig") + b"\r\n", "headers": JSON},
        {"content": text.encode("utf-16"), "headers": {"content-TYPE": "application/json; charset=utf-16"}},
        {"files": {"data": ("request.json", text.encode())}},
        {"data": {"data": text}},
    ):
        assert server.predict("llm", **request).json()["choices"][0]["text"] == "café"


@pytest.mark.parametrize("url", ["file:///etc/hostname", "http://127.0.0.1:9/llm.mar"])
def test_only_the_store_can_be_registered_from(server, url):
    assert "allowed URL" in server.register(url).text


def test_a_client_that_hangs_up_frees_its_slot_and_unregistering_ends_the_worker(server):
    assert server.register("one_slot.mar").status_code == 200
    for stream in (True, False):
        with server.http.stream(
            "POST", f"{server.url}/predictions/one_slot", json=ENDLESS | {"stream": stream}
        ) as response:
            assert response.status_code == 200
        # Behind 8,000 tokens, this would wait for minutes.
        assert server.predict("one_slot", json={"prompt": "a", "max_tokens": 1}, timeout=30).json()["choices"]
    assert server.http.delete(f"{server.management}/models/one_slot").status_code == 200
    assert server.predict("one_slot", content="a").status_code == 404
