import re
import subprocess
import sys
import time
import zipfile

from support.gateway import KEY, serving
from support.models import ROOT
from support.torchserve import free_port, python_without_tsllm, tsllm_command, write_config


def run_printed_curl(gateway):
    command = re.search(r"curl .*", gateway.log)[0] + " -sS --fail"
    return subprocess.check_output(f"TSLLM_API_KEY={KEY}; {command}", shell=True, text=True)


def test_serve_builds_prints_what_to_try_and_outlasts_many_signals(tiny_text, tmp_path):
    """All its folders have awkward names, and the locale is not installed."""
    (tmp_path := tmp_path / "Zoë 模型 a\\u,%20").mkdir()
    (long := tmp_path / ("t" * 250)).mkdir()
    (venv := tmp_path.with_name("vénv 模型")).symlink_to(sys.prefix)
    program = venv / "bin/python", "-m", "tsllm", "serve"
    environment = {"TMPDIR": str(long), "HOME": str(tmp_path), "LANG": "zz_ZZ.UTF-8", "LC_ALL": ""}
    with serving(tmp_path, tiny_text, "--api-key", KEY, program=program, **environment) as gateway:
        assert "Memory plan" in gateway.log
        assert run_printed_curl(gateway)
        again = "serve", "model_store/tiny.mar", "--ts-config", "ts.properties", "--port", free_port()
        assert "Cannot listen" in tsllm_command(*again, cwd=tmp_path).stderr
        while gateway.process.poll() is None:
            gateway.process.terminate()
            time.sleep(0.01)
    long.rmdir()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model_store", "serve.log", "tmp", "ts.properties"]


def test_a_handler_that_cannot_be_imported_shows_its_own_error(tiny_text, tmp_path):
    """test_several.py has a worker that does not load."""
    (tmp_path / "broken.py").write_text("import absent\nclass Mine(absent.Base): pass\n")
    write_config(tmp_path / "ts.properties")
    options = "--ts-config", "ts.properties", "--port", free_port(), "--handler", "broken.py"
    result = tsllm_command("serve", tiny_text, *options, cwd=tmp_path)
    assert result.returncode == 1
    assert "cannot be imported: No module named 'absent'" in result.stderr.splitlines()[-1]


def test_without_java_the_message_installs_it(tiny_text, tmp_path):
    assert "apt-get install openjdk-17" in tsllm_command("serve", tiny_text, env={"PATH": str(tmp_path)}).stderr


def test_without_a_compiler_the_message_installs_it():
    result = subprocess.run(["make", "check-compiler", "CXX=absent"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert "apt-get install g++" in result.stderr


def test_a_wheel_works_outside_the_checkout(tiny_text, tmp_path):
    # By way of the source distribution, which must hold all that the wheel needs.
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], cwd=tmp_path, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"tsllm"}
    python, _ = python_without_tsllm(tmp_path / "env")
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "--no-index", wheel], check=True)
    program = python.with_name("tsllm")
    subprocess.run([program, "build", tiny_text, "--format", "dir", "--quantize", "int4"], cwd=tmp_path, check=True)
    with serving(tmp_path, "model_store/tiny", program=[program, "serve"]) as gateway:
        assert run_printed_curl(gateway)
        assert gateway.status("/") == 200
