"""Each log is made by causing its failure on real TorchServe."""

import json
import os
import re
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.commands import run_tsllm
from support.torchserve import torchserve, wait_for
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings
from tsllm.torchserve.log import LogState, records

HANDLER = """
import multiprocessing, os, resource, time
from tsllm.handlers import TextHandler
{top}
class Mine(TextHandler):
    def initialize(self, context):
        {body}
        super().initialize(context)
"""
FAULTS = {  # by name: the handler's lines, the kind of failure, and words of its cause
    "import": ("import absent_module", "pass", "import", "absent_module"),
    "exception": ("", "raise KeyError('no such adapter')", "exception", "KeyError: 'no such adapter'"),
    "timeout": ("", "time.sleep(60)", "timeout", "did not load"),
    "killed": ("", "os.kill(os.getpid(), 9)", "killed", "lack of memory"),  # which is what the kernel does
    "memory": (
        "",
        "resource.setrlimit(resource.RLIMIT_AS, (1 << 34,) * 2); bytearray(1 << 35)",
        "memory",
        "MemoryError",
    ),
    "truncated": ("", "pass", "exception", "model.safetensors' has 9 bytes"),
}
SPAWN = (
    "multiprocessing.set_start_method('spawn', force=multiprocessing.parent_process() is not None)",
    "assert multiprocessing.Pool(1).apply(abs, [-1]) == 1",
)


@pytest.fixture(scope="module")
def server(tiny_text, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name, (top, body, *_) in (FAULTS | {"spawn": SPAWN, "two": ("", "pass")}).items():
        (handler := store / "handler.py").write_text(HANDLER.format(top=top, body=body))
        settings = Settings.parse({"startup_timeout": 12} if name == "timeout" else {})
        source = shutil.copytree(tiny_text, store / "source") if name == "truncated" else tiny_text
        Build(Recipe(str(source), name, store=store, zipped=False, handler=str(handler), settings=settings)).write()
    os.truncate(store / "truncated/model/model.safetensors", 9)
    with torchserve(store) as running:
        yield running


def story_of(text):
    log_state = LogState()
    for record in records(text):
        log_state.read(record)
    return log_state


def about(name, log):
    """Without the records of other models' workers, which keep failing."""
    return "".join(part for part in re.split(r"(?m)^(?=\d{4}-)", log) if not re.search(rf"W-\d+-(?!{name}_)", part))


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_real_cause_however_the_log_was_pasted(server, name, tmp_path):
    assert server.register(name).status_code in (500, 507)
    kind, words = FAULTS[name][2:]
    wait_for(lambda: (failure := story_of(about(name, server.log)).failure) and failure.kind == kind, 10)
    log = about(name, server.log)
    pasted = [log, log.replace("\n", " "), log.replace("\n", ""), "".join(2 * line for line in log.splitlines(True))]
    pasted += [textwrap.fill(log, 100, break_on_hyphens=False, break_long_words=False), log.replace("\n", "\r\n")]
    for text in pasted:
        failure = story_of(text).failure
        assert (failure.kind, words in failure.cause, name in failure.worker) == (kind, True, True), failure
    (tmp_path / "log").write_text(log)
    result = run_tsllm("doctor", "--log", tmp_path / "log")
    assert (result.returncode, words in result.stdout, "Fix: " in result.stdout) == (1, True, True)


def test_a_handler_that_chooses_spawn_serves_and_its_story_is_a_happy_one(server, tmp_path):
    start = len(server.log)
    assert server.register("spawn").status_code == 200, server.log
    assert [server.predict("spawn", content=body).status_code for body in ("Hi", "Hi", "")] == [200, 200, 400]
    wait_for(lambda: sum(story_of(server.log[start:]).statuses.values()) == 3)
    (path := tmp_path / "log").write_text(about("spawn", server.log[start:]), "utf-16")
    told = json.loads(run_tsllm("doctor", "--log", path, "--json").stdout)
    assert (told["requests"], told["failure"]) == ({"200": 2, "400": 1}, None)
    assert re.search(r"spawn_1.0: ready; loaded in \d+\.\d s", run_tsllm("doctor", "--log", path).stdout)


def test_a_second_worker_fails_and_points_to_replicas_while_the_first_streams(server):
    assert server.register("two").status_code == 200
    assert server.http.put(f"{server.management}/models/two?min_worker=2").status_code == 202
    wait_for(lambda: "tsllm serve --replicas" in server.log)
    body = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda _: server.predict("two", json=body, timeout=30).text, range(4))
    assert all(reply.endswith("data: [DONE]\n\n") for reply in replies)
