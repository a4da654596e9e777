import pytest

from support.models import ROOT, SMOL
from support.torchserve import torchserve
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

HOOKS = """
import time
from tsllm.errors import RequestError
from tsllm.handlers import TextHandler

class Hooks(TextHandler):
    def edit_prompt(self, prompt):
        if prompt == "slow":
            time.sleep(0.5)
        if prompt in ("refuse", "slow"):
            raise RequestError("Not that.", status=422)
        return {"crash": lambda: 1 / 0, "nothing": lambda: None}.get(prompt, lambda: prompt)()

    def edit_reply(self, reply):
        if reply.startswith("!!"):
            raise KeyError("no shouting")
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
    with torchserve(store) as running:
        assert running.register("llm.mar").status_code == 200, running.log
        pid = running.worker_pid("llm")
        yield running
        assert running.worker_pid("llm") == pid, "a request restarted the worker"
