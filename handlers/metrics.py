"""Publishes an engine's figures on TorchServe's metrics port.

It has a thread of its own, because the handler is not called once its last client has gone. Each update is
a line that the JVM must parse, so only what has changed is sent, and histograms less often than the rest.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator

from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_type_enum import MetricTypes

from tsllm.engine.engine import Engine
from tsllm.engine.stats import Stats
from tsllm.engine.thread import EngineThread
from tsllm.handlers.monitor import Monitor

_SECONDS = 0.25
_ROUNDS_PER_HISTOGRAM = 8
_STAGES = ("parse", "handler", "tokenize", "grammar", "fetch", "decode", "tower")

Sample = tuple[str, tuple[tuple[str, str], ...], float]  # the name, further labels, and the value


class Publisher:
    def __init__(self, engine: Engine, thread: EngineThread, monitor: Monitor, model_name: str, replica: str) -> None:
        self._scheduler, self._thread, self._monitor = engine.scheduler, thread, monitor
        self._stats = engine.stats = Stats()
        self._labels = ("model_name", model_name), ("replica", replica)
        self._sent: dict[object, float] = {}
        self._publish(histograms=True)  # so that every series starts at zero, also after a killed worker's
        threading.Thread(target=self._run, name="tsllm-metrics", daemon=True).start()

    def _run(self) -> None:
        for number in itertools.count():
            time.sleep(_SECONDS)
            self._publish(histograms=number % _ROUNDS_PER_HISTOGRAM == 0 or not self._scheduler.running)

    def _publish(self, *, histograms: bool) -> None:
        for sample in self._gauges():
            self._send(MetricTypes.GAUGE, *sample)
        for sample in (*self._counters(), *(self._histograms() if histograms else ())):
            self._send(MetricTypes.COUNTER, *sample)

    def _send(self, kind: MetricTypes, name: str, more: tuple[tuple[str, str], ...], value: float) -> None:
        value, before = round(value, 4), self._sent.get((name, more))  # the frontend cannot parse every float
        if value != before:
            self._sent[name, more] = value
            names, values = zip(*self._labels, *more, strict=True)
            amount = round(value - (before or 0), 4) if kind is MetricTypes.COUNTER else value
            CachingMetric(f"tsllm_{name}", "count", list(names), kind).add_or_update(amount, list(values))

    def _gauges(self) -> Iterator[Sample]:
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
        yield "kv_cache_usage_perc", (), scheduler.pool.usage * live

    def _counters(self) -> Iterator[Sample]:
        stats, caching = self._stats, self._scheduler.pool.caching
        yield "prompt_tokens_total", (), stats.prompt_tokens
        yield "generation_tokens_total", (), stats.generation_tokens
        yield "prefix_cache_queries_total", (), stats.prompt_tokens * caching
        yield "prefix_cache_hits_total", (), stats.cached_tokens
        yield "num_preemptions_total", (), self._scheduler.num_preemptions
        yield "spec_decode_num_draft_tokens_total", (), stats.draft_tokens
        yield "spec_decode_num_accepted_tokens_total", (), stats.accepted_tokens
        for reason, count in stats.finished.items():
            yield "request_success_total", (("finished_reason", reason),), count
        for cause, count in self._monitor.cancellations.items():
            yield "requests_cancelled_total", (("reason", cause),), count

    def _histograms(self) -> Iterator[Sample]:
        """TorchServe's own histograms end at 10 s. Counters with an `le` label are the same to Prometheus."""
        stats = self._stats
        for name, histogram in (
            ("time_to_first_token_seconds", stats.first_token),
            ("inter_token_latency_seconds", stats.between_tokens),
            ("request_queue_time_seconds", stats.queue_time),
            ("e2e_request_latency_seconds", stats.latency),
        ):
            totals = list(itertools.accumulate(list(histogram.counts)))
            # The widest first, so that a scrape in between never finds a bucket fuller than the next.
            for bound, total in reversed([*zip([*map(str, histogram.bounds), "+Inf"], totals, strict=True)]):
                yield f"{name}_bucket", (("le", bound),), total
            yield f"{name}_sum", (), histogram.sum
            yield f"{name}_count", (), totals[-1]
