"""GenerationHandler behind the gateway, which also sees a hang-up before any reply."""

import functools

import pytest

from support import probe
from support.torchserve import wait_for


@pytest.fixture
def post(gateway):
    return functools.partial(gateway.http.post, "/predictions/probe")


def test_replies(gateway, post):
    probe.check_replies(post)
    assert gateway.http.post("/predictions/probe/1.0/mine/a.b", json={"do": "describe"}).json()["path"] == "mine/a.b"
    assert gateway.http.post("/predictions/probe/1.0/%2e%2e/x", json={"do": "describe"}).status_code == 404
    assert post(json={"do": "describe"}, headers={"X-Big": "a" * 7000}).status_code == 431


def test_failures(post):
    probe.check_failures(post)


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_cancels_the_request(gateway, post, stream):
    before = post(json={"do": "describe"}).json()["cancelled"]
    with gateway.send({"do": "endless", "stream": stream}, "/predictions/probe"):
        wait_for(lambda: gateway.metric("num_requests_running", model_name="probe") == 1)
    wait_for(lambda: post(json={"do": "describe"}).json()["cancelled"] == before + 1, 10)
    wait_for(lambda: gateway.metric("num_requests_running", model_name="probe") == 0, 5)
