"""The engine for a GPU: the host plans each step while the one before it runs.

    GPU   |  step 1  |s|        step 2         |s|        step 3
    host     plan 2     take 1, choose for 2, plan 3   take 2, ...

A step is planned with a stand-in for each token that is still being sampled, and the GPU fills those in. Its own
sampling is queued only once the host has taken those tokens, so grammars, penalties and seeds see the true history.
A request that stops costs one more row in one step, whose result is dropped.
"""

from dataclasses import dataclass
from typing import cast

from tsllm.engine.engine import Engine, StepRows
from tsllm.engine.generation import Generation
from tsllm.errors import RequestError
from tsllm.runners.base import QueuingRunner
from tsllm.sampling.base import PendingTokens, QueuingSampler
from tsllm.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class _Pending:
    rows: StepRows
    choice: PendingTokens
    ending: frozenset[Generation]  # those that are known to need no further step


class OverlappedEngine(Engine):
    """`step` starts one step, and returns the updates of the one before."""

    runner: QueuingRunner
    _sampler: QueuingSampler

    def __init__(self, runner: QueuingRunner, scheduler: Scheduler, sampler: QueuingSampler) -> None:
        super().__init__(runner, scheduler, sampler)
        self._pending: _Pending | None = None

    @property
    def busy(self) -> bool:
        return super().busy or self._pending is not None

    def abort(self, generation: Generation, error: RequestError | None = None) -> None:
        if self._pending and generation.finish_reason is None:
            self._pending.rows.updated.pop(generation, None)
        super().abort(generation, error)

    def abort_all(self, error: RequestError | None = None) -> None:
        for generation in list(self._pending.rows.updated) if self._pending else ():
            self.abort(generation, error)
        self._pending = None
        super().abort_all(error)

    def step(self) -> list[Generation]:
        pending = self._pending
        ending = pending.ending if pending else ()
        for index, sample in enumerate(pending.rows.samples if pending else ()):
            generation: Generation = sample.generation  # type: ignore[assignment]
            if generation.finish_reason is None and generation not in ending:
                generation.expect(index)
        spans = self.scheduler.schedule()
        if self.stats:
            self.stats.scheduled(cast("list[Generation]", [span.sequence for span in spans]))
        logits = self.runner.start(spans, pending.choice.tokens if pending else None).logits if spans else None

        updated = self._settle(pending.rows, *pending.choice.collect()) if pending else []
        self._pending = None
        if spans:
            rows = self._rows(spans)
            choice = self._sampler.start(logits, rows.samples, rows.scores)
            last = [
                g for g in rows.updated if len(g.tokens) + 1 - g.num_prompt_tokens >= g.max_tokens or g.finish_reason
            ]
            self._pending = _Pending(rows, choice, frozenset(last))
            for generation in last:  # the GPU's queue keeps order, so their blocks may be given out at once
                self.scheduler.remove(generation)
        return updated
