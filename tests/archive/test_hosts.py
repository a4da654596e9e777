"""An archive on hosts that are not the one that built it."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import run_tsllm
from support.gateway import serving
from support.models import ROOT
from support.torchserve import python_without_tsllm, torchserve, wait_for
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe

BODY = {"prompt": "Hello", "max_tokens": 5, "temperature": 0}

# Ahead of every path, and imported already: the worst that an editable install could do.
OTHER_TSLLM = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "tsllm":
            return importlib.util.spec_from_loader(name, self, is_package=True)
    def create_module(self, spec): pass
    def exec_module(self, module): module.__version__ = "0.0.other"

sys.meta_path.insert(0, Finder())
import tsllm.engine
"""


@pytest.fixture(scope="module")
def expected(tiny_text):
    return LLM(tiny_text).generate("Hello", SamplingParams(max_tokens=5, temperature=0))[0].text


@pytest.mark.parametrize("installed", [None, "0.0.other"])
def test_it_runs_offline_on_its_own_engine(tiny_text, tmp_path, expected, installed):
    python, site = python_without_tsllm(tmp_path / "env")
    if installed:
        (site / "other_tsllm.py").write_text(OTHER_TSLLM)
        (site / "other.pth").write_text("import other_tsllm\n")
    found = subprocess.run(
        [python, "-I", "-c", "import tsllm; print(tsllm.__version__)"], capture_output=True, text=True
    )
    assert found.stdout.strip() == (installed or "")

    target = Build(Recipe(str(tiny_text), "m", store=tmp_path / "store", zipped=not installed)).write()
    with torchserve(target.parent, python, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty")) as server:
        assert server.register(target.name).status_code == 200, server.log
        assert server.predict("m", json=BODY).json()["choices"][0]["text"] == expected
        assert server.predict("m", json={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}).json()[
            "usage"
        ]


def test_torch_model_archiver_can_package_the_handler(tiny_text, tmp_path, expected):
    archiver = [Path(sys.executable).with_name("torch-model-archiver"), "--version", "1.0", "--export-path", tmp_path]
    archiver += [
        "--handler",
        ROOT / "handlers" / "text.py",
        "--extra-files",
        tiny_text,
        "--archive-format",
        "zip-store",
    ]
    subprocess.run(
        [*archiver, "--model-name", "stock", "--config-file", ROOT / "examples" / "model-config.yaml"], check=True
    )
    subprocess.run([*archiver, "--model-name", "no_yaml"], check=True)
    with torchserve(tmp_path) as server:
        assert server.register("stock.mar").status_code == 200, server.log
        assert server.predict("stock", json=BODY).json()["choices"][0]["text"] == expected
        assert server.register("no_yaml.mar").status_code == 500
        wait_for(lambda: "needs `continuousBatching: true`" in server.log)

    stock = tmp_path / "stock.mar"
    assert "torch-model-archiver's" in run_tsllm("inspect", stock).stdout
    assert "torch-model-archiver's format can be read" in (report := run_tsllm("doctor", stock).stdout)
    assert "damaged" not in report
    assert "continuousBatching: true" in run_tsllm("inspect", tmp_path / "no_yaml.mar").stderr
    with serving(tmp_path, stock, "--set", "max_num_seqs=2") as gateway:
        assert gateway.http.post("/predictions/stock", json=BODY).json()["choices"][0]["text"] == expected
