"""What the gateway and a worker send each other over the worker's private socket, as one line of JSON each.

The worker sends its events, and the gateway sends commands. No HTTP client can reach that socket.
"""

import json
from dataclasses import dataclass
from typing import Any, get_args

from tsllm.protocols.worker_events import Event, Figures, Sample

# In a worker's folder.
SOCKET_FILE = "tsllm_worker.sock"
SPEC_FILE = "tsllm_worker.json"


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker needs to know before it loads. TorchServe itself knows the model by another name and handler."""

    replica: str
    manifest: dict[str, Any]  # TorchServe's, with the name that the model is served by
    handler: str
    is_ordinary: bool
    # For an ordinary archive. Ours have these among their settings.
    num_threads: int | None = None
    numa_node: int | None = None


@dataclass(frozen=True)
class Hello:
    """The first message of each of a worker's processes. With tensor parallelism there are several."""

    pid: int
    rank: int


@dataclass(frozen=True)
class Done:
    """The answer to a command. A worker answers its commands in order."""

    error: str | None = None
    status: int = 400  # of the error


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class LoadAdapter:
    name: str
    path: str


@dataclass(frozen=True)
class UnloadAdapter:
    name: str


@dataclass(frozen=True)
class SetThreads:
    count: int


@dataclass(frozen=True)
class FinishWrites:
    """The worker is about to be killed, and answers once its prefixes are on disk."""


Command = Ping | LoadAdapter | UnloadAdapter | SetThreads | FinishWrites
Message = Event | Command | Hello | Done

_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message], default=vars, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    if kind == Figures.__name__:
        return Figures(tuple(Sample(**sample) for sample in fields["samples"]))
    message: Message = _KINDS[kind](**fields)
    return message
