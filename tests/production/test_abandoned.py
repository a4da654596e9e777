"""Work outside the scheduler ends with its request, on stock TorchServe and behind the gateway."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.gateway import serving
from support.models import ROOT
from support.torchserve import torchserve, wait_for
from support.vision_models import data_url, encoded, noise, save_vision_model
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

SLOTS = 4
CHAT = "/v1/chat/completions"


class Front:
    """A model's URL and its metrics, on either kind of server."""

    def __init__(self, server, metrics, *, is_stock):
        self.server, self._metrics, self.is_stock = server, metrics, is_stock

    def post(self, body, route=""):
        return self.server.http.post(f"{self.server.url}/predictions/vlm/1.0{route}", json=body)

    def send(self, body, route=""):
        """Close the socket to hang up."""
        data, connection = json.dumps(body), socket.create_connection(("127.0.0.1", self.server.port))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST /predictions/vlm/1.0{route} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name, label=""):
        series = re.findall(rf"(?m)^tsllm_{name}\{{(.*)\}} (\S+)$", self.server.http.get(self._metrics).text)
        return sum(float(value) for labels, value in series if label in labels)

    def wait_until_idle(self):
        wait_for(lambda: self.metric("num_requests_processing") + self.metric("num_abandoned_threads") == 0)


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    save_vision_model((folder := tmp_path_factory.mktemp("vlm")) / "model", "qwen2_vl")
    handler, settings = str(ROOT / "tests/support/runaway_handler.py"), Settings.parse({"max_num_seqs": SLOTS})
    return Build(Recipe(str(folder / "model"), "vlm", store=folder, handler=handler, settings=settings)).write()


@pytest.fixture(scope="module", params=["stock", "serve"])
def front(request, vision_model, tmp_path_factory):
    if request.param == "stock":
        with torchserve(vision_model.parent) as server:
            assert server.register(vision_model.name).status_code == 200, server.log
            yield Front(server, f"{server.metrics}/metrics", is_stock=True)
    else:
        with serving(tmp_path_factory.mktemp("serve"), vision_model) as gateway:
            yield Front(gateway, "/metrics", is_stock=False)


def chat(content, **options):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **options}


def picture(side, seed=0, **options):
    return chat([{"type": "image_url", "image_url": {"url": data_url(noise(side, side, seed))}}], **options)


def test_images_are_answered_and_refused_with_their_status(front):
    assert front.post(picture(16), CHAT).json()["usage"]["completion_tokens"] > 0
    streamed = front.post(picture(16, 1, stream=True), CHAT)
    assert streamed.headers["Content-Type"] == "text/event-stream" and streamed.text.endswith("[DONE]\n\n")
    refused = front.post(picture(64, max_tokens=1 << 20, stream=True), CHAT)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_the_gateway_takes_a_photo_larger_than_a_body_of_text(front):
    if front.is_stock:
        pytest.skip("its max_request_size decides")
    url = data_url(encoded(noise(16, 16), "JPEG") + bytes(20 << 20))
    body = chat([{"type": "image_url", "image_url": {"url": url}}])
    assert front.post(body, CHAT).json()["choices"]
    headers = {"Content-Type": "application/json; charset=utf-8"}
    assert front.server.http.post(CHAT, content=json.dumps(body), headers=headers).json()["choices"]
    refused = front.post(chat("word " * 1_400_000), CHAT)
    assert refused.status_code == 413 and "besides images" in refused.text


def test_abandoned_images_are_counted_and_dropped(front):
    before = front.metric("requests_cancelled_total", "hang_up")
    with contextlib.ExitStack() as clients:
        for seed in range(SLOTS - 1):
            clients.enter_context(front.send(picture(64, seed), CHAT))
        wait_for(lambda: front.metric("num_requests_processing", "tower") == SLOTS - 1)
        wait_for(lambda: front.metric("num_requests_waiting") == SLOTS - 1)
        assert front.post(chat("Hi"), CHAT).status_code == 200
    front.wait_until_idle()  # with no further request
    assert front.metric("requests_cancelled_total", "hang_up") == before + SLOTS - 1

    for seed in range(5 * SLOTS):
        front.send(picture(64, seed), CHAT).close()
    assert front.post(chat("Hi"), CHAT).status_code == 200
    assert front.post(picture(16, 2), CHAT).json()["choices"]


def test_a_method_that_spins_ends_with_its_client(front):
    front.wait_until_idle()
    with front.send({"do": "spin_in_a_stream"}):
        wait_for(lambda: front.metric("num_requests_processing", "handler") == 1)
    wait_for(lambda: re.search(r"interrupted at \w+.py line \d+ in do_spin_in_a_stream", front.server.log))
    front.wait_until_idle()


def test_the_deadline_counts_only_the_handlers_own_time_since_its_last_piece(front):
    before = front.metric("requests_cancelled_total", "timeout")
    with ThreadPoolExecutor(SLOTS) as pool:
        hook = pool.submit(front.post, chat("spin"), CHAT)
        spun, slow = pool.map(front.post, [{"do": "spin"}, {"do": "stream_slowly"}])
    assert (spun.status_code, hook.result().status_code, slow.text) == (504, 504, "aaaaa")
    assert "ran for over 2 s" in spun.json()["message"] and hook.result().json()["error"]["code"] == "timeout"
    assert front.post({"do": "generate_for_long"}).text == "done"
    front.wait_until_idle()
    assert front.metric("requests_cancelled_total", "timeout") == before + 2
    assert "will be replaced" not in front.server.log


def test_a_worker_with_a_thread_that_cannot_be_stopped_is_replaced(front):
    def status():
        with contextlib.suppress(httpx.TransportError):
            return front.post(chat("Hi"), CHAT).status_code

    loads = front.server.log.count("Memory plan")
    assert front.post({"do": "sleep"}).status_code == 504
    with front.send(picture(64), CHAT):  # which the worker waits for
        wait_for(lambda: re.search(r"will be replaced, .* in do_sleep", front.server.log))
        assert status() == 503
        assert front.is_stock or front.server.status("/ready") == 503
        wait_for(lambda: front.metric("worker_stuck") == 1)
    wait_for(lambda: front.server.log.count("Memory plan") > loads)
    wait_for(lambda: status() == 200 and front.metric("worker_stuck") == 0)
    assert front.is_stock or front.server.status("/ready") == 200
