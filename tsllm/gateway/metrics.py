"""What /metrics shows: the gateway's own counts, the workers' figures, and the backend's metrics."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric, generate_latest

from tsllm.errors import RequestError
from tsllm.gateway.control.events import RELOAD_FAULTS, Reloaded, Stopped
from tsllm.gateway.control.registry import Registry
from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.worker import WorkerBackend
from tsllm.gateway.pod_metrics import pod_samples
from tsllm.gateway.request_record import RequestRecord
from tsllm.gateway.worker_figures import WorkerFigures
from tsllm.protocols.worker_events import Failed, Figures, RequestFinished, Sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BACKEND_SECONDS = 3.0  # well within the 10 s that Prometheus gives a scrape
_FROM_ZERO = (200, 400, 429, 500, 502, 503)  # so that a rate sees the first of each
_USAGE = ("requests", "prompt_tokens", "cached_tokens", "generation_tokens")

_Usage = Counter[tuple[str, str, str]]  # by model, key or adapter, and an entry of _USAGE


class GatewayMetrics:
    """Series are made at each scrape from what the registry has then, so those of a removed model go with it."""

    def __init__(self, registry: Registry, backend: WorkerBackend) -> None:
        self._registry, self._backend = registry, backend
        self._figures = WorkerFigures()
        self._responses: Counter[tuple[str, int]] = Counter()  # by model, which is "" if the request named none
        self._reloads: Counter[tuple[str, str]] = Counter()  # by model and outcome
        self._last_reloads: dict[str, str] = {}
        self._by_key: _Usage = Counter()
        self._by_adapter: _Usage = Counter()
        self._asking: asyncio.Task[str | None] | None = None
        self._rendering = asyncio.Lock()  # so that a flood of scrapes does not take every thread of the loop's pool

    def count_response(self, record: RequestRecord) -> None:
        self._responses[record.model or "", record.status] += 1

    def hear(self, replica: Replica | None, event: object) -> None:
        if replica and isinstance(event, RequestFinished):
            self._count_usage(replica.model, event)
        elif replica and isinstance(event, Figures):
            self._figures.update(replica.model, replica.name, event)
        else:
            if replica and isinstance(event, Failed | Stopped):
                self._figures.end_worker(replica.model, replica.name)
            elif isinstance(event, Reloaded):
                self._reloads[event.model, event.outcome] += 1
                self._last_reloads[event.model] = event.outcome
            self._forget_removed()  # also on a server that nobody scrapes

    async def render(self, may_see_key: Callable[[str], bool]) -> bytes:
        backend_text = await self._backend_text()
        async with self._rendering:
            self._forget_removed()
            up = _gauge("torchserve_up", backend_text is not None)
            samples = [*self._figures.samples(), *self._own_samples(may_see_key), up]
            samples += pod_samples(self._registry, self._figures)
            return await asyncio.to_thread(_joined, samples, backend_text or "")

    def render_pod(self) -> bytes:
        """Only the series that an endpoint picker reads. It asks many times a second, and this waits for nothing."""
        return generate_latest(_Families(pod_samples(self._registry, self._figures)))

    def _count_usage(self, model: str, event: RequestFinished) -> None:
        for what, count in zip(_USAGE, (1, event.prompt_tokens, event.cached_tokens, event.output_tokens), strict=True):
            if event.client:
                self._by_key[model, event.client, what] += count
            if event.model != model:
                self._by_adapter[model, event.model, what] += count

    def _adapters(self) -> set[tuple[str, str]]:
        return {(version.name, name) for version in self._registry.versions for name in version.adapters}

    def _forget_removed(self) -> None:
        models, adapters = {"", *self._registry.models}, self._adapters()
        self._figures.keep_only(models)
        self._responses = Counter({key: count for key, count in self._responses.items() if key[0] in models})
        self._reloads = Counter({key: count for key, count in self._reloads.items() if key[0] in models})
        self._last_reloads = {model: outcome for model, outcome in self._last_reloads.items() if model in models}
        self._by_key = Counter({key: count for key, count in self._by_key.items() if key[0] in models})
        self._by_adapter = Counter({key: count for key, count in self._by_adapter.items() if key[:2] in adapters})

    def _own_samples(self, may_see_key: Callable[[str], bool]) -> Iterator[Sample]:
        models = self._registry.models
        for name, model in models.items():
            yield _gauge("ready", model.default.is_ready, model_name=name)
            waiting = sum(version.num_waiting for version in model.versions.values())
            yield _gauge("num_requests_waiting", waiting, model_name=name, replica="queue")
            for fault in RELOAD_FAULTS:
                yield _gauge("reload_failed", self._last_reloads.get(name) == fault, model_name=name, reason=fault)
        responses = {(name, status): 0 for name in models for status in _FROM_ZERO} | self._responses
        for (name, status), count in responses.items():
            yield _counter("http_responses", count, model_name=name, status=str(status))
        for (name, outcome), count in self._reloads.items():
            yield _counter("reloads", count, model_name=name, outcome=outcome)
        for name, adapter in sorted(self._adapters()):
            for what in _USAGE:
                yield _counter(
                    f"adapter_{what}", self._by_adapter[name, adapter, what], model_name=name, adapter=adapter
                )
        for (name, key, what), count in self._by_key.items():
            if may_see_key(key):
                yield _counter(f"key_{what}", count, model_name=name, key=key)

    async def _backend_text(self) -> str | None:
        """None while the backend is down. Scrapes need no key, so those that overlap share one call."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask_backend())
        return await asyncio.shield(self._asking)

    async def _ask_backend(self) -> str | None:
        try:
            return await asyncio.wait_for(self._backend.metrics(), BACKEND_SECONDS)
        except (RequestError, TimeoutError):
            return None


def _gauge(name: str, value: float, **labels: str) -> Sample:
    return Sample(f"tsllm_{name}", "gauge", f"tsllm_{name}", labels, value)


def _counter(name: str, value: float, **labels: str) -> Sample:
    return Sample(f"tsllm_{name}_total", "counter", f"tsllm_{name}_total", labels, value)


class _Families:
    """A prometheus_client collector of fixed samples."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._families: dict[str, Metric] = {}
        for sample in samples:
            name = sample.family.removesuffix("_total") if sample.kind == "counter" else sample.family
            if name not in self._families:
                self._families[name] = Metric(
                    name, name.removeprefix("tsllm_").removeprefix("vllm:").replace("_", " "), sample.kind
                )
            self._families[name].add_sample(sample.name, sample.labels, sample.value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _joined(samples: list[Sample], backend_text: str) -> bytes:
    """The backend's text is not parsed: prometheus_client would rename each counter that does not end in _total."""
    return generate_latest(_Families(samples)) + backend_text.encode()
