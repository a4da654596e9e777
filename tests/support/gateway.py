"""`tsllm serve`, run as a user runs it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import psutil

from support.torchserve import free_port, wait_for, write_config

KEY, ADMIN_KEY = "s3cret-key", "the-admins-own-key"
ENDLESS = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True}  # for a model with room for it


class Gateway:
    was_killed = False

    def __init__(self, folder, process, port, ports):
        self.folder, self.process, self.port, self.url = folder, process, port, f"http://127.0.0.1:{port}"
        self.torchserve, self.management = (f"http://127.0.0.1:{each}" for each in ports[:2])
        headers, limits = {"Authorization": f"Bearer {KEY}"}, httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, limits=limits)

    @property
    def log(self):
        return (self.folder / "serve.log").read_text()

    def status(self, path):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(self.url + path, trust_env=False).status_code

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        """As when its host fails. `serving` then expects no orderly end."""
        self.was_killed = True
        for member in (psutil.Process(self.process.pid), *self.family()):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait(60)

    def metric(self, name, **labels):
        """Summed over the series that have these labels."""
        series = re.findall(rf"(?m)^tsllm_{name}\{{(.*)\}} (\S+)$", self.http.get("/metrics").text)
        assert series, name
        return sum(float(value) for found, value in series if all(f'{k}="{v}"' in found for k, v in labels.items()))

    def send(self, body, path="/v1/completions"):
        """A request whose reply nobody reads. Close the socket to hang up."""
        request = self.http.build_request("POST", path, json=body)
        head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in request.headers.items())
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(head.encode() + b"\r\n" + request.content)
        return connection


@contextlib.contextmanager
def serving(
    folder, *arguments, program=(sys.executable, "-m", "tsllm", "serve"), wait=True, seconds=180, **environment
):
    """Afterwards, checks that a signal ends it with status 0 and leaves nothing."""
    ports, port = write_config(folder / "ts.properties"), free_port()
    (temporary := folder / "tmp").mkdir()
    command = [*program, *map(str, arguments), "--ts-config", "ts.properties", "--port", str(port)]
    with (folder / "serve.log").open("w") as log:
        environment = os.environ | {"TMPDIR": str(temporary)} | environment
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=environment)
    gateway = Gateway(folder, process, port, ports)
    try:
        if wait:
            wait_for(lambda: gateway.status("/ready") == 200 and "Ready" in gateway.log, seconds)
        yield gateway
    finally:
        family = gateway.family() if process.poll() is None else []
        process.send_signal(signal.SIGINT)
        process.wait(60)
        gateway.http.close()
    if gateway.was_killed:
        return
    assert process.returncode == 0, gateway.log
    assert [member for member in family if member.is_running()] == []
    assert not list(temporary.glob("tsllm-*"))
