"""A store of real archives, loaded on demand into a real TorchServe under a cap on memory."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.gateway import serving
from support.models import save_tiny
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.gateway.control.needs import need_of
from tsllm.settings import Settings

GREEDY = {"prompt": "Once upon a time", "max_tokens": 4, "temperature": 0}


def worker_sizes(gateway):
    sizes = []
    for process in gateway.family():
        with contextlib.suppress(psutil.Error):
            if "ts/model_service_worker" in str(process.cmdline()):
                sizes.append(process.memory_info().rss)
    return sizes


@pytest.mark.parametrize(("count", "holds"), [(2, 1), pytest.param(20, 3, marks=pytest.mark.large)])
def test_more_archives_than_the_memory_holds(tmp_path, count, holds):
    """Each archive has a context length of its own, by which a reply shows whose worker wrote it."""

    def ask(number):
        body = GREEDY | {"model": f"m{number}"}
        refusal = gateway.http.post("/v1/completions", json=body | {"prompt": [7] * 200}, timeout=1800)
        assert refusal.status_code == 400 and str(100 + number) in refusal.text, refusal.text
        reply = gateway.http.post("/v1/completions", json=body, timeout=1800)
        assert reply.json()["model"] == f"m{number}", reply.text
        return reply.json()["choices"][0]["text"]

    save_tiny(tmp_path / "tiny", tokenizer=True, tie_word_embeddings=True)
    store = tmp_path / "store"
    for number in range(count):
        recipe = Recipe(
            str(tmp_path / "tiny"), f"m{number}", store=store, settings=Settings(max_model_len=100 + number)
        )
        need = need_of(Archive(Build(recipe).write()), ())
    limit, most, largest = int((holds + 0.5) * need.whole), 0, 0
    with (
        serving(tmp_path, "--store", store, "--on-demand", "--memory-limit", limit) as gateway,
        ThreadPoolExecutor(count) as pool,
    ):
        assert (len(gateway.http.get("/v1/models").json()["data"]), worker_sizes(gateway)) == (count, [])
        asked = [pool.submit(ask, number) for number in range(count)]
        while not all(each.done() for each in asked):
            sizes = worker_sizes(gateway)
            most, largest = max(most, len(sizes)), max(largest, sum(sizes))
            with contextlib.suppress(TimeoutError):
                next((each for each in asked if not each.done()), asked[0]).exception(timeout=0.5)
        assert len({each.result() for each in asked}) == 1
        assert most == holds and largest <= limit
        assert gateway.status("/ready") == 200
    shutil.rmtree(store)
