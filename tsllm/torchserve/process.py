"""One TorchServe JVM, in a private folder."""

import json
import os
import re
import shutil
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
from tsllm.torchserve import family
from tsllm.torchserve.config import ServerConfig, unescaped
from tsllm.torchserve.java import java_command
from tsllm.torchserve.locales import locale_for
from tsllm.torchserve.log import Record, records

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback never goes through a proxy
STORE = "store"  # in its folder
# Variables that would beat the config, and the gateway's secrets.
_WITHHELD = re.compile(
    r"TS_(CONFIG_FILE|SERVICE_ENVELOPE|DISABLE_TOKEN_AUTHORIZATION|ENABLE_MODEL_API)|LOG_LOCATION"
    r"|TSLLM_(API_KEY|ADMIN_KEY|TLS_KEY)(_FILE)?|OTEL_EXPORTER_OTLP_\w*HEADERS"
)
_LONGEST_FOLDER_BYTES = 88


def torchserve_home() -> Path:
    """The folder that holds the package ts."""
    spec = find_spec("ts")
    if spec is None or spec.origin is None:
        raise TsllmError("TorchServe is not installed. Run `pip install torchserve==0.12.0`.")
    return Path(spec.origin).resolve().parents[1]


def child_environment() -> dict[str, str]:
    """For whatever runs an archive's code. Settings' variables are left out, since a worker's YAML has their values."""
    return {name: value for name, value in os.environ.items() if not (_WITHHELD.fullmatch(name) or is_setting(name))}


class TorchServe:
    """Starts with no models. Make it on the main thread, since the JVM ends when the thread that started it does.

    `on_record` gets each record of the log, on a thread of its own.
    """

    def __init__(self, folder: Path, config: ServerConfig, on_record: Callable[[Record], None]) -> None:
        self.folder, self.config = folder, config
        self._on_record = on_record
        self._last_lines: deque[str] = deque(maxlen=15)
        (folder / "key_file.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "models", ignore_errors=True)  # an earlier JVM's links to its models
        (folder / STORE).mkdir(exist_ok=True)
        config.write(folder / "config.properties")
        shutil.copyfile(Path(__file__).with_name("log4j2.xml"), folder / "log4j2.xml")
        path = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"  # for torchrun
        language = locale_for([folder.resolve(), sys.executable, torchserve_home()])
        self._process = subprocess.Popen(
            self._command(),
            cwd=folder,
            env=child_environment() | {"TEMP": str(folder), "PATH": path} | language,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that a terminal's Ctrl-C does not reach it
            preexec_fn=family.die_with_parent,
        )
        self.pid = self._process.pid
        threading.Thread(target=self._read_log, name="tsllm-jvm-log", daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def last_lines(self) -> str:
        return "".join(self._last_lines.copy())

    def read_tokens(self) -> dict[str, str] | None:
        """The tokens for "inference" and "management", or None until the JVM has written them."""
        try:
            keys = json.loads((self.folder / "key_file.json").read_bytes())
            return {api: str(keys[api]["key"]) for api in ("inference", "management")}
        except (OSError, ValueError):
            return None

    def kill(self) -> None:
        """End the JVM at once. `stop` must still follow."""
        self._process.kill()

    def stop(self) -> None:
        """End the JVM and all that it has started. There is nothing to save: TorchServe does not drain."""
        others = {process for process in family.descendants(self._owns) if process.pid != self.pid}
        self._process.kill()
        self._process.wait()
        family.kill_all(others := others | family.descendants(self._owns))
        deadline = time.monotonic() + 10
        while family.any_remains(others) and time.monotonic() < deadline:
            time.sleep(0.02)
        family.any_remains(others)  # reaps those that became our children only when their parents ended

    def _owns(self, process: psutil.Process) -> bool:
        """torchrun's ranks have sessions of their own, and a dead process has no environment."""
        return os.getsid(process.pid) == self.pid or process.environ().get("TEMP") == str(self.folder)

    def _command(self) -> list[str]:
        """What the `torchserve` command would run, which would stand between us and the JVM."""
        home, properties = torchserve_home(), self.config.properties
        classes = [f"{home}/ts/frontend/*"]
        if plugins := unescaped(properties.get("plugins_path", "")):
            classes.append(plugins if "*" in plugins else f"{plugins}/*")
        options = [
            f"-Dmodel_server_home={home}",
            f"-Djava.io.tmpdir={self._short_folder()}",
            *properties.get("vmargs", "").split(),
            "-Dlog4j.configurationFile=log4j2.xml",  # relative, since log4j gives meanings to commas and escapes
        ]
        server = ["org.pytorch.serve.ModelServer", "--python", sys.executable, "-f", "config.properties", "-s", STORE]
        return [java_command(), *options, "-cp", ":".join(classes), *server, "-ncs"]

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
                if record := next(records(line), None):  # a second record in a line would be quoted text
                    self._on_record(record)
