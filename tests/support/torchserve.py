"""Stock TorchServe, started as the README starts it."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import httpx

from support.models import ROOT

PORTS = (8080, 8081, 8082, 7070, 7071)
# Each process of a run has a range of its own: a server may take seconds to bind the port that was found for it.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw") or os.getpid())
_UNUSED_PORTS = itertools.count(20_000 + _PROCESS % 6 * 2000)
ACTIVATED = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for torchrun


def wait_for(condition, seconds=90, interval=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(interval)
    return result


def free_port():
    """Never the same one twice, and below those that the kernel may give to others before a server has bound it."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(_UNUSED_PORTS))):
            return port


def write_config(path):
    """The shipped file, on ports that are free. Returns them in the order of PORTS."""
    ports = {str(port): free_port() for port in PORTS}
    path.write_text(re.sub("|".join(ports), lambda m: str(ports[m[0]]), (ROOT / "config.properties").read_text()))
    return list(ports.values())


def python_without_tsllm(folder):
    """A Python that has every package of this one but tsllm. Returns it and its site-packages."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_paths()["purelib"]).iterdir():
        if "tsllm" not in package.name and package.name != "__pycache__":
            (site / package.name).symlink_to(package)
    return folder / "bin" / "python", site


def tsllm_command(*arguments, **options):
    command = [Path(sys.executable).with_name("tsllm"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


class Server:
    def __init__(self, folder, ports):
        self.folder = folder
        self.url, self.management, self.metrics = (f"http://127.0.0.1:{port}" for port in ports[:3])
        self.port, self.grpc = ports[0], f"127.0.0.1:{ports[3]}"
        self.http = httpx.Client(timeout=120, trust_env=False)

    @property
    def log(self):
        return (self.folder / "output.log").read_text(errors="replace")

    def register(self, archive):
        return self.http.post(f"{self.management}/models", params={"url": archive, "initial_workers": 1})

    def worker_pid(self, name):
        (worker,) = self.http.get(f"{self.management}/models/{name}").json()[0]["workers"]
        return worker["pid"]

    def predict(self, name, **request):
        return self.http.put(f"{self.url}/predictions/{name}", **request)

    def base_url(self, name):
        return f"{self.url}/predictions/{name}/1.0/v1"

    def _answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(f"{self.management}/models") and self.http.get(f"{self.metrics}/metrics")


@contextlib.contextmanager
def torchserve(store, python=sys.executable, **environment):
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output.log").open("w") as log:
        server = Server(Path(name), write_config(Path(name) / "config.properties"))
        options = f"--start --foreground --ncs --ts-config config.properties --disable-token-auth --model-store {store}"
        process = subprocess.Popen(
            [python, "-c", "from ts.model_server import start; start()", *options.split()],
            cwd=name,
            env=os.environ | {"TMPDIR": name, "TEMP": name, "PATH": ACTIVATED} | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server.pid, server.store = process.pid, store
        try:
            wait_for(server._answers)
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            server.http.close()
