"""Archives that are not ours, made by torch-model-archiver. Stock TorchServe says what their replies must be."""

import asyncio
import importlib.util
import os
import zipfile
from pathlib import Path

import httpx
import psutil
import pytest

from support.torchserve import torchserve
from support.workers import stock_archive, until
from tsllm.archive.ordinary import open_archive
from tsllm.errors import ModelError, RequestError
from tsllm.gateway.control.worker import WorkerLostError, WorkerRequest
from tsllm.protocols.worker_events import Failed, Loaded, Notice

ECHO = Path(__file__).with_name("handlers") / "echo.py"
EVERY_BYTE = bytes(range(256)) * 300
STATE = {"X-Do": "state"}
REQUESTS = {
    "nothing": {},
    "bytes": {"content": EVERY_BYTE, "headers": {"Content-Type": "image/jpeg", "X-Ask": "a b"}},
    "untyped": {"content": b"\xff\x00"},
    "text": {"content": "Zoë", "headers": {"Content-Type": "text/plain; charset=utf-8"}},
    "json": {"json": {"a": [1, "ü"]}},
    "bad json": {"content": "{", "headers": {"Content-Type": "application/json"}},
    "form": {"data": {"a": "1 & 2", "b": "ü"}},
    "multipart": {"data": {"k": "v"}, "files": {"data": ("a.png", EVERY_BYTE, "image/png"), "t": ("t.txt", "hi")}},
    "utf-8 header": {"headers": {"X-Do": "name", "X-Name": "Zoë".encode()}},
    "latin-1 header": {"headers": {"X-Do": "name", "X-Name": "Zoë".encode("latin-1")}},
    "bytes back": {"content": EVERY_BYTE, "headers": {"X-Do": "bytes"}},
    "stream": {"headers": {"X-Do": "stream"}},
    "refusal": {"headers": {"X-Do": "refuse"}},
    "exception": {"headers": {"X-Do": "crash"}},
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return stock_archive(tmp_path_factory.mktemp("store"), "echo", ECHO)


@pytest.fixture(scope="module")
def echo(bench, archive):
    with bench.keeping(open_archive(archive), replica="r1-echo", num_threads=2) as running:
        yield running


def test_replies_are_stock_torchserves(bench, archive, echo):
    with torchserve(archive.parent) as stock:
        assert stock.register(archive.name).status_code == 200, stock.log
        cases = [(name, "predictions", "", options) for name, options in REQUESTS.items()]
        cases += [("path", "predictions", "a/b", {}), ("explain", "explanations", "", {})]
        for name, api, route, options in cases:
            request = httpx.Request("POST", f"{stock.url}/{api}/echo/1.0/{route}".rstrip("/"), **options)
            body, expected = request.read(), stock.http.send(request)
            headers = {key.decode(): value.decode(errors="surrogateescape") for key, value in request.headers.raw}
            reply = bench.run(echo.send(body, route, headers, kind="explain" if name == "explain" else "predict"))
            framing = ("connection", "content-length", "transfer-encoding", "x-request-id", "ts_stream_next")
            assert (reply.status, reply.content) == (expected.status_code, expected.content), name
            assert reply.headers == {key: value for key, value in expected.headers.items() if key not in framing}, name
            assert reply.is_stream == (name == "stream")


async def test_its_card_its_description_and_its_limits(bench, echo):
    card = echo.all(Loaded)[0].card
    assert (card["id"], card["task"], card["forward_headers"], card["max_body_bytes"]) == ("echo", "predict", True, 9e6)
    assert (await echo.send(kind="describe")).json() == {"described": True}
    assert (await echo.send(large := os.urandom(8_000_000), headers={"X-Do": "bytes"})).content == large
    with pytest.raises(RequestError, match="max_request_size") as refusal:
        await echo.send(bytes(9_000_001))
    assert refusal.value.status == 413
    with pytest.raises(RequestError, match="takes no adapters"):
        await echo.worker.load_adapter("a", Path())


async def test_the_handler_sees_no_secret_and_the_log_no_text_of_a_client(bench, echo):
    given = STATE | {"Authorization": "a", "Cookie": "b", "X-Tsllm-Escaped": '{"X-Forged": "1"}', "describe": "True"}
    state = (await echo.send(headers=given)).json()
    assert {name.lower() for name in state["headers"]} == {"body", "content-length", "explain", "host", "url_path"} | {
        "connection",
        "x-do",
    }
    assert not state["engine"]
    assert (await echo.send(headers={"X-Do": "crash"})).status == 503
    await until(lambda: echo.all(Notice))
    message = echo.all(Notice)[-1].message
    assert message.startswith("The handler raised ValueError") and "in do_crash" in message


async def test_a_health_check_neither_calls_the_handler_nor_waits_for_it(bench, echo, tmp_path):
    before = (await echo.send(headers=STATE)).json()["calls"]
    waiting = asyncio.create_task(echo.send(headers={"X-Do": "wait", "X-Gate": str(gate := tmp_path / "gate")}))
    await until(gate.exists)
    await echo.worker.ping()
    gate.rmdir()
    assert (await waiting).content == b"done"
    assert (await echo.send(headers=STATE)).json()["calls"] == before + 2


async def test_abandoned_requests_do_not_pile_up_in_torchserve(bench, echo, tmp_path):
    before = (await echo.send(headers=STATE)).json()["calls"]
    waiting = asyncio.create_task(echo.send(headers={"X-Do": "wait", "X-Gate": str(gate := tmp_path / "gate")}))
    await until(gate.exists)
    for _ in range(120):  # more than its queue holds
        abandoned = asyncio.create_task(echo.send(headers=STATE))
        await asyncio.sleep(0.002)
        abandoned.cancel()
    last = asyncio.create_task(echo.send(headers=STATE))
    gate.rmdir()
    await waiting
    assert (await last).json()["calls"] == before + echo.worker.slots + 1


async def test_its_threads_follow_the_registry_up_to_its_share(bench, echo):
    for wanted, expected in ((1, 1), (64, 2)):
        echo.worker.set_threads(wanted)
        await echo.worker.ping()
        assert (await echo.send(headers=STATE)).json()["threads"] == expected


async def test_batches_form_and_metrics_go_with_their_model(bench, echo, tmp_path):
    path = stock_archive(tmp_path, "token_tagger", ECHO, version="v2.0-rc", batchSize=2, maxBatchDelay=1)
    async with bench.worker(open_archive(path).served_as("tokens", {"batchSize": 4, "maxBatchDelay": 60_000})) as other:
        replies = await asyncio.gather(*(other.send(headers=STATE) for _ in range(other.worker.slots)))
        assert [(reply.json()["batch"], reply.json()["version"]) for reply in replies] == [(4, "v2.0-rc")] * 8
        while 'EchoCalls{ModelName="tokens",Level="Model"' not in (text := await bench.backend.metrics()):
            await asyncio.sleep(0.05)
        assert 'ts_inference_requests_total{model_name="m-tokens"' in text
    text = await bench.backend.metrics()
    assert "tokens" not in text and 'model_name="r1-echo"' in text and 'ModelName="echo"' in text


async def test_an_explanation_or_a_description_shares_no_batch_with_a_prediction(bench, archive):
    async with bench.worker(open_archive(archive).served_as("mixed", {"batchSize": 4, "maxBatchDelay": 200})) as mixed:
        kinds = ["explain", "predict", "describe", "predict", "explain"]
        replies = await asyncio.gather(*(mixed.send(kind=kind) for kind in kinds))
    assert [next(iter(reply.json())) for reply in replies] == [
        "explained",
        "fields",
        "described",
        "fields",
        "explained",
    ]


async def test_each_failure_to_load_has_its_cause_and_harms_no_other_worker(bench, echo, tmp_path):
    sources = {
        "imports": (
            "import absent_module",
            "ModuleNotFoundError at imports.py line 1: No module named 'absent_module'",
        ),
        "raises": ("def handle(data, context):\n    open('weights.pt')", "FileNotFoundError at raises.py line 2"),
        "dies": ("import os\nos._exit(0)", "crashed or was killed"),
        "sleeps": ("import time\ntime.sleep(600)", "did not load within its time limit"),
    }

    async def cause(name, handler):
        path = await asyncio.to_thread(
            stock_archive, tmp_path, name, handler, startupTimeout=2 if name == "sleeps" else 120
        )
        async with bench.worker(open_archive(path)) as running:
            return (await running.event(Failed)).reason

    for name, (source, expected) in sources.items():
        (handler := tmp_path / f"{name}.py").write_text(source)
        assert expected in await cause(name, handler)
    assert (await echo.send()).status == 201 and not bench.reports


async def test_a_stop_in_a_flood_of_frames_holds_up_no_other_worker(bench, archive, echo):
    async with bench.worker(open_archive(archive)) as other:
        async with other.worker.request(WorkerRequest("a", "", b"", {"X-Do": "flood"})) as reply:
            await anext(reply.body)
            await other.worker.stop()
            with pytest.raises(WorkerLostError):
                [chunk async for chunk in reply.body]
        assert not other.all(Failed)
    assert (await echo.send()).status == 201


async def test_a_death_is_seen_and_ends_what_the_handler_has_forked(bench, echo):
    """The last test of this worker."""
    await asyncio.gather(echo.send(headers={"X-Do": "fork_and_die"}), return_exceptions=True)
    await echo.event(Failed)
    await echo.worker.stop()
    workers = [each for each in psutil.Process().children(recursive=True) if "w-r1-echo" in _environment(each)]
    assert workers == []


def _environment(process):
    try:
        return str(process.environ())
    except psutil.Error:
        return ""


async def test_requirements_are_installed_for_their_model_alone(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with zipfile.ZipFile(wheel := tmp_path / "blick-1-py3-none-any.whl", "w") as files:
        files.writestr("blick.py", "LEGS = 6")
        files.writestr("blick-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: blick\nVersion: 1\n")
        files.writestr("blick-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files.writestr("blick-1.dist-info/RECORD", "")
    (requirements := tmp_path / "requirements.txt").write_text(wheel.name)
    (handler := tmp_path / "legs.py").write_text("import blick\ndef count(data, context):\n    return [blick.LEGS]")
    with pytest.raises(ModelError, match=r"pip could not install .*blick-1"):
        await bench.backend.stage(open_archive(stock_archive(tmp_path, "lacking", handler, "-r", requirements)))
    path = stock_archive(tmp_path, "legs", f"{tmp_path}/legs:count", "-r", requirements, "--extra-files", wheel)
    async with bench.worker(open_archive(path)) as running:
        assert (await running.send()).content == b"6"
    assert not importlib.util.find_spec("blick")
