"""Workers of our own archives: the installed engine, its events, and what a request carries."""

import asyncio
import json
import lzma
import os
import zipfile

import psutil
import pytest
import torch

from support.loras import save_lora
from support.models import ROOT, save_tiny
from support.workers import stock_archive, until
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.ordinary import open_archive
from tsllm.errors import RequestError
from tsllm.gateway.control.worker import WorkerLostError, WorkerRequest
from tsllm.platform.host import numa_nodes
from tsllm.protocols.worker_events import Failed, Figures, Loaded, Notice, RequestFinished
from tsllm.settings import Settings

ENDLESS = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True}
LONG_PROMPT = {"prompt": list(range(100, 200)), "max_tokens": 1}
HANDLER = """
import pathlib
from helper import WORD
from tsllm import SamplingParams
from tsllm.handlers import GenerationHandler

class Own(GenerationHandler):
    def inference(self, data):
        context = self.context
        self.llm.generate(data, SamplingParams(max_tokens=2, ignore_eos=True))
        notes = pathlib.Path(context.system_properties["model_dir"], "notes", "a.txt").read_text()
        return [{"read": [WORD, notes], "name": context.model_name, "headers": context.get_all_request_header(0)}]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("own")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny(folder / "model", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=32768)


@pytest.fixture(scope="module")
def own(bench, folder, model):
    (folder / "notes").mkdir()
    for name, text in {"own.py": HANDLER, "helper.py": "WORD = 'imported'", "notes/a.txt": "opened"}.items():
        (folder / name).write_text(text)
    extras = (str(folder / "helper.py"), str(folder / "notes"))
    settings = Settings.parse({"max_num_seqs": 4})
    recipe = Recipe(str(folder / "model"), "built", store=folder, handler=str(folder / "own.py"), settings=settings)
    path = Build(Recipe(**vars(recipe) | {"extra_files": extras})).write()
    with bench.keeping(open_archive(path).served_as("own", {}), replica="r1-own") as running:
        yield running


def without_a_working_engine(packed, path):
    (whole := path.with_name("whole.mar")).write_bytes(lzma.decompress(packed.read_bytes()))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            is_engine = name.startswith("tsllm/") or name == "tsllm_entry.py"
            target.writestr(name, "raise SystemExit('the engine of the archive')" if is_engine else source.read(name))
    return whole


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_an_archive_of_any_age_runs_on_the_installed_engine(bench, version, tmp_path):
    whole = without_a_working_engine(ROOT / f"tests/fixtures/format-{version}.mar.xz", tmp_path / "old.mar")
    messages, share = [{"role": "user", "content": "ab ab"}], {"numa_node": next(iter(numa_nodes()), None)}
    with LLM(whole) as llm:
        (expected,) = llm.chat(messages, SamplingParams(max_tokens=6, temperature=0))
    async with bench.worker(open_archive(tmp_path / "old.mar"), num_threads=1, **share) as running:
        assert (await running.event(Loaded)).card["task"] == "generate"
        reply = await running.send({"messages": messages, "max_tokens": 6, "temperature": 0}, "v1/chat/completions")
    assert reply.json()["choices"][0]["message"]["content"] == expected.text


async def test_torch_model_archivers_copy_of_an_old_handler_gives_way_to_the_installed_one(bench, tiny_text, tmp_path):
    today = (ROOT / "handlers/text.py").read_text()
    (handler := tmp_path / "text.py").write_text(
        today.replace("protocols.predict.pooling", "protocols.pooling_service")
    )
    path = stock_archive(tmp_path, "stock", handler, "--extra-files", tiny_text, continuousBatching=True, batchSize=3)
    async with bench.worker(open_archive(path)) as running:
        assert (running.worker.slots, (await running.event(Loaded)).card["id"]) == (3, "stock")
        assert (await running.send({"prompt": "Hi", "max_tokens": 2}, "v1/completions")).status == 200


async def test_a_users_handler_has_its_files_and_its_name_but_no_header_of_the_gateways(bench, own):
    given = {"X-User": "ann", "X-Tsllm-Ticket": "[]", "x-tsllm-other": "1", "Cookie": "a", "describe": "True"}
    reply = await own.send({"prompt": "Hi"}, "a/path", given)
    assert (reply.status, reply.is_builtin, reply.headers) == (200, False, {"content-type": "application/json"})
    assert (reply.json()["read"], reply.json()["name"]) == (["imported", "opened"], "own")
    seen = {name.lower(): value for name, value in reply.json()["headers"].items()}
    assert (seen["x-user"], seen["url_path"]) == ("ann", "a/path")
    assert not [name for name in seen if name.startswith(("x-tsllm", "cookie", "describe", "authorization"))]


@pytest.mark.parametrize(("headers", "status"), [({"X-A": "a" * 6000}, 431), ({"X-A": "é"}, 400)])
async def test_headers_that_torchserve_would_not_carry_are_refused(bench, own, headers, status):
    with pytest.raises(RequestError) as refusal:
        await own.send(b"Hi", headers=headers)
    assert refusal.value.status == status


@pytest.mark.parametrize("route", ["v1/completions", ""])
async def test_clients_share_no_prefix_and_cannot_pass_for_each_other(bench, own, route):
    body = LONG_PROMPT if route else {"prompt": "One two three four. " * 20}
    forged = {"x-tsllm-ticket": json.dumps(["x", "ann", "", 0])}
    hits = []
    for number, (client, headers) in enumerate([("ann", {}), ("ann", {}), ("bob", forged)]):
        await own.send(body, route, headers, id=f"{route}-{number}", client=client)
        finished = await own.event(RequestFinished, request_id=f"{route}-{number}")
        assert (finished.client, finished.model) == (client, "own")
        hits.append(finished.cached_tokens > 0)
    assert hits == [False, True, False]


async def test_a_finished_request_is_reported_with_its_counts(bench, own):
    body = {"prompt": [5, 6, 7], "n": 2, "max_tokens": 4, "ignore_eos": True, "stream": True}
    reply = await own.send(body, "v1/completions", id="counted", waited_seconds=50.0)
    assert (reply.is_stream, reply.is_builtin, reply.headers["content-type"]) == (True, True, "text/event-stream")
    finished = await own.event(RequestFinished, request_id="counted")
    assert (finished.prompt_tokens, finished.output_tokens, finished.finish_reason) == (3, 8, "length")
    assert 50 <= finished.queue_seconds <= finished.first_token_seconds <= finished.seconds + 0.001
    assert finished.reply_id.encode() in reply.content

    refusal = await own.send({"prompt": "Hi", "max_tokens": -1}, "v1/completions", id="refused")
    assert (refusal.status, refusal.json()["error"]["param"]) == (400, "max_tokens")
    assert (await own.event(RequestFinished, request_id="refused")).error == "invalid_max_tokens"
    assert not [event for event in own.all(RequestFinished) if not event.request_id]  # such as health checks
    assert any(notice.message.startswith("Memory plan") for notice in own.all(Notice))


async def test_an_adapter_is_loaded_served_counted_and_unloaded(bench, own, model, tmp_path):
    async def logprob(id, named=None, **more):
        body = {"prompt": [5, 6, 7], "max_tokens": 1, "temperature": 0, "logprobs": 0, "model": named}
        reply = await own.send(body, "v1/completions", id=id, **more)
        return reply.json()["choices"][0]["logprobs"]["token_logprobs"][0] if reply.status == 200 else reply.status

    def expected(module):
        with torch.no_grad():
            return pytest.approx(module(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0).max().item(), abs=1e-4)

    tuned = save_lora(tmp_path / "lora", model)
    own.worker.set_threads(1)
    await own.worker.load_adapter("tuned", tmp_path / "lora")
    assert await logprob("routed", adapter="tuned") == expected(tuned)
    assert await logprob("named", "tuned") == expected(tuned)
    assert await logprob("base") == expected(model) != await logprob("again", "tuned")
    models = [(await own.event(RequestFinished, request_id=id)).model for id in ("routed", "named", "base")]
    assert models == ["tuned", "tuned", "own"]

    for name, path, status in (("tuned", "lora", 409), ("own", "lora", 409), ("other", "absent", 400)):
        with pytest.raises(RequestError) as refusal:
            await own.worker.load_adapter(name, tmp_path / path)
        assert refusal.value.status == status
    await own.worker.unload_adapter("tuned")
    assert await logprob("late", adapter="tuned") == 404
    with pytest.raises(RequestError) as refusal:
        await own.worker.unload_adapter("tuned")
    assert refusal.value.status == 404


async def test_a_hang_up_is_reported_and_the_figures_follow(bench, own):
    def running():
        (sample,) = (each for each in own.all(Figures)[-1].samples if each.name == "tsllm_num_requests_running")
        assert sample.labels == {"model_name": "own", "replica": "r1-own", "Hostname": os.uname().nodename}
        return sample.value

    requests = [asyncio.create_task(own.send(ENDLESS, "v1/completions", id=f"gone-{n}")) for n in range(4)]
    await until(lambda: running() == 4)
    await own.worker.ping()  # with every slot taken
    assert own.worker.cpu_seconds() > 0 and own.worker.memory_bytes() > 50 << 20
    for request in requests:
        request.cancel()
    await until(lambda: running() == 0)
    finished = await own.event(RequestFinished, request_id="gone-0")
    assert (finished.finish_reason, finished.output_tokens > 0) == ("abort", True)
    assert "tsllm_num_requests_running" not in await bench.backend.metrics()


async def test_a_death_fails_the_open_requests_and_ends_the_events(bench, own):
    """The last test of this worker."""
    whole = asyncio.create_task(own.send(ENDLESS, "v1/completions"))
    body, headers = json.dumps(ENDLESS | {"stream": True}).encode(), {"Content-Type": "application/json"}
    async with own.worker.request(WorkerRequest("a", "v1/completions", body, headers)) as reply:
        await anext(reply.body)
        psutil.Process(own.all(Loaded)[0].pid).kill()
        with pytest.raises(WorkerLostError):
            [chunk async for chunk in reply.body]
    for request in (whole, own.send(ENDLESS)):
        with pytest.raises(WorkerLostError):
            await request
    await own.reading
    assert isinstance(own.events[-1], Failed) and "killed" in own.events[-1].reason
    await own.worker.ping()


async def test_the_death_of_one_rank_ends_them_all_and_leaves_no_file(bench, tiny_text, tmp_path):
    archive = open_archive(Build(Recipe(str(tiny_text), "ranks", store=tmp_path)).write())
    async with bench.worker(archive.served_as("ranks", {"tensor_parallel_size": 2})) as running:
        assert (await running.send({"prompt": "Hi", "max_tokens": 2}, "v1/completions")).status == 200
        leader = psutil.Process(running.all(Loaded)[0].pid)
        family = [leader.parent(), *leader.parent().children()]
        next(rank for rank in family[1:] if rank != leader).kill()
        await running.event(Failed)
    await until(lambda: not any(process.is_running() for process in family))
    assert not [*bench.folder.glob(".ts.sock.*"), *bench.folder.glob("logs/*/*"), *bench.folder.glob("store/*ranks")]
