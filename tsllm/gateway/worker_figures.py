"""The workers' own metrics, by replica. A counter goes on from where the replica's last worker left it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from tsllm.protocols.worker_events import Figures, Sample

_Series = tuple[str, frozenset[tuple[str, str]]]


@dataclass
class _ReplicaFigures:
    model: str
    current: tuple[Sample, ...] = ()  # of the worker that runs now
    earlier: dict[_Series, Sample] = field(default_factory=dict)  # the sums of those that have ended

    def totals(self) -> dict[_Series, Sample]:
        totals = dict(self.earlier)
        for sample in self.current:
            before = totals.get(series := (sample.name, frozenset(sample.labels.items())))
            totals[series] = replace(sample, value=sample.value + before.value) if before else sample
        return totals


class WorkerFigures:
    def __init__(self) -> None:
        self._replicas: dict[str, _ReplicaFigures] = {}

    def update(self, model: str, replica: str, figures: Figures) -> None:
        self._replicas.setdefault(replica, _ReplicaFigures(model)).current = figures.samples

    def end_worker(self, replica: str) -> None:
        """Its gauges fall to zero, and its counters stay."""
        if figures := self._replicas.get(replica):
            totals = figures.totals().items()
            figures.earlier = {key: replace(each, value=0) if each.kind == "gauge" else each for key, each in totals}
            figures.current = ()

    def keep_only(self, replicas: Collection[str]) -> None:
        """A replica that has been removed also stays while its worker finishes its requests."""
        self._replicas = {name: each for name, each in self._replicas.items() if name in replicas or each.current}

    def samples(self) -> Iterator[Sample]:
        for name, figures in self._replicas.items():
            for sample in figures.totals().values():
                yield replace(sample, labels=sample.labels | {"model_name": figures.model, "replica": name})
