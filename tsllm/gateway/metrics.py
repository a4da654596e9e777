"""What only the gateway can count, in Prometheus's text format. A model's name needs no escaping there."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tsllm.gateway.control.backend import Model

RELOAD_FAULTS = ("bad_archive", "no_memory", "load_failed")
_WAITING = "tsllm_num_requests_waiting"
_FROM_ZERO = (200, 400, 429, 500, 502, 503)  # so that a rate sees the first of each


class GatewayMetrics:
    def __init__(self, names: Iterable[str]) -> None:
        self.responses = Counter({(name, status): 0 for name in names for status in _FROM_ZERO})
        self.reloads: Counter[tuple[str, str]] = Counter()  # by model, and "success" or a fault
        self.reload_faults: dict[str, str] = {}  # by model, of its last reload

    def added_to(self, workers: str, models: "Mapping[str, Model]") -> str:
        """`workers` is TorchServe's text. Requests that wait here are shown as those of a replica named "queue"."""
        queues = "".join(
            f'{_WAITING}{{model_name="{name}",replica="queue"}} {model.balancer.num_waiting}\n'
            for name, model in models.items()
        )
        text = re.sub(f"(?m)^# TYPE {_WAITING} .*\n", lambda line: line[0] + queues, workers)
        faults = {(name, fault): self.reload_faults.get(name) == fault for name in models for fault in RELOAD_FAULTS}
        ready = "".join(
            f'tsllm_ready{{model_name="{name}"}} {model.balancer.is_healthy:d}\n' for name, model in models.items()
        )
        return (
            f"{text}# TYPE tsllm_ready gauge\n{ready}"
            + _family("tsllm_http_responses_total", "counter", "status", self.responses.items())
            + _family("tsllm_reloads_total", "counter", "outcome", self.reloads.items())
            + _family("tsllm_reload_failed", "gauge", "reason", faults.items())
        )


def _family(name: str, kind: str, label: str, samples: Iterable[tuple[tuple[str, object], int]]) -> str:
    lines = (f'{name}{{model_name="{model}",{label}="{value}"}} {count:d}\n' for (model, value), count in samples)
    return f"# TYPE {name} {kind}\n{''.join(lines)}"
