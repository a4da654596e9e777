from dataclasses import replace

import pytest

from support import probe
from support.models import ROOT, SMOL, save_tiny
from support.torchserve import torchserve
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

HOOKS = """
import os
import time
from pathlib import Path
from tsllm.errors import RequestError
from tsllm.handlers import TextHandler

def wait_for(order):
    gate = Path(order.removeprefix("wait for "))
    gate.write_text("shut")
    while gate.read_text() != "open":
        time.sleep(0.01)

class Hooks(TextHandler):
    def edit_prompt(self, prompt):
        if prompt == "slow":
            time.sleep(0.5)
        if prompt.startswith("wait for "):
            wait_for(prompt)
        if prompt in ("refuse", "slow"):
            raise RequestError("Not that.", status=422)
        return {"crash": lambda: 1 / 0, "nothing": lambda: None}.get(prompt, lambda: prompt)()

    def edit_reply(self, reply):
        if reply.startswith("!!"):
            raise KeyError("no shouting")
        if reply == "#":
            wait_for(os.environ["TEMP"] + "/reply-gate")
        return "x" * 8_000_000 if reply == "?" else reply.upper()
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny_text):
    """`llm` is registered; the other archives are in the store."""
    store = tmp_path_factory.mktemp("store")
    (store / "hooks.py").write_text(HOOKS)
    for name, model, handler, settings in (
        ("llm", SMOL, "text", {}),
        ("one_slot", SMOL, "text", {"max_num_seqs": 1, "quantization": "int8"}),
        ("question", SMOL, ROOT / "examples" / "question_handler.py", {"quantization": "int8"}),
        ("hooks", tiny_text, store / "hooks.py", {}),
        ("judge", tiny_text, "classifier", {"labels": ["good", "very bad"]}),
    ):
        Build(Recipe(str(model), name, store=store, handler=str(handler), settings=Settings.parse(settings))).write()
    save_tiny(store / "long", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=32768)
    (store / "passages.txt").write_text("A blick has six legs.\nThe zorble is purple.\n")
    for name, model, handler, settings in (
        ("probe", store / "long", probe.HANDLER, probe.SETTINGS),
        ("generate", SMOL, ROOT / "examples/generate_handler.py", {"handler": {"max_new_tokens": 5}}),
        ("retrieval", SMOL, ROOT / "examples/retrieval_handler.py", {}),
        ("policy", SMOL, ROOT / "examples/policy_handler.py", {}),
    ):
        recipe = Recipe(str(model), name, store=store, zipped=False, extra_files=(str(store / "passages.txt"),))
        Build(replace(recipe, handler=str(handler), settings=Settings.parse(settings))).write()
    with torchserve(store, TSLLM_PROBE__HANDLER="{style: from the environment}") as running:
        assert running.register("llm.mar").status_code == 200, running.log
        pid = running.worker_pid("llm")
        yield running
        assert running.worker_pid("llm") == pid, "a request restarted the worker"
