"""The workers' own metrics, by replica. A counter goes on from where the replica's last worker left it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from tsllm.protocols.worker_events import Figures, Sample

_Series = tuple[str, frozenset[tuple[str, str]]]


@dataclass
class _ReplicaFigures:
    current: tuple[Sample, ...] = ()  # of the worker that runs now
    earlier: dict[_Series, Sample] = field(default_factory=dict)  # the sums of those that have ended

    def totals(self) -> dict[_Series, Sample]:
        totals = dict(self.earlier)
        for sample in self.current:
            before = totals.get(series := (sample.name, frozenset(sample.labels.items())))
            totals[series] = replace(sample, value=sample.value + before.value) if before else sample
        return totals


class WorkerFigures:
    """The registry uses replicas' names again, so keeping those of a model's past replicas does not grow."""

    def __init__(self) -> None:
        self._replicas: dict[tuple[str, str], _ReplicaFigures] = {}  # by the names of the model and the replica

    def update(self, model: str, replica: str, figures: Figures) -> None:
        self._replicas.setdefault((model, replica), _ReplicaFigures()).current = figures.samples

    def end_worker(self, model: str, replica: str) -> None:
        """Its gauges fall to zero, and its counters stay."""
        if figures := self._replicas.get((model, replica)):
            totals = figures.totals().items()
            figures.earlier = {key: replace(each, value=0) if each.kind == "gauge" else each for key, each in totals}
            figures.current = ()

    def keep_only(self, models: Collection[str]) -> None:
        """A replica of a model that was removed stays while its worker finishes its requests."""
        self._replicas = {key: each for key, each in self._replicas.items() if key[0] in models or each.current}

    def live_gauges(self) -> Iterator[tuple[str, dict[str, float]]]:
        """For each worker that runs now, its model and its gauges by name."""
        for (model, _), figures in self._replicas.items():
            if figures.current:
                yield model, {sample.name: sample.value for sample in figures.current if sample.kind == "gauge"}

    def samples(self) -> Iterator[Sample]:
        for (model, replica), figures in self._replicas.items():
            for sample in figures.totals().values():
                yield replace(sample, labels=sample.labels | {"model_name": model, "replica": replica})
