"""The kernels that real models launch, compiled for GPUs that are not here."""

import json
import os
import subprocess
import sys

import pytest

from support.compiling import TARGETS
from support.models import ROOT
from tsllm.runners.gpu import kernels

# Between them, these launch every kernel, on every format of weights and in its largest tiles.
CASES = ("Llama-3.1-8B:adapters", "Gemma-4-26B-A4B:int4", "Qwen3.5-35B-A3B:fp8")
MORE = (
    *(f"Llama-3.1-8B:{form}" for form in ("int8", "int4", "fp8")),
    *("Gemma-4-26B-A4B", "gpt-oss-20b", "gpt-oss-20b:int4", "Qwen3.5-35B-A3B", "GLM-4.5-Air", "LFM2-1.2B"),
)


def compiled(target, cases, cache):
    """In a process of its own, since this one may have the interpreter."""
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests", ROOT / "benchmarks")))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": path}
    command = [sys.executable, "-m", "support.compiling", target, *cases]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each for each in reports if each["spilled"] or each["shared"] > TARGETS[target][2]] == []
    return {each["kernel"] for each in reports}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_fits_the_shared_memory_and_spills_no_registers(target, tmp_path):
    sources = "".join(path.read_text() for path in ROOT.joinpath(*kernels.__name__.split(".")).glob("*.py"))
    names = {
        line[4:].partition("(")[0] for line in sources.splitlines() if line.startswith("def ") and "_kernel(" in line
    }
    assert compiled(target, CASES, tmp_path) == names - ({"to_fp8_kernel"} if target == "sm_80" else set())


@pytest.mark.large
@pytest.mark.parametrize("target", TARGETS)
def test_further_models(target, tmp_path):
    assert compiled(target, CASES + MORE, tmp_path)
