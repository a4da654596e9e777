"""One TorchServe in a private folder, with everything that it starts."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.request
import weakref
from collections import deque
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import psutil

from tsllm.archive.overrides import is_setting
from tsllm.errors import TsllmError
from tsllm.torchserve.config import ServerConfig, unescaped
from tsllm.torchserve.java import java_command
from tsllm.torchserve.locales import locale_for
from tsllm.torchserve.log import LogState, Record, records
from tsllm.torchserve.private_copy import withdraw_if_changed

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback never goes through a proxy
# These would beat the config, or are none of a model's business. Settings' variables are in the store's YAML already.
_WITHHELD = ("TS_CONFIG_FILE", "TS_SERVICE_ENVELOPE", "TS_DISABLE_TOKEN_AUTHORIZATION", "TSLLM_API_KEY")
_LONGEST_FOLDER_BYTES = 88
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Workers whose JVM has died then become this process's children, to end and to reap."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def torchserve_home() -> Path:
    """The folder that holds the package ts."""
    spec = find_spec("ts")
    if spec is None or spec.origin is None:
        raise TsllmError("TorchServe is not installed. Run `pip install torchserve==0.12.0`.")
    return Path(spec.origin).resolve().parents[1]


class TorchServe:
    """The JVM is this process's own child. Start it from the main thread, since it ends when its starter does.

    `folder`/store holds an archive's folder for each of `names`. Without `quiet`, TorchServe's own logging holds.
    """

    def __init__(
        self,
        folder: Path,
        names: list[str],
        config: ServerConfig,
        on_record: Callable[[Record], None] = lambda record: None,
        *,
        quiet: bool = True,
    ) -> None:
        self.folder, self.names, self.config = folder, names, config
        self.log_state = LogState()
        self._on_record = on_record
        self._last_lines: deque[str] = deque(maxlen=15)
        (folder / "key_file.json").unlink(missing_ok=True)
        for name in names:
            withdraw_if_changed(folder / "store" / name)
        config.write(folder / "config.properties")
        path = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"  # for torchrun
        language = locale_for([folder.resolve(), sys.executable, torchserve_home()])
        self._process = subprocess.Popen(
            self._command(quiet),
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name not in _WITHHELD and not is_setting(name)}
            | {"TEMP": str(folder), "PATH": path}
            | language,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that a terminal's Ctrl-C does not reach it
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0),
        )
        threading.Thread(target=self._read_log, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def key(self, api: str) -> str:
        """The token for "inference" or "management"."""
        return str(json.loads((self.folder / "key_file.json").read_bytes())[api]["key"])

    def has_loaded(self) -> bool:
        """Whether each model has a READY worker; /ping answers long before. Raises if one has failed."""
        if self.log_state.failure or not self.is_running:
            time.sleep(0.5)  # the frontend notices before it has relayed the worker's last words
            failure = self.log_state.failure
            if failure is None or failure.kind == "server":
                raise TsllmError(f"TorchServe did not start. Its last lines:\n{''.join(self._last_lines)}")
            fix = "" if failure.kind in ("exception", "import") else f" {failure.fix}"
            worker = self.log_state.workers.get(failure.worker or "")
            who = f"The worker of {worker.model}" if worker and len(self.names) > 1 else "The model"
            raise TsllmError(f"{who} did not load. {failure.cause}{fix}")
        return self.ready_names >= set(self.names) and self._call("inference", "GET", "ping")

    @property
    def ready_names(self) -> set[str]:
        return {worker.model for worker in list(self.log_state.workers.values()) if worker.state == "ready"}

    def reap_orphans(self) -> None:
        """For a process that has called `adopt_orphans`, and has no other children."""
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended and ended.si_pid != self._process.pid:
                os.waitpid(ended.si_pid, 0)

    def renew_worker(self, name: str) -> None:
        """In place of TorchServe's own retry, which `fill_store` turns off.

        That keeps what the dead worker left behind: a reply, which puts every later one out of step, or jobs
        that never end.
        """
        for orphan in psutil.Process().children():  # ranks outlive a torchrun that TorchServe has killed
            if orphan.pid != self._process.pid and self._owns(orphan):
                with contextlib.suppress(psutil.Error):
                    orphan.kill()
        withdraw_if_changed(self.folder / "store" / name)
        if not all(self._call("management", "PUT", f"models/{name}?min_worker={n}&max_worker={n}") for n in (0, 1)):
            self._process.kill()

    def worker_processes(self, name: str) -> list[psutil.Process]:
        """The processes of a name's worker, known by their socket, whose number is in the worker's name."""
        workers = list(self.log_state.workers.items())
        numbers = {key.split("-")[1] for key, worker in workers if worker.model == name and worker.state == "ready"}
        found = []
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children():
                if any(argument.rpartition(".ts.sock.")[2] in numbers for argument in child.cmdline()):
                    found += [child, *child.children(recursive=True)]
        return found

    def kill(self) -> None:
        """End the JVM at once. `stop` must still follow."""
        self._process.kill()

    def register(self, name: str) -> None:
        """Load one more folder of the store, and return when its worker is ready."""
        if not self._call(
            "management", "POST", f"models?url={name}&model_name={name}&initial_workers=1&synchronous=false"
        ):
            raise TsllmError("TorchServe refused to register it. --watch needs enable_model_api=true in its config.")
        while name not in self.ready_names:
            workers = {key: worker for key, worker in list(self.log_state.workers.items()) if worker.model == name}
            if not self.is_running or any(worker.stops for worker in workers.values()):
                time.sleep(0.5)  # for the worker's last words
                raise TsllmError(f"Its worker did not load ({self.log_state.last_words(next(iter(workers), ''))}).")
            time.sleep(0.05)

    def unregister(self, name: str) -> None:
        self._call("management", "DELETE", f"models/{name}")

    def stop(self) -> None:
        """There is nothing to save: TorchServe does not drain."""
        family = [process for process in psutil.Process().children(recursive=True) if self._owns(process)]
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.wait()
        deadline = time.monotonic() + 10
        while list(filter(_remains, family)) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in family:  # zombies that became ours only with their parent's end
            _remains(process)

    def _owns(self, process: psutil.Process) -> bool:
        """torchrun's ranks have sessions of their own, and the dead have no environment."""
        try:
            return os.getsid(process.pid) == self._process.pid or process.environ().get("TEMP") == str(self.folder)
        except (OSError, psutil.Error):
            return False

    def _command(self, quiet: bool) -> list[str]:
        """What the `torchserve` command would run, which would stand between us and the JVM."""
        home, properties = torchserve_home(), self.config.properties
        classes = [f"{home}/ts/frontend/*"]
        if plugins := unescaped(properties.get("plugins_path", "")):
            classes.append(plugins if "*" in plugins else f"{plugins}/*")
        options = [
            f"-Dmodel_server_home={home}",
            f"-Djava.io.tmpdir={self._short_folder()}",
            *properties.get("vmargs", "").split(),
        ]
        if quiet:  # by a relative name, since log4j gives meanings to the commas and escapes of a path
            shutil.copyfile(Path(__file__).with_name("log4j2.xml"), self.folder / "log4j2.xml")
            options.append("-Dlog4j.configurationFile=log4j2.xml")
        server = ["org.pytorch.serve.ModelServer", "--python", sys.executable, "-f", "config.properties", "-s", "store"]
        models = [f"{name}={name}" for name in self.names]
        return [java_command(), *options, "-cp", ":".join(classes), *server, "-ncs", "-m", *models]

    def _short_folder(self) -> str:
        """The workers' sockets go there, and a socket's path has 107 bytes at most."""
        if len(os.fsencode(self.folder)) <= _LONGEST_FOLDER_BYTES:
            return str(self.folder)
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._last_lines.append(line)
                if record := next(records(line), None):  # any other would be quoted text
                    self.log_state.read(record)
                    self._on_record(record)

    def _call(self, api: str, method: str, path: str) -> bool:
        try:
            url, headers = f"{self.config.url(f'{api}_address')}/{path}", {"Authorization": f"Bearer {self.key(api)}"}
            OPENER.open(urllib.request.Request(url, headers=headers, method=method), timeout=10).close()
        except (OSError, ValueError):  # such as when it is not listening yet, or its keys are still being written
            return False
        return True


def _remains(process: psutil.Process) -> bool:
    """Reaps it, if it is ours and has ended."""
    try:
        return os.waitpid(process.pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        try:
            return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False
