"""What a TorchServe log says of its workers, its requests, and the first thing that really went wrong."""

import contextlib
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from tsllm.protocols.worker_events import REPLACEMENT_NOTICE

_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{3}"
_START = re.compile(rf"(?={_TIME}\s+\[[A-Z]{{4,5}}\s*\])")
_RECORD = re.compile(rf"({_TIME}) \[([A-Z]+) ?\] (\S+) (\S+) -(?: (.*))?")
_MOST_RECORD_CHARACTERS = 4000
_WORKER = re.compile(r"W-(\d+)-(\S+)_[\d.]+(?:-std(?:out|err))?")
_STATE = re.compile(r"(W-\S+) State change \S+ -> WORKER_(\w+)")
_ACCESS = re.compile(r'\S+ "\w+ /(?:predictions|invocations|v[12]/models)\S* [^"]*" (\d{3}) ')
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception|Exit)|KeyboardInterrupt)(?:: (.*))?")
_JAVA_CAUSE = re.compile(r"(?:\w+\.)+\w*(?:Exception|Error): (.*?)(?= at \w+[.\w$]+\(|$)")
_LAST_WORDS = re.compile(r"Failed to load model |Load model \S+ \w+ OOM|Backend worker process died")
_OURS = ("SettingsError", "ModelError", "NativeError", "DeviceError", "TsllmError")
_NOISE = re.compile(
    r"Parse metrics failed|nvgpu|pynvml|Failed to parse metrics|Auto recovery|createdOn is not|sun\.reflect"
)
_STATES = {"STARTED": "loading", "MODEL_LOADED": "ready", "SCALED_DOWN": "scaled down"}

_FIXES = {
    "import": "Install the module beside TorchServe, or add it with --extra-files.",
    "exception": "Mend what the message names; `tsllm doctor ARCHIVE` finds most such causes without a server.",
    "memory": "Give it more memory, quantize the model, or lower kv_cache_memory_bytes; `tsllm doctor` shows the need.",
    "killed": "Look for 'oom' in dmesg or the pod's status. `tsllm doctor ARCHIVE` shows the memory that it needs.",
    "timeout": "Raise startup_timeout if it was loading. Otherwise look for a handler that blocks, or too few cores.",
    "stuck": "Give the handler's calls time limits, or set a longer response_timeout on its class.",
    "server": "Run `tsllm doctor` with the archive and --ts-config.",
}


class Record(NamedTuple):
    time: str
    level: str
    thread: str
    logger: str
    message: str


def records(text: str) -> Iterator[Record]:
    """A record starts at a time and a level, so line breaks may be lost or added."""
    for part in _START.split(text):
        if match := _RECORD.fullmatch(" ".join(part[:_MOST_RECORD_CHARACTERS].split())):
            yield Record(match[1], match[2], match[3], match[4], match[5] or "")


def worker_of(record: Record) -> str | None:
    """TorchServe's name for the worker that a record is about, such as W-9000-llm_1.0."""
    state = _STATE.match(record.message) if record.logger != "MODEL_LOG" else None
    name = state[1] if state else record.thread
    return name.removesuffix("-stdout").removesuffix("-stderr") if _WORKER.fullmatch(name) else None


def replica_of(worker: str) -> str:
    """The name that a worker's model is registered by."""
    return match[2] if (match := _WORKER.fullmatch(worker)) else worker


def is_state_change(record: Record, state: str) -> bool:
    return record.logger != "MODEL_LOG" and (match := _STATE.match(record.message)) is not None and match[2] == state


@dataclass
class LoggedWorker:
    model: str
    state: str = "starting"
    load_seconds: float | None = None
    stops: int = 0
    started: str | None = None


@dataclass
class Failure:
    kind: str  # a key of _FIXES
    time: str
    worker: str | None
    cause: str

    @property
    def fix(self) -> str:
        return _FIXES[self.kind]


@dataclass
class LogState:
    """The state of a server, as far as its log has been read."""

    workers: dict[str, LoggedWorker] = field(default_factory=dict)  # by TorchServe's name for each
    statuses: Counter[int] = field(default_factory=Counter)  # of inference requests
    noise: int = 0  # records that look alarming and are not
    num_records: int = 0
    failure: Failure | None = None
    _recent: deque[Record] = field(default_factory=lambda: deque(maxlen=64))
    _raised: dict[str, Failure] = field(default_factory=dict)  # by worker: the exception that it may be dying of
    _wrapping: set[str] = field(default_factory=set)  # workers whose next exception explains their last

    def read(self, record: Record) -> None:
        if record in self._recent:  # TorchServe writes many records twice
            return
        self._recent.append(record)
        self.num_records += 1
        message = record.message
        if _NOISE.search(message) and not _EXCEPTION.fullmatch(message):
            self.noise += 1
        elif record.logger == "MODEL_LOG":
            self._read_worker_output(record)
        elif record.logger == "ACCESS_LOG":
            self.statuses.update(int(match[1]) for match in [_ACCESS.match(message)] if match)
        elif state := _STATE.match(message):
            self._change_state(record, state[1], state[2])
        elif message.startswith("Load model failed"):  # after which a failed registration scales its worker down
            self._change_state(record, record.thread, "STOPPED")
        elif "did not respond in given time" in message or "Backend worker startup time out" in message:
            name = self._worker_name(record.thread)
            doing = "did not load" if name and self.workers[name].state != "ready" else "did not answer a call"
            self._fail(Failure("timeout", record.time, name, f"The worker {doing} within its time limit."))
        elif record.logger.endswith("ModelServer") and record.level in ("WARN", "ERROR"):
            causes = _JAVA_CAUSE.findall(message)
            if causes or message.startswith("Failed to"):
                opening = re.split(r" (?:\w+\.)+\w*(?:Exception|Error)", message)[0]
                self._fail(Failure("server", record.time, None, ": ".join([opening.rstrip(":."), *causes[-1:]])))

    def _worker_name(self, thread: str) -> str | None:
        if not (match := _WORKER.fullmatch(thread)):
            return None
        name = thread.removesuffix("-stdout").removesuffix("-stderr")
        self.workers.setdefault(name, LoggedWorker(match[2]))
        return name

    def _read_worker_output(self, record: Record) -> None:
        if not (name := self._worker_name(record.thread)):
            return
        worker, message = self.workers[name], record.message
        if message.startswith("[PID]"):
            self._raised.pop(name, None)
        elif _LAST_WORDS.match(message):  # the traceback that follows may be cut off
            if worker.state != "stopped":
                worker.state, worker.stops = "stopped", worker.stops + 1
            self._fail(self._raised.get(name) or Failure("exception", record.time, name, message))
        elif message.startswith(REPLACEMENT_NOTICE):
            self._fail(Failure("stuck", record.time, name, message))
        elif message.startswith("The above exception was the direct cause"):
            self._wrapping.add(name)
        elif message.startswith(("Request ", "Backend received")) and worker.state == "ready":
            self._raised.pop(name, None)  # it has lived through whatever it raised
        elif (match := _EXCEPTION.fullmatch(message)) and (name not in self._raised or name in self._wrapping):
            # TorchServe raises more of its own while it handles the first, and those mislead.
            self._wrapping.discard(name)
            cause = (match[2] or "") if match[1] in _OURS else message
            imports = match[1] in ("ImportError", "ModuleNotFoundError") or "cannot be imported" in cause
            memory = "MemoryError" in match[1] or "out of memory" in cause or "can't allocate memory" in cause
            raised = self._raised[name] = Failure(
                "import" if imports else "memory" if memory else "exception", record.time, name, cause
            )
            # The frontend may notice a death before it has relayed the last words.
            first_death = worker.state == "stopped" and worker.stops == 1
            if first_death and self.failure and self.failure.worker == name and self.failure.kind != "timeout":
                self.failure = raised

    def _change_state(self, record: Record, thread: str, state: str) -> None:
        if not (name := self._worker_name(thread)):
            return
        worker, before = self.workers[name], self.workers[name].state
        if before == "scaled down" or (before, state) == ("stopped", "SCALED_DOWN"):
            return
        worker.state = _STATES.get(state, "stopped")
        if worker.state == "loading":
            worker.started = record.time
        elif worker.state == "ready":
            self._raised.pop(name, None)
            if worker.started:
                with contextlib.suppress(ValueError):
                    start, end = (datetime.fromisoformat(time) for time in (worker.started, record.time))
                    worker.load_seconds = (end - start).total_seconds()
        elif worker.state == "stopped" and before != "stopped":
            worker.stops += 1
            silent = "The worker ended without an exception, so it was killed; most often that is for lack of memory."
            self._fail(self._raised.get(name) or Failure("killed", record.time, name, silent))

    def _fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
