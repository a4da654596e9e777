"""The pins install on every host that the README names. uv reads no settings of pip, so it sees PyPI's own torch."""

import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from support.models import ROOT

PINS = ROOT / "constraints.txt"
CLASSIFIERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
PYTHONS = [each.rpartition(" ")[2] for each in CLASSIFIERS if each.startswith("Programming Language :: Python :: 3.")]
HOSTS = [(python, machine) for python in PYTHONS for machine in ("x86_64", "aarch64")]


def resolve(pins, python, machine):
    """From wheels alone, since a user's host need not have Rust or Python's headers."""
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "requirements-dev.txt", "--all-extras", "--no-config"]
    command += ["--constraints", pins, "--only-binary", ":all:", "--no-annotate", "--no-header"]
    command += ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_31"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def versions(text):
    listed = (Requirement(line) for line in text.splitlines() if not line.startswith("#"))
    return {f"{each.name}{each.specifier}" for each in listed}


@pytest.fixture(scope="module")
def resolved():
    """All at once, since each mostly waits for the index."""
    with ThreadPoolExecutor(len(HOSTS)) as pool:
        return dict(zip(HOSTS, pool.map(lambda host: resolve(PINS, *host), HOSTS), strict=True))


@pytest.mark.parametrize(("python", "machine"), HOSTS)
def test_the_pins_resolve_and_leave_nothing_unpinned(python, machine, resolved):
    result = resolved[python, machine]
    assert result.returncode == 0, result.stderr
    chosen = versions(result.stdout)
    assert chosen - versions(PINS.read_text()) == set(), "Run `make constraints`."
    assert any(each.startswith("nvidia-") for each in chosen), "This is not PyPI's torch."


def test_a_triton_that_torch_does_not_take_is_noticed(tmp_path):
    (pins := tmp_path / "pins.txt").write_text("torch==2.13.0\ntriton==3.9.0\n")
    result = resolve(pins, PYTHONS[0], "x86_64")
    assert result.returncode != 0 and "depends on triton" in result.stderr
