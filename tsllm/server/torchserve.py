"""One TorchServe in a private folder, with everything that it starts."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from tsllm.archive.reader import Archive
from tsllm.errors import TsllmError
from tsllm.server import log
from tsllm.server.config import ServerConfig

_LAUNCH = "from ts.model_server import start; start()"  # the `torchserve` command, wherever its script is
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback never goes through a proxy


class TorchServe:
    """Use as a context manager: leaving it ends the JVM and its workers, and removes the folder."""

    def __init__(self, archives: Sequence[Archive], config: ServerConfig, show: Callable[[str], None]) -> None:
        self.archives = archives
        self.config = config
        self._show = show
        self._messages: deque[str] = deque(maxlen=2000)  # from workers
        self._last_lines: deque[str] = deque(maxlen=15)
        self._worker_died = threading.Event()

    def __enter__(self) -> "TorchServe":
        self.config.check_ports()
        with contextlib.ExitStack() as cleanup:
            self.folder = Path(tempfile.mkdtemp(prefix="tsllm-"))
            cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._process = self._launch()
            cleanup.callback(self._stop)
            threading.Thread(target=self._read_log, daemon=True).start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def key(self, api: str) -> str:
        """The token for "inference" or "management"."""
        return str(json.loads((self.folder / "key_file.json").read_bytes())[api]["key"])

    def wait_until_ready(self) -> None:
        """Ready means a READY worker for each model; /ping answers long before. Each model's YAML limits the wait."""
        waiting = list(self.archives)
        while waiting := [archive for archive in waiting if not self._is_ready(archive)]:
            if self._worker_died.wait(0.1) or self._process.poll() is not None:
                raise TsllmError(f"The model did not load. {self._failure()}")

    def wait(self) -> None:
        self._process.wait()
        raise TsllmError("TorchServe stopped. Its last lines:\n" + "".join(self._last_lines))

    def _launch(self) -> subprocess.Popen[str]:
        store = self.folder / "store"
        store.mkdir()
        models = []
        for archive in self.archives:
            name = archive.name if archive.path.is_dir() else f"{archive.name}.mar"
            (store / name).symlink_to(archive.path.resolve())
            models.append(f"{archive.name}={name}")
        self.config.write(self.folder / "config.properties")
        arguments = ["--start", "--foreground", "--ncs", "--ts-config", "config.properties", "--model-store", "store"]
        # TMPDIR places the pid file, and TEMP the sockets and unpacked models. These variables would beat the config.
        overriding = ("TS_CONFIG_FILE", "TS_SERVICE_ENVELOPE", "TS_DISABLE_TOKEN_AUTHORIZATION")
        environment = {name: value for name, value in os.environ.items() if name not in overriding}
        return subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, *arguments, "--models", *models],
            cwd=self.folder,
            env=environment
            | {
                "TMPDIR": str(self.folder),
                "TEMP": str(self.folder),
                "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that one signal reaches the launcher, the JVM and the workers
        )

    def _stop(self) -> None:
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
        # There is nothing to save: TorchServe does not drain, and its folder is about to go.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and any(map(_is_alive, family)):
            time.sleep(0.02)

    def _read_log(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            self._last_lines.append(line)
            if (message := log.worker_message(line)) is not None:
                self._messages.append(message)
                if log.is_worth_showing(message):
                    self._show(message)
            elif "Retry worker" in line or "Failed to load model" in line:
                self._worker_died.set()

    def _is_ready(self, archive: Archive) -> bool:
        url = f"{self.config.url('management_address')}/models/{archive.name}"
        try:
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.key('management')}"})
            with _OPENER.open(request, timeout=10) as response:
                described: list[dict[str, Any]] = json.load(response)
        except (OSError, ValueError):  # not listening yet, or its keys are still being written
            return False
        return any(worker["status"] == "READY" for worker in described[0]["workers"])

    def _failure(self) -> str:
        time.sleep(0.5)  # the frontend notices before it has relayed the worker's last words
        return log.load_failure(list(self._messages)) or (
            "No exception was logged, so the worker may have been killed for lack of memory, or have passed its "
            "startup_timeout. TorchServe's last lines:\n" + "".join(self._last_lines)
        )


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
