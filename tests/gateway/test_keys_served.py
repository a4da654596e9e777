"""Named keys on the real server: SIGHUP, and what reaches the engine."""

import signal

import pytest

from support.gateway import ENDLESS, KEY
from support.torchserve import wait_for

BOB = {"Authorization": "Bearer the-key-that-bob-has"}


@pytest.fixture
def with_bob(gateway):
    def status():
        return gateway.http.get("/v1/models", headers=BOB).status_code

    path = gateway.folder / "key"
    before = path.read_bytes()
    path.write_text(f"{KEY}\nbob:the-key-that-bob-has\n")
    wait_for(lambda: status() == 200)
    yield gateway
    path.write_bytes(before)
    wait_for(lambda: status() == 401)


def test_sighup_reads_the_keys_again_and_stops_nothing(gateway):
    count = gateway.log.count("Read the API keys")
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: gateway.log.count("Read the API keys") > count)
    assert gateway.status("/ready") == 200 and "Stopping" not in gateway.log


def test_clients_share_no_prefix_and_each_pays_for_its_tokens(with_bob):
    def has_hit(headers):
        body = {"model": "long", "prompt": "a prefix that is nobody else's business " * 8, "max_tokens": 2}
        usage = with_bob.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    def bobs_lines():
        lines = [line for line in with_bob.log.splitlines() if "key=bob" in line and "output_tokens" in line]
        return [dict(field.split("=") for field in line.split() if "=" in field) for line in lines]

    assert [has_hit(headers) for headers in ({}, BOB, {}, BOB)] == [False, False, True, True]
    body = ENDLESS | {"model": "long", "stream": True}
    with with_bob.http.stream("POST", "/v1/completions", json=body, headers=BOB) as response:
        next(response.iter_lines())
    wait_for(lambda: len(bobs_lines()) == 3)
    tokens = [int(line["output_tokens"]) for line in bobs_lines()]
    assert tokens[:2] == [2, 2] and tokens[2] > 0
    series = f'tsllm_key_generation_tokens_total{{key="bob",model_name="long"}} {sum(tokens)}.0'
    assert series in with_bob.http.get("/metrics", headers=BOB).text
    assert "bob" not in with_bob.http.get("/metrics").text
