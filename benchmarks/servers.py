"""Starts the servers that the benchmarks compare, on loopback."""

import contextlib
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench.client import Target
from tsllm.server.config import ServerConfig
from tsllm.server.torchserve import TorchServe
from tsllm.settings import Settings


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def build(model: str, store: Path, **settings: Any) -> Archive:
    name = "-".join(["llm", *map(str, filter(None, settings.values()))])
    return Archive(Build(Recipe(model, name, store=store, zipped=False, settings=Settings.parse(settings))).write())


@contextlib.contextmanager
def tsllm_server(name: str, archive: Archive) -> Iterator[tuple[Target, TorchServe]]:
    """Stock TorchServe with the shipped config and its default logging; only the ports differ."""
    ports = {f"{api}_address": f"http://127.0.0.1:{free_port()}" for api in ("inference", "management", "metrics")}
    ports |= {f"grpc_{api}_port": str(free_port()) for api in ("inference", "management")}
    config = ServerConfig(ServerConfig.load(None, None).properties | ports)
    with TorchServe([archive], config, lambda message: None) as server:
        server.wait_until_ready()
        url = f"{config.url('inference_address')}/predictions/{archive.name}/{archive.version}/v1"
        yield Target(name, url, archive.name, server.key("inference")), server


@contextlib.contextmanager
def llama_server(name: str, program: Path, gguf: Path, flags: list[str]) -> Iterator[Target]:
    port = free_port()
    command = [str(program), "-m", str(gguf), "--host", "127.0.0.1", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _answers(f"http://127.0.0.1:{port}/health"):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed")
                time.sleep(0.1)
            yield Target(name, f"http://127.0.0.1:{port}/v1", "llm")
        finally:
            process.kill()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=10).close()
    except OSError:
        return False
    return True
