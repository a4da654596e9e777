"""A model that is replaced while stock TorchServe serves it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support import probe
from support.torchserve import tsllm_command, wait_for
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings


def build(model, store, style, **options):
    settings = Settings.parse({"handler": {"style": style}})
    return Build(Recipe(str(model), "live", store=store, handler=probe.HANDLER, settings=settings, **options)).write()


def test_swap_cuts_no_request_and_a_rebuilt_folder_is_not_served_silently(server, tiny_text):
    def style(**more):
        return server.predict("live", json={"do": "describe", **more}).json()["section"]["style"]

    def swap(archive):
        return tsllm_command("swap", "live", archive, "--management", server.management, "--inference", server.url)

    build(tiny_text, server.store, "old")
    folder = build(tiny_text, server.store, "new", version="2.0", zipped=False, output=server.store / "live-2")
    assert server.register("live.mar").status_code == 200
    assert "new --version" in swap("live.mar").stderr
    with ThreadPoolExecutor(2) as pool:
        swapping, slow, styles = pool.submit(swap, "live-2"), [], []
        while not swapping.done():
            if all(request.done() for request in slow):
                slow.append(pool.submit(style, sleep=3))
            styles.append(style())
    assert swapping.result().returncode == 0, swapping.result().stderr
    assert {request.result() for request in slow} <= {"old", "new"} == {styles[0], styles[-1]}
    assert [model["modelVersion"] for model in server.http.get(f"{server.management}/models/live/all").json()] == [
        "2.0"
    ]

    build(tiny_text, server.store, "newer", version="2.0", zipped=False, output=folder)
    os.kill(server.worker_pid("live"), signal.SIGKILL)
    wait_for(lambda: "has been built again since it was registered" in server.log)
    server.http.delete(f"{server.management}/models/live")
