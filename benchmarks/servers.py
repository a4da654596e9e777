"""Starts the servers that the benchmarks compare, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsllm.archive.builder import Build, Recipe, default_name
from tsllm.archive.reader import Archive
from tsllm.bench.client import Target
from tsllm.settings import Settings
from tsllm.torchserve.config import ServerConfig
from tsllm.torchserve.process import OPENER

# The settings that give each format of weights.
FORMATS: dict[str, dict[str, Any]] = {
    "unquantized": {},
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
_LOAD_SECONDS = 900


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def build(model: str, store: Path, **settings: Any) -> Archive:
    name = "-".join(["llm", *(default_name(str(value)) for value in settings.values() if value)])[:100]
    return Archive(Build(Recipe(model, name, store=store, zipped=False, settings=Settings.parse(settings))).write())


@contextlib.contextmanager
def tsllm_server(name: str, archive: Archive) -> Iterator[Target]:
    """Stock TorchServe with the shipped config and its default logging; only the ports differ."""
    config = ServerConfig.load(None).on_free_ports(always=True)
    inference, management = config.url("inference_address"), config.url("management_address")
    with tempfile.TemporaryDirectory() as folder:
        config.write(Path(folder, "config.properties"))
        command = [sys.executable, "-c", "from ts.model_server import start; start()", "--start", "--foreground"]
        command += ["--ncs", "--ts-config", "config.properties", "--model-store", str(archive.path.absolute().parent)]
        command += ["--models", f"{archive.name}={archive.path.name}"]
        environment = os.environ | {"TMPDIR": folder, "TEMP": folder}
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=quiet, stderr=quiet, start_new_session=True
        ) as process:
            try:
                key = _key_once_loaded(process, Path(folder, "key_file.json"), f"{management}/models/{archive.name}")
                yield Target(name, f"{inference}/predictions/{archive.name}/{archive.version}/v1", archive.name, key)
            finally:
                os.killpg(process.pid, signal.SIGKILL)  # its launcher passes no signal on


def _key_once_loaded(process: "subprocess.Popen[bytes]", key_file: Path, model_url: str) -> str:
    """TorchServe's /ping answers long before a model has loaded, so this waits for a READY worker."""
    deadline = time.monotonic() + _LOAD_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            keys = json.loads(key_file.read_text())
            request = urllib.request.Request(
                model_url, headers={"Authorization": f"Bearer {keys['management']['key']}"}
            )
            with OPENER.open(request, timeout=10) as response:
                if any(worker["status"] == "READY" for worker in json.load(response)[0]["workers"]):
                    return str(keys["inference"]["key"])
        time.sleep(0.1)
    raise SystemExit(f"Stock TorchServe did not load {model_url}")


@contextlib.contextmanager
def tsllm_serve(archive: Archive, *flags: str) -> Iterator[tuple[Target, int]]:
    """`tsllm serve`, and its process id."""
    port = free_port()
    command = [sys.executable, "-m", "tsllm", "serve", str(archive.path), "--port", str(port), *flags]
    with _running(command, f"http://127.0.0.1:{port}/ready") as pid:
        yield Target("gateway", f"http://127.0.0.1:{port}/v1", archive.name), pid


@contextlib.contextmanager
def llama_server(name: str, program: Path, gguf: Path, flags: list[str]) -> Iterator[Target]:
    port = free_port()
    command = [str(program.resolve()), "-m", str(gguf.resolve()), "--host", "127.0.0.1", "--port", str(port), *flags]
    # ik_llama.cpp writes a log to its working folder.
    with tempfile.TemporaryDirectory() as folder, _running(command, f"http://127.0.0.1:{port}/health", folder):
        yield Target(name, f"http://127.0.0.1:{port}/v1", "llm")


@contextlib.contextmanager
def _running(command: list[str], ready_url: str, folder: str | None = None) -> Iterator[int]:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not answers(ready_url):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed")
                time.sleep(0.1)
            yield process.pid
        finally:
            process.terminate()


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=10).close()
    except OSError:
        return False
    return True
