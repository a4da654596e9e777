"""What a worker tells the gateway about itself."""

from dataclasses import dataclass
from typing import Any, Literal

# Starts the reason of a Leaving. Under stock TorchServe that is a line of the log, which the doctor looks for.
REPLACEMENT_NOTICE = "This worker takes no more requests and will be replaced"


@dataclass(frozen=True)
class Loaded:
    """The worker takes requests from now on."""

    card: dict[str, Any]  # the model's entry in /v1/models
    pid: int = 0


@dataclass(frozen=True)
class Failed:
    """The worker did not load, or has died. No event follows."""

    reason: str


@dataclass(frozen=True)
class Leaving:
    """The worker wants no more requests. It finishes those that it has, and then ends."""

    reason: str


@dataclass(frozen=True)
class Notice:
    """Something for the operator's log, such as the memory plan or a fallback. It never has a user's text."""

    message: str


@dataclass(frozen=True)
class RequestFinished:
    """A request has ended in any way, also by its client hanging up."""

    request_id: str
    client: str  # the name of its API key
    model: str  # the model or adapter that served it
    seconds: float
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    finish_reason: str | None = None
    reply_id: str | None = None
    error: str | None = None  # a reason as in `reason_of`


@dataclass(frozen=True)
class Sample:
    """One value of a Prometheus metric. A histogram is its _bucket, _sum and _count samples."""

    family: str
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class Figures:
    """All of the worker's metrics. Counters count from its start."""

    samples: tuple[Sample, ...]


Event = Loaded | Failed | Leaving | Notice | RequestFinished | Figures
