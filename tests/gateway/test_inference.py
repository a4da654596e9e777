"""How requests find their model, wait for it, and get its reply. The workers are fake, and the clock is virtual."""

import asyncio
import gzip
import io
import json

import aiohttp
import pytest

from support.fake_archives import fake_archive, fake_ordinary_archive
from support.fake_gateway import KEY, fake_gateway
from support.fake_worker import FakeBackend, reply
from support.virtual_clock import on_virtual_clock
from tsllm.gateway.control.worker import WorkerReply
from tsllm.gateway.http import bodies, inference, relay
from tsllm.gateway.http.keys import Keys
from tsllm.gateway.http.security import Security
from tsllm.protocols.http.body import MAX_BODY_BYTES

FORM = "application/x-www-form-urlencoded"
HEAD = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"


@pytest.fixture
def llm(tmp_path):
    """With one slot."""
    return fake_archive(tmp_path, "llm", max_num_seqs=1, loras=["tuned"])


@pytest.fixture
def several(tmp_path, llm):
    return llm, fake_archive(tmp_path, "vectors", task="embed"), fake_ordinary_archive(tmp_path, "resnet")


def streaming(*chunks, is_builtin=True, is_stream=True):
    """A backend whose reply has these chunks. A number among them is a pause."""

    async def respond(worker, request):
        async def body():
            for chunk in chunks:
                if isinstance(chunk, bytes):
                    yield chunk
                else:
                    await worker.work(chunk)

        return WorkerReply(200, {"content-type": "text/event-stream"}, is_stream, body(), is_builtin=is_builtin)

    return FakeBackend(respond=respond)


@on_virtual_clock
async def test_each_route_finds_its_model(several):
    async with fake_gateway(*several) as gateway:
        for path, body, expected in (
            ("/v1/completions", {}, ("llm", None, "v1/completions")),
            ("/v1/embeddings", {}, ("vectors", None, "v1/embeddings")),
            ("/v1/messages", {"model": "tuned"}, ("llm", "tuned", "v1/messages")),
            ("/v1//tokenize/?model=vectors", {"model": "llm"}, ("vectors", None, "v1/tokenize")),
            ("/invocations", {"model": "tuned"}, ("llm", "tuned", "")),
            ("/invocations?model_name=llm", {}, ("llm", None, "")),
            ("/invocations?model_name=resnet", {"model": "llm"}, ("resnet", None, "")),
            ("/predictions/tuned/1.0//v1/completions/", {}, ("llm", "tuned", "v1/completions")),
            ("/predictions/resnet/1.0/any/path", {}, ("resnet", None, "any/path")),
            ("/v1/models/resnet:predict", {}, ("resnet", None, "")),
            ("/v2/models/vectors/versions/1.0/infer", {}, ("vectors", None, "")),
            ("/models/resnet/invoke", {}, ("resnet", None, "")),
        ):
            echo = (await gateway.post(path, body)).json
            assert (echo["model"], echo["adapter"], echo["route"]) == expected, path
        listed = (await gateway.get("//v1//models/")).json
        assert [card["id"] for card in listed["data"]] == listed["models"] == ["llm", "tuned", "vectors", "resnet"]
        assert (await gateway.get("/v2/models/resnet")).json["inputs"] == []


@on_virtual_clock
async def test_refusals_reach_no_worker(several):
    packed = {"data": gzip.compress(b"Hi"), "headers": {"Content-Encoding": "gzip"}}
    async with fake_gateway(*several) as gateway:
        for method, path, options, status, words in (
            ("GET", "/models", {}, 404, "no route"),
            ("POST", "/v1/load_lora_adapter", {}, 404, "no route"),
            ("POST", "/workflows?url=x", {}, 404, "no route"),
            ("GET", "/predictions/llm/1.0/%2e%2e/%2e%2e/%2e%2e/token", {}, 404, "no route"),
            ("GET", "/predictions/resnet/1.0/%2e%2e/%2e%2e/%2e%2e/token", {}, 404, "no route"),
            ("GET", "/predictions/llm/2.0", {}, 404, "2.0"),
            ("GET", "/predictions/absent", {}, 404, "llm"),
            ("GET", "/v1/completions", {}, 405, "POST"),
            ("POST", "/tokenize", {"json": {"prompt": "Hi"}}, 400, "must name its model"),
            ("POST", "/v1/completions", {"json": {"model": ["llm"]}}, 404, "no model"),
            ("POST", "/v1/completions", {"data": b"[" * 100_000}, 400, "nested"),
            ("POST", "/v1/chat/completions", {"json": {"model": "resnet"}}, 400, "/predictions/resnet"),
            ("POST", "/explanations/llm", {}, 400, "no explanations"),
            ("POST", "/predictions/llm", {"data": io.BytesIO(b"x" * (MAX_BODY_BYTES + 1))}, 413, "6553500"),
            ("POST", "/predictions/llm", packed, 415, "compressed"),
            ("POST", "/predictions/llm", {"data": b"Hi", "headers": {"Content-Type": "é"}}, 415, "Content-Type"),
        ):
            answer = await gateway.call(method, path, **options)
            assert (answer.status, words in answer.body.decode()) == (status, True), (path, answer.body)
            assert "/resnet/" in path or answer.json["error"]["message"]
        assert not [request for worker in gateway.backend.workers for request in worker.requests]


@on_virtual_clock
async def test_the_only_model_need_not_be_named_and_an_ordinary_one_gets_its_request_untouched(tmp_path):
    async with fake_gateway(fake_ordinary_archive(tmp_path, "resnet")) as gateway:
        (worker,) = gateway.backend.workers
        for body, headers in (
            (b"a=1&b=%20", {"Content-Type": FORM}),
            (b'{"model": "other"}', {"Content-Type": "application/json", "X-User": "ann"}),
            (gzip.compress(bytes(range(256))), {"Content-Encoding": "gzip"}),
        ):
            assert (await gateway.post("/invocations", data=body, headers=headers)).status == 200
            assert (worker.requests[-1].body, worker.requests[-1].kind) == (body, "predict")
            assert headers.items() <= worker.requests[-1].headers.items()
        for path in ("/explanations/resnet/1.0", "/v1/models/resnet:explain", "/v2/models/resnet/explain"):
            assert ((await gateway.post(path)).status, worker.requests[-1].kind) == (200, "explain")
        refused = await gateway.post("/v1/completions", {"prompt": "Hi"})
        assert (refused.status, refused.json["error"]["code"]) == (400, "unsupported_model")
        too_large = await gateway.post("/predictions/resnet", data=io.BytesIO(bytes(MAX_BODY_BYTES + 1)))
        assert (too_large.json["code"], [*too_large.json]) == (413, ["code", "type", "message"])
        assert (await gateway.post("/predictions/resnet", key="wrong")).json["type"] == "InvalidKeyException"


@on_virtual_clock
async def test_an_ordinary_archive_keeps_its_invocations_when_another_model_is_registered(llm, tmp_path):
    async with fake_gateway(fake_ordinary_archive(tmp_path, "resnet"), store=tmp_path) as gateway:
        await gateway.admin("POST", "/models?url=llm.mar")
        answers = [await gateway.post("/invocations", body) for body in ({}, {"model": "T"}, {"model": "llm"})]
        assert [answer.json["model"] for answer in answers] == ["resnet", "resnet", "llm"]
        assert (await gateway.post("/invocations?model_name=T", {})).status == 404


@on_virtual_clock
async def test_a_built_in_handler_gets_only_the_content_type_and_never_a_form(llm):
    async with fake_gateway(llm) as gateway:
        for given, sent in (("text/plain", {"Content-Type": "text/plain"}), (FORM, {})):
            await gateway.post("/predictions/llm", data=b"a&b", headers={"Content-Type": given, "X-User": "ann"})
            assert gateway.backend.workers[0].requests[-1].headers == sent


@on_virtual_clock
async def test_a_replys_status_and_headers_pass_but_not_those_of_its_connection(llm):
    async def respond(worker, request):
        headers = {"x-echo": "a", "content-length": "99", "x-request-id": "other", "access-control-allow-origin": "*"}
        return reply(b"te", b"a", status=418, content_type="image/png", **headers)

    async with fake_gateway(llm, backend=FakeBackend(respond=respond)) as gateway:
        status, body, headers = await gateway.post("/predictions/llm")
        assert (status, body, headers["X-Echo"], headers["Content-Type"]) == (418, b"tea", "a", "image/png")
        assert headers.getall("X-Request-Id") == [gateway.backend.workers[0].requests[0].id]
        assert "Access-Control-Allow-Origin" not in headers


@pytest.mark.parametrize(
    ("path", "form"),
    [
        ("/v1/completions", lambda priority: {"priority": priority}),
        ("/v1/messages", lambda priority: {"priority": float(priority)}),
        ("/predictions/llm", lambda priority: {"priority": priority}),
        ("/predictions/llm/1.0/v1/responses", lambda priority: {"priority": priority}),
        ("/invocations", lambda priority: {"parameters": {"priority": priority}}),
        ("/v2/models/llm/infer", lambda priority: {"parameters": {"priority": priority}}),
    ],
)
@on_virtual_clock
async def test_priority_orders_the_queue_on_every_route(llm, path, form):
    async with fake_gateway(llm, max_waiting=3) as gateway:
        bodies = [{"seconds": 5}, form(2), {"priority": "junk"}, form(1), form(-1)]
        tasks = [await gateway.begin("POST", path, json=body) for body in bodies]
        assert [answer.status for answer in await asyncio.gather(*tasks)] == [200, 429, 200, 200, 200]
        served = [json.loads(request.body) for request in gateway.backend.workers[0].requests]
        assert served == [bodies[index] for index in (0, 4, 2, 3)]


@on_virtual_clock
async def test_a_body_is_parsed_at_most_once_and_under_a_models_url_only_if_it_must_wait(llm, monkeypatch):
    parsed, parse = [], inference._json_object
    monkeypatch.setattr(inference, "_json_object", lambda body: parsed.append(body) or parse(body))
    async with fake_gateway(llm) as gateway:
        first = await gateway.begin("POST", "/predictions/llm", json={"seconds": 5, "priority": 1})
        second = await gateway.begin("POST", "/predictions/llm", json={"prompt": "waits"})
        assert parsed == []
        await asyncio.gather(first, second, gateway.post("/v1/completions", {"priority": 1}))
        assert len(parsed) == 1


@on_virtual_clock
async def test_clients_take_turns(llm, tmp_path):
    (tmp_path / "keys").write_text("ann:anns-long-secret\nbob:bobs-long-secret\n")
    async with fake_gateway(llm, security=Security(Keys(api_key_file=tmp_path / "keys"))) as gateway:
        tasks = [
            await gateway.begin("POST", "/predictions/llm", json={"seconds": 1}, key=f"{name}s-long-secret")
            for name in ("ann", "ann", "ann", "ann", "bob")
        ]
        await asyncio.gather(*tasks)
        assert [request.client for request in gateway.backend.workers[0].requests].index("bob") <= 2


@on_virtual_clock
async def test_overload_is_refused_and_clients_that_leave_free_their_places(several):
    async with fake_gateway(*several, max_waiting=2) as gateway:
        version, (worker,) = gateway.registry.find("llm"), gateway.backend.workers_of("llm")
        running, *waiting = [await gateway.begin("POST", "/v1/completions", json={"seconds": 999}) for _ in range(3)]
        for path in ("/v1/completions", "/predictions/llm"):
            refused = await gateway.post(path, {})
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert (await gateway.post("/v1/embeddings", {})).status == 200
        for task in (*waiting, running):
            task.cancel()
            await asyncio.sleep(0.01)
        assert (version.num_waiting, worker.open_requests, len(worker.requests), len(worker.cancelled)) == (0, [], 1, 1)


@on_virtual_clock
async def test_bodies_that_never_finish_take_nobodys_place_and_time_out(llm):
    async with fake_gateway(llm, max_waiting=2) as gateway:
        stalled = [await gateway.connect(HEAD + "Content-Length: 99\r\n\r\n{") for _ in range(100)]
        await asyncio.sleep(bodies.BODY_SECONDS - 1)
        assert (await gateway.post("/v1/completions", {})).status == 200
        for reader, writer in stalled:
            assert b" 408 " in await reader.readline()
            writer.close()


@on_virtual_clock
async def test_a_worker_that_dies_gives_502_or_ends_its_stream_with_an_error_event(llm):
    async def answer_when_killed(backend, path):
        async with fake_gateway(llm, backend=backend) as gateway:
            asyncio.get_running_loop().call_later(1, backend.workers[0].die)
            return await gateway.post(path, {})

    chunks = b"data: 1\n\ndata: ", b"2\n\ndata: half", 9
    whole = await answer_when_killed(streaming(*chunks, is_stream=False), "/v1/completions")
    assert (whole.status, whole.json["error"]["code"]) == (502, "worker_lost")
    *events, error, done, _ = (await answer_when_killed(streaming(*chunks), "/v1/completions")).body.split(b"\n\n")
    assert (events, b"worker_lost" in error, done) == ([b"data: 1", b"data: 2"], True, b"data: [DONE]")
    assert b"event: error" in (await answer_when_killed(streaming(*chunks), "/v1/messages")).body
    with pytest.raises(aiohttp.ClientPayloadError):
        await answer_when_killed(streaming(*chunks, is_builtin=False), "/predictions/llm")


@on_virtual_clock
async def test_a_large_reply_arrives_whole(llm):
    for count in (1, 9):
        chunks = [bytes([number]) * (1 << 20) for number in range(count)]
        async with fake_gateway(llm, backend=streaming(*chunks, is_stream=False)) as gateway:
            assert (await gateway.post("/predictions/llm")).body == b"".join(chunks)


@on_virtual_clock
async def test_a_reader_that_stalls_is_cut_off_with_little_held_for_it(llm):
    sent = []

    async def respond(worker, request):
        async def endless():
            while True:
                sent.append(1 << 16)
                yield bytes(1 << 16)

        return WorkerReply(200, {}, True, endless(), is_builtin=False)

    async with fake_gateway(llm, backend=FakeBackend(respond=respond)) as gateway:
        _, writer = await gateway.connect(HEAD + "Content-Length: 2\r\n\r\n{}")
        await asyncio.sleep(relay.MAX_BLOCKED_SECONDS - 1)
        (worker,) = gateway.backend.workers
        assert worker.open_requests
        await asyncio.sleep(2)
        assert not worker.open_requests
        assert sum(sent) < 64 << 20  # the kernel's buffers take several megabytes
        writer.close()
