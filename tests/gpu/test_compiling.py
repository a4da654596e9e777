"""The kernels that real models launch, compiled for GPUs that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.compiling import TARGETS
from support.models import ROOT
from tsllm.runners.gpu import kernels

# Between them, these launch every kernel, on every format of weights and in its largest tiles.
CASES = ("Llama-3.1-8B:adapters", "Gemma-4-26B-A4B:int4", "Qwen3.5-35B-A3B:fp8", "every option")
CASES += ("DeepSeek-V2-Lite:adapters", "Nemotron-3-Nano-30B-A3B", "Qwen3.8-Flash-Next:int4")
MORE = (
    *(f"Llama-3.1-8B:{form}" for form in ("int8", "int4", "fp8")),
    *("Gemma-4-26B-A4B", "gpt-oss-20b", "gpt-oss-20b:int4", "Qwen3.5-35B-A3B", "GLM-4.5-Air", "LFM2-1.2B"),
    *("DeepSeek-V3", "Phi-2", "Gemma-2-9B", "Kimi-K2:fp8", "Granite-4.0-H-350M"),
)


def compile_for(targets, cases, cache):
    """In a process of its own, since this one may have the interpreter."""
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests", ROOT / "benchmarks")))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": path}
    command = [sys.executable, "-m", "support.compiling", targets, *cases]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def kernels_that_fit(reports, target):
    own = [each for each in reports if each["target"] == target]
    assert [each for each in own if each["spilled"] or each["shared"] > TARGETS[target][2]] == []
    return {each["kernel"] for each in own}


def all_kernels():
    sources = "".join(path.read_text() for path in ROOT.joinpath(*kernels.__name__.split(".")).glob("*.py"))
    return set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))


@pytest.fixture(scope="module")
def reports():
    """NVIDIA's generations differ in their tensor cores, so the other kernels are compiled for one of them.

    Triton's cache is kept between runs, so only kernels that have changed are compiled again.
    """
    return compile_for("sm_90,sm_80:dot,gfx942", CASES, Path.home() / ".triton" / "tsllm-tests")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_kernel_fits_the_shared_memory_and_spills_no_registers(target, reports):
    assert kernels_that_fit(reports, target) == all_kernels()


def test_hopper_reads_prompts_with_wgmma_at_every_size_of_head(reports):
    """Only decoding tiles, which have 16 queries and wait for memory, are too small for it."""
    own = [each for each in reports if (each["target"], each["kernel"]) == ("sm_90", "attend_kernel")]
    products = {(each["sizes"]["SIZE"], *each["products"]) for each in own if each["sizes"]["QUERIES"] > 16}
    assert products == {(size, "wgmma") for size in (128, 192, 256, 512)}


def test_so_do_the_products_on_older_tensor_cores(reports):
    assert kernels_that_fit(reports, "sm_80") >= {"attend_kernel", "product_kernel", "shrink_kernel", "expand_kernel"}


@pytest.mark.large
@pytest.mark.parametrize("target", TARGETS)
def test_further_models(target, tmp_path):
    unused = {"to_fp8_kernel"} if target == "sm_80" else set()
    assert kernels_that_fit(compile_for(target, CASES + MORE, tmp_path), target) == all_kernels() - unused


@pytest.mark.large
def test_the_widest_heads_with_every_option_fit_the_shared_memory(tmp_path):
    """No published model has such a layer. On sm_89 it spills 8 bytes."""
    reports = compile_for(",".join(TARGETS), ["wide heads"], tmp_path)
    assert {each["target"] for each in reports} == set(TARGETS)
    assert [each for each in reports if each["shared"] > TARGETS[each["target"]][2]] == []
