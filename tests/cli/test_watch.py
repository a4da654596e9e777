"""An archive served under another name and other settings, and replaced while it is served."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import probe
from support.gateway import serving
from support.torchserve import tsllm_command, wait_for
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

VERTEX = {"AIP_HEALTH_ROUTE": "/v1/endpoints/1/deployedModels/2"}
VERTEX["AIP_PREDICT_ROUTE"] = f"{VERTEX['AIP_HEALTH_ROUTE']}:predict"


def test_no_request_fails_whatever_takes_the_archives_place(tiny_text, tmp_path):
    def build(style, handler=probe.HANDLER, **settings):
        settings = Settings.parse({"handler": {"style": style}, **settings})
        return Build(Recipe(str(tiny_text), "llm", store=tmp_path, handler=handler, settings=settings)).write()

    def section(**more):
        response = gateway.http.post("/predictions/prod", json={"do": "describe", **more})
        assert response.status_code == 201, response.text
        return response.json()["section"]

    def keep_asking(**more):
        styles = []
        while not finished.is_set():
            styles.append(section(**more)["style"])
        return list(dict.fromkeys(styles))

    def has_failed(reason):
        return lambda: gateway.metric("reload_failed", reason=reason) == 1

    archive, finished = build("old", enable_prefix_caching=False), threading.Event()
    (tmp_path / "broken.py").write_text("import absent\nclass Mine(absent.Base): pass\n")
    options = "--watch", "--name", "prod", "--set", "enable_prefix_caching=true", "--set", "handler.level=2"
    with (
        serving(tmp_path, archive, *options, TSLLM_PROD__MAX_MODEL_LEN="99", **VERTEX) as gateway,
        ThreadPoolExecutor(2) as pool,
    ):
        assert (section(), gateway.http.get("/v1/models/prod").json()["max_model_len"]) == (
            {"style": "old", "level": 2},
            99,
        )
        usages = [gateway.http.post("/v1/completions", json={"prompt": "a " * 40}).json()["usage"] for _ in range(2)]
        assert usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
        assert gateway.status(VERTEX["AIP_HEALTH_ROUTE"]) == 200
        assert gateway.http.post(VERTEX["AIP_PREDICT_ROUTE"], json={"do": "describe"}).status_code == 201

        askers = [pool.submit(keep_asking, sleep=seconds) for seconds in (0.1, 2)]
        try:
            archive.write_bytes(archive.read_bytes()[:1000])
            wait_for(has_failed("bad_archive"))
            build("huge", kv_cache_memory_bytes="60TiB")
            wait_for(has_failed("no_memory"))
            build("broken", str(tmp_path / "broken.py"))
            wait_for(has_failed("load_failed"))
            build("new")
            wait_for(lambda: "has finished its requests, and is unloaded" in gateway.log)
        finally:
            finished.set()
        assert (askers[0].result(), askers[1].result()[0]) == (["old", "new"], "old")
        assert section() == {"style": "new", "level": 2}
        assert (gateway.metric("reload_failed"), gateway.metric("reloads_total")) == (0, 4)
        assert "No module named 'absent'" in gateway.log and "r1-prod: Native runner ready" in gateway.log
        wait_for(lambda: sum("ts/model_service_worker" in str(p.cmdline()) for p in gateway.family()) == 1, 10)
        assert len(list(tmp_path.glob("tmp/tsllm-*/**/archive-*"))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantize", "int8"], "quantization changes the weights"),
        (["--handler", "classifier"], "--handler changes what an archive holds"),
        (["--adapter", "a", "--adapter", "b"], "--adapter was given 2 times"),
    ],
)
def test_what_cannot_change_at_the_start(tiny_text, tmp_path, options, message):
    archive = Build(Recipe(str(tiny_text), "llm", store=tmp_path, zipped=False)).write()
    assert message in tsllm_command("serve", archive, *options, cwd=tmp_path).stderr
    shutil.rmtree(archive)
