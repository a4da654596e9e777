"""prefix_cache_dir under `tsllm serve` and stock TorchServe."""

import contextlib
import fcntl
import os
import signal
import threading

import pytest

from support.gateway import ADMIN_KEY, KEY, serving
from support.torchserve import torchserve, wait_for
from tsllm.archive.builder import Build, Recipe
from tsllm.disk_cache.folder import SUBFOLDER
from tsllm.settings import Settings

pytestmark = pytest.mark.large
BODY = {"model": "tiny", "prompt": "nobody else's business " * 50, "max_tokens": 3, "temperature": 0, "logprobs": 2}
BOB, ADMIN = {"Authorization": "Bearer the-key-that-bob-has"}, {"Authorization": f"Bearer {ADMIN_KEY}"}


def result(response):
    reply = response.raise_for_status().json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]


def build(model, store, **settings):
    return Build(Recipe(str(model), "tiny", store=store, settings=Settings.parse(settings))).write()


@contextlib.contextmanager
def writes_held_up(cache):
    """Until a while after the block, so that a stop which follows at once finds them in the queue."""
    folder = os.open(cache / SUBFOLDER, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    yield
    threading.Timer(2, os.close, [folder]).start()


def test_a_client_finds_its_own_prefix_after_an_unload_and_a_restart(tiny_text, tmp_path):
    def serve(name):
        (folder := tmp_path / name).mkdir()
        keys = "--api-key-file", tmp_path / "keys", "--admin-key", ADMIN_KEY
        return serving(folder, archive, "--store", tmp_path / "store", "--set", "prefix_cache_dir=../cache", *keys)

    def ask(headers=None, **more):
        return result(gateway.http.post("/v1/completions", json=BODY | more, headers=headers))

    archive = build(tiny_text, tmp_path / "store", prefix_cache_dir=tmp_path / "theirs", prefix_cache_dir_bytes=1)
    (tmp_path / "keys").write_text(f"{KEY}\nbob:the-key-that-bob-has\n")
    with serve("first") as gateway:
        with writes_held_up(tmp_path / "cache"):
            hit, logprobs = ask()
        gateway.http.delete("/models/tiny", headers=ADMIN).raise_for_status()
        gateway.http.post(
            "/models", params={"url": archive.name, "initial_workers": 1}, headers=ADMIN
        ).raise_for_status()
        assert (hit, ask()) == (0, (192, logprobs))
        with writes_held_up(tmp_path / "cache"):
            assert ask(BOB) == (0, logprobs)
    with serve("second") as gateway:
        assert [ask(cache_salt="mine")[0], ask(BOB), ask(BOB)] == [0, (192, logprobs), (192, logprobs)]
        wait_for(lambda: gateway.metric("prefix_cache_hits_total") == 2 * 192)
        assert gateway.metric("external_prefix_cache_hits_total") == 192
        assert (
            gateway.metric("prefix_cache_dir_read_bytes_total") > 0 == gateway.metric("prefix_cache_dir_errors_total")
        )
    assert not (tmp_path / "theirs").exists() and "business" not in gateway.log


def test_a_prefix_outlasts_a_killed_worker_of_stock_torchserve(tiny_text, tmp_path):
    build(tiny_text, tmp_path / "store", prefix_cache_dir=tmp_path / "cache")
    with torchserve(tmp_path / "store") as server:
        server.register("tiny.mar").raise_for_status()
        url, pid = server.base_url("tiny") + "/completions", server.worker_pid("tiny")
        hit, logprobs = result(server.http.post(url, json=BODY))
        wait_for(lambda: len(list((tmp_path / "cache" / SUBFOLDER).glob("?" * 64))) == 12)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: server.worker_pid("tiny") not in (pid, -1))
        assert [hit, result(server.http.post(url, json=BODY))] == [0, (192, logprobs)]
