"""Builds check_kernels.cpp for the processors and checkers that this host can stand in for."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import ROOT
from tsllm.native import runtime
from tsllm.native.abi import NativeError
from tsllm.native.runtime import Runtime, instruction_sets

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def build(preset):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    folder = ROOT / "build" / f"checks-{preset}"
    subprocess.run(["cmake", "-S", ROOT, "--preset", preset], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "check_kernels"


def passing(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def test_every_instruction_set_here_under_address_sanitizer():
    program = build("asan")
    names = " ".join(instruction_sets()).replace("avx512_vnni", "amx_model avx512_vnni").split()
    assert passing(program) == [f"{name} ok" for name in names]


def test_the_pool_under_thread_sanitizer(tmp_path):
    parts = (ROOT / f"csrc/runtime/{name}.cpp" for name in ("pool", "placement", "system", "topology"))
    sources = ROOT / "tests/native/check_pool.cpp", *(f"-include{part}" for part in parts)  # one unit compiles sooner
    options = "-std=c++17", "-O1", "-fsanitize=thread", "-pthread", "-I", ROOT / "csrc"
    subprocess.run(["g++", *options, *sources, "-o", tmp_path / "check"], check=True)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    can_fix_addresses = subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0
    assert passing(*["setarch", "-R"] * can_fix_addresses, tmp_path / "check") == ["pool ok"]


@on_x86
@pytest.mark.skipif(not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")), reason="needs qemu")
def test_neon_under_qemu():
    program = build("neon")
    assert passing("qemu-aarch64", "-cpu", "neoverse-n1", program, "neon_dotprod") == ["neon_dotprod ok", "portable"]
    with_i8mm = passing("qemu-aarch64", "-cpu", "max,sve=off", program, "neon_i8mm")
    assert with_i8mm == ["neon_i8mm ok", "neon_dotprod", "portable"]
    assert passing("qemu-aarch64", "-cpu", "cortex-a72", program, "neon_dotprod") == ["portable"]


@on_x86
@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="needs libsimde-dev")
def test_what_this_processor_lacks_through_simde():
    lacking = [name for name in ("avx512_vnni", "avx512", "avx_vnni") if name not in instruction_sets()]
    if not lacking:
        pytest.skip("this processor runs them itself")
    program, lacking = build("simde"), ["amx_model"] * ("avx512_vnni" in lacking) + lacking
    assert [line for line in passing(program, *lacking) if " " in line] == [f"{name} ok" for name in lacking]


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu")
def test_a_processor_without_avx_runs_the_portable_kernels():
    script = (
        "from tsllm.native.runtime import Runtime, instruction_sets\n"
        "for weights in 'float16', 'bfloat16', 'int8', 'int4': Runtime().check_against_portable(weights, 'float16')\n"
        "print(*instruction_sets())"
    )
    assert passing("qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", script) == ["portable"]


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="only the portable kernels run here")
def test_kernels_that_fail_their_check_give_way_to_the_next(monkeypatch, caplog):
    def check(self, *formats):
        if self.instruction_set == instruction_sets()[0]:
            raise NativeError("they differ")

    monkeypatch.setattr(runtime.Runtime, "check_against_portable", check)
    assert Runtime.checked("auto", 1, {"int8"}, "float16").instruction_set == instruction_sets()[1]
    assert "they differ" in caplog.text
