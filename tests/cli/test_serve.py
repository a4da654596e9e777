import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import zipfile

import httpx
import psutil
import pytest

from support.models import ROOT
from support.torchserve import python_without_tsllm, tsllm_command, write_config


@contextlib.contextmanager
def serving(program, folder, *arguments):
    """Yields what it printed up to being ready; then checks that Ctrl-C leaves nothing."""
    write_config(folder / "ts.properties")
    command = [*program, "serve", *arguments, "--ts-config", "ts.properties"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = ""
            while "Ctrl-C" not in output:
                output += (line := process.stdout.readline())
                assert line, output
            family = psutil.Process(process.pid).children(recursive=True)
            yield output
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
    assert process.returncode == 0
    assert len(family) == 3  # the launcher, the JVM and the worker
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert not os.path.lexists(re.search(r"logs are in (\S+)/logs", output)[1])


def run_printed_curl(output):
    return subprocess.check_output(re.search(r"curl .*", output)[0] + " -sS --fail", shell=True, text=True)


def test_serve_builds_guards_and_can_be_benchmarked(tiny_text, tmp_path):
    with serving([sys.executable, "-m", "tsllm"], tmp_path, tiny_text) as output:
        assert "Memory plan" in output
        assert run_printed_curl(output)
        url, key = re.search(r"http\S+/v1", output)[0], re.search(r"Bearer ([^']+)", output)[1]
        invocations = url.replace("predictions/tiny/1.0/v1", "invocations")  # as SageMaker calls its one model
        assert httpx.post(invocations, json={"inputs": "Hi"}, headers={"Authorization": f"Bearer {key}"}).json()[0]
        assert httpx.get(f"{url}/models").status_code == 400
        assert (
            "Cannot listen"
            in tsllm_command("serve", "model_store/tiny.mar", "--ts-config", "ts.properties", cwd=tmp_path).stderr
        )

        bench = "bench", f"a={url}", f"b={url}", "--workload", "single", "--workload", "chat"
        results = json.loads(tsllm_command(*bench, f"--api-key={key}", "--json", "--chart", tmp_path / "c.png").stdout)
        assert [(r["workload"], r["target"]) for r in results] == [(w, t) for w in ("single", "chat") for t in "ab"]
        assert all(r["output_tokens_per_s"] > 0 < r["time_to_first_token_ms"]["p99"] for r in results)
        assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
        assert "output tokens/s" in tsllm_command(*bench, f"--api-key={key}", "--no-stream").stdout
        assert "answered 400" in tsllm_command(*bench).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.png", "model_store", "ts.properties"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "kv_cache_memory_bytes=60TB"], "kv_cache_memory_bytes is 60000000000000"),
        (["--handler", "broken.py"], "cannot be imported: No module named 'absent'"),
    ],
)
def test_a_failed_load_shows_the_workers_own_error(tiny_text, tmp_path, options, message):
    (tmp_path / "broken.py").write_text("import absent\nclass Mine(absent.Base): pass\n")
    write_config(tmp_path / "ts.properties")
    result = tsllm_command("serve", tiny_text, "--ts-config", "ts.properties", *options, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]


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
    with serving([program], tmp_path, "model_store/tiny") as output:
        assert run_printed_curl(output)
