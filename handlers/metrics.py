"""Publishes an engine's figures, to the gateway or else on TorchServe's metrics port.

A thread of its own does that, because the handler is not called once its last client has gone.
"""

import itertools
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_type_enum import MetricTypes

from tsllm.disk_cache.tier import DiskTier
from tsllm.engine.engine import Engine
from tsllm.engine.stats import Stats
from tsllm.engine.thread import EngineThread
from tsllm.handlers.gateway_link import GatewayLink
from tsllm.handlers.monitor import Monitor
from tsllm.protocols.worker_events import Figures, Sample

_SECONDS = 0.25
_ROUNDS_PER_HISTOGRAM = 8
_STAGES = ("parse", "handler", "tokenize", "grammar", "fetch", "decode", "tower")

_Value = tuple[str, tuple[tuple[str, str], ...], float]  # the name, further labels, and the value


class EngineFigures:
    """Reads the figures, from any thread."""

    def __init__(self, engine: Engine, thread: EngineThread, monitor: Monitor, model_name: str, replica: str) -> None:
        self.labels = {"model_name": model_name, "replica": replica}
        self._scheduler, self._thread, self._monitor = engine.scheduler, thread, monitor
        self._stats = engine.stats = Stats()

    @property
    def is_idle(self) -> bool:
        return not self._scheduler.running

    def samples(self, *, histograms: bool = True) -> Iterator[Sample]:
        for name, more, value in self._gauges():
            yield Sample(f"tsllm_{name}", "gauge", f"tsllm_{name}", self.labels | dict(more), value)
        for name, more, value in self._counters():
            yield Sample(f"tsllm_{name}", "counter", f"tsllm_{name}", self.labels | dict(more), value)
        yield from self._histograms() if histograms else ()

    def _gauges(self) -> Iterator[_Value]:
        """A paused engine's requests have no clients, and go at the next call."""
        scheduler, live = self._scheduler, not self._thread.is_paused
        yield "num_requests_running", (), len(scheduler.running) * live
        scopes = self._monitor.scopes
        wanted = [scope for scope in scopes if not scope.is_cancelled]
        unscheduled = sum(not scope.generations and scope.stage != "client" for scope in wanted)
        yield "num_requests_waiting", (), len(scheduler.waiting) * live + unscheduled
        stages = Counter[str](scope.stage for scope in wanted)
        for stage in _STAGES:
            yield "num_requests_processing", (("stage", stage),), stages[stage]
        yield "num_abandoned_threads", (), len(scopes) - len(wanted)
        yield "worker_stuck", (), int(self._monitor.is_stuck)
        yield "kv_cache_usage_perc", (), scheduler.block_manager.usage * live
        yield "kv_cache_size_tokens", (), scheduler.block_manager.num_tokens
        yield "kv_cache_block_size_tokens", (), scheduler.block_manager.block_size

    def _counters(self) -> Iterator[_Value]:
        stats, caching = self._stats, self._scheduler.block_manager.caching
        yield "prompt_tokens_total", (), stats.prompt_tokens
        yield "generation_tokens_total", (), stats.generation_tokens
        yield "prefix_cache_queries_total", (), stats.prompt_tokens * caching
        yield "prefix_cache_hits_total", (), stats.cached_tokens
        if isinstance(tier := self._scheduler.tier, DiskTier):
            yield "external_prefix_cache_hits_total", (), stats.disk_tokens
            yield "prefix_cache_dir_read_bytes_total", (), tier.transfers.read_bytes
            yield "prefix_cache_dir_written_bytes_total", (), tier.transfers.written_bytes
            yield "prefix_cache_dir_errors_total", (), tier.transfers.num_errors
        yield "num_preemptions_total", (), self._scheduler.num_preemptions
        yield "spec_decode_num_draft_tokens_total", (), stats.draft_tokens
        yield "spec_decode_num_accepted_tokens_total", (), stats.accepted_tokens
        for reason, count in stats.finished.items():
            yield "request_success_total", (("finished_reason", reason),), count
        for cause, count in self._monitor.cancellations.items():
            yield "requests_cancelled_total", (("reason", cause),), count

    def _histograms(self) -> Iterator[Sample]:
        stats = self._stats
        for family, histogram in (
            ("tsllm_time_to_first_token_seconds", stats.first_token),
            ("tsllm_inter_token_latency_seconds", stats.between_tokens),
            ("tsllm_request_queue_time_seconds", stats.queue_time),
            ("tsllm_e2e_request_latency_seconds", stats.latency),
        ):
            totals = list(itertools.accumulate(list(histogram.counts)))
            for bound, total in zip([*map(str, histogram.bounds), "+Inf"], totals, strict=True):
                yield Sample(family, "histogram", f"{family}_bucket", self.labels | {"le": bound}, total)
            yield Sample(family, "histogram", f"{family}_count", self.labels, totals[-1])
            yield Sample(family, "histogram", f"{family}_sum", self.labels, histogram.sum)


def publish_to_gateway(figures: EngineFigures, gateway: GatewayLink) -> None:
    """All figures, whenever one has changed. A gateway that is behind gets the newest once it has caught up."""
    figures.labels["Hostname"] = socket.gethostname()  # as TorchServe adds it
    sent = Figures(())

    def publish(number: int) -> None:
        nonlocal sent
        if not gateway.has_backlog and (now := Figures(tuple(figures.samples()))) != sent:
            gateway.send(sent := now)

    _keep_publishing(publish)


def publish_to_torchserve(figures: EngineFigures) -> None:
    """Each update is a line that the JVM must parse, so only changes are sent, and histograms less often.

    TorchServe's own histograms end at 10 s. Ours go as counters with an `le` label, which is the same to Prometheus.
    """
    sent: dict[tuple[str, ...], float] = {}

    def publish(number: int) -> None:
        samples = list(figures.samples(histograms=number % _ROUNDS_PER_HISTOGRAM == 0 or figures.is_idle))
        # The widest bucket goes first, so that a scrape in between never finds a bucket fuller than the next.
        for sample in sorted(samples, key=lambda sample: -float(sample.labels.get("le", 0))):
            key, value = (sample.name, *sample.labels.values()), round(sample.value, 4)  # it cannot parse every float
            if value != (before := sent.get(key)):
                sent[key] = value
                kind = MetricTypes.GAUGE if sample.kind == "gauge" else MetricTypes.COUNTER
                amount = value if kind is MetricTypes.GAUGE else round(value - (before or 0), 4)
                metric = CachingMetric(sample.name, "count", list(sample.labels), kind)
                metric.add_or_update(amount, list(sample.labels.values()))

    _keep_publishing(publish)


def _keep_publishing(publish: Callable[[int], None]) -> None:
    """The first round is at once, so that every series starts at zero, also after a killed worker's."""

    def run() -> None:
        for number in itertools.count(1):
            time.sleep(_SECONDS)
            publish(number)

    publish(0)
    threading.Thread(target=run, name="tsllm-metrics", daemon=True).start()
