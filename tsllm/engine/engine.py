"""The engine: it takes requests, and schedules, runs and samples one step at a time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from tsllm.engine.adapters import AdapterNumber, unloaded_error
from tsllm.engine.calls import BetweenSteps, call_now
from tsllm.engine.generation import Generation
from tsllm.engine.stats import Stats
from tsllm.errors import RequestError
from tsllm.runners.base import Runner
from tsllm.sampling.base import PromptRow, Sampler, SampleRow, sample_row
from tsllm.sampling.logprobs import Logprob
from tsllm.sampling.masks import prepare_masks
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Span
from tsllm.speculation import ngram
from tsllm.speculation.drafter import Drafter, Limits

_NO_TOKEN = "No token can be chosen: the options forbid them all, or the model's logits are not finite."


@dataclass
class StepRows:
    """What is to be done with one step's logits."""

    samples: list[SampleRow] = field(default_factory=list)
    scores: list[PromptRow] = field(default_factory=list)
    updated: dict[Generation, None] = field(default_factory=dict)  # the generations that get an update, in order


class Engine:
    """One thread owns it. Its requests have been validated by an InputProcessor."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        sampler: Sampler,
        max_draft_tokens: int = 0,
        drafter: Drafter | None = None,
    ) -> None:
        """`max_draft_tokens` turns speculation on. Without a `drafter`, every n-gram match is drafted."""
        self.runner = runner
        self.drafter = drafter
        self.scheduler = scheduler
        self.stats: Stats | None = None
        self.between_steps: BetweenSteps = call_now  # any thread may call this; an EngineThread replaces it
        self._retired: dict[int, Callable[[], None]] = {}  # unloaded adapters that still have requests
        self._sampler = sampler
        self._max_draft_tokens = max_draft_tokens

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, generation: Generation) -> None:
        if isinstance(adapter := generation.adapter, AdapterNumber) and not adapter.is_loaded:
            self.abort(generation, unloaded_error(adapter))
        else:
            self.scheduler.add(generation)

    def retire_adapter(self, adapter: AdapterNumber, release: Callable[[], None]) -> None:
        """Fail the adapter's requests that have not started, and call `release` once the others have ended."""
        own = [each for each in (*self.scheduler.running, *self.scheduler.waiting) if each.adapter == adapter]
        started = {each.request for each in own if each.num_cached_tokens is not None}
        for generation in cast(list[Generation], own):
            if generation.request not in started:
                self.abort(generation, unloaded_error(adapter))
        self._retired[adapter] = release
        self._release_if_unused(adapter)

    def abort(self, generation: Generation, error: RequestError | None = None) -> None:
        if generation.finish_reason is None:
            generation.finish("error" if error else "abort", error)
            self._remove(generation)
            if self.stats:
                self.stats.updated([generation])

    def abort_all(self, error: RequestError | None = None) -> None:
        """Start afresh. A step that broke off may have published blocks that it never filled."""
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            if cast(Generation, sequence).finish_reason is None:
                self.abort(cast(Generation, sequence), error)
            else:
                self._remove(cast(Generation, sequence))
        self.scheduler.block_manager.clear_cache()
        if self.drafter:
            self.drafter.clear_cache()

    def step(self) -> list[Generation]:
        """Run one step, and return the generations that have new updates. After an exception, call abort_all."""
        is_timed = bool(self._max_draft_tokens) and self._draft()
        spans = self.scheduler.schedule()
        if not spans:
            return self._fail_starved()
        if self.stats:
            self.stats.scheduled(cast(Generation, span.sequence) for span in spans)
        output = self.runner.run(spans)
        rows = self._rows(spans)
        self._emit(rows, *self._sampler.choose(output.logits, rows.samples, rows.scores))
        if self.drafter:
            self.drafter.follow(spans, output)
            if is_timed:
                self.drafter.settle(spans)
        self.scheduler.finish_step(spans)
        return self._close_step(rows)

    def _fail_starved(self) -> list[Generation]:
        if (generation := cast("Generation | None", self.scheduler.starved())) is None:
            return []
        message = f"Other programs have left no memory for the KV cache of {len(generation.tokens)} tokens."
        self.abort(generation, RequestError(message, status=503, code="out_of_memory"))
        return [generation]

    def _rows(self, spans: list[Span]) -> StepRows:
        rows, row = StepRows(), 0
        prepare_masks(cast(list[Generation], [s.sequence for s in spans if s.num_logits]), self.runner.vocab_size)
        for span in spans:
            generation: Generation = span.sequence  # type: ignore[assignment]
            first, row, before = row, row + span.num_logits, len(rows.samples)
            if generation.finish_reason:  # since the step was planned
                continue
            try:
                self._add_rows(span, generation, first, rows)
            except RequestError as error:
                del rows.samples[before:]
                generation.finish("error", error)
            if len(rows.samples) > before or generation.finish_reason or not (generation.max_tokens or generation.gap):
                rows.updated[generation] = None
        return rows

    def _settle(self, rows: StepRows, tokens: Sequence[int], logprobs: dict[int, Logprob]) -> list[Generation]:
        self._emit(rows, tokens, logprobs)
        return self._close_step(rows)

    def _emit(self, rows: StepRows, tokens: Sequence[int], logprobs: dict[int, Logprob]) -> None:
        """Give the generations what the sampler chose."""
        for score in rows.scores:
            cast(Generation, score.generation).prompt_logprobs.append(logprobs[score.row])
        drafted = accepted = 0
        for (row, sampled, history, _), token in zip(rows.samples, tokens, strict=True):
            generation: Generation = sampled  # type: ignore[assignment]
            is_draft = history is not generation.tokens
            drafted += is_draft
            # A draft's rows count only while each draft token before them was accepted.
            if generation.finish_reason is None and (not is_draft or history == generation.tokens):
                try:
                    if token < 0:
                        raise RequestError(_NO_TOKEN, status=500)
                    generation.emit(token, logprobs.get(row))
                except RequestError as error:
                    generation.finish("error", error)
                accepted += is_draft
        if drafted and self.stats:
            self.stats.draft_tokens += drafted
            self.stats.accepted_tokens += accepted

    def _close_step(self, rows: StepRows) -> list[Generation]:
        """Remove the generations that have ended, and return all that have updates."""
        updated = list(rows.updated)
        for generation in updated:
            if generation.max_tokens == 0 and generation.finish_reason is None:
                generation.finish("length")  # only now, when its prompt has been scored
            if generation.finish_reason:
                self._remove(generation)
        if self.stats:
            self.stats.updated(updated)
        return updated

    def _remove(self, generation: Generation) -> None:
        self.scheduler.remove(generation)
        if self.drafter:
            self.drafter.forget(generation)
        if generation.adapter in self._retired:
            self._release_if_unused(generation.adapter)

    def _release_if_unused(self, adapter: int) -> None:
        if not any(each.adapter == adapter for each in itertools.chain(self.scheduler.running, self.scheduler.waiting)):
            self.scheduler.block_manager.forget_adapter(adapter)
            self._retired.pop(adapter)()

    def _draft(self) -> bool:
        """Propose draft tokens, and return whether the drafter must hear how the step went.

        Extra rows are nearly free only while a step waits on memory, so the running sequences share a few.
        """
        if self.drafter and self.drafter.resting_steps:
            self.drafter.resting_steps -= 1
            return False
        running = cast(list[Generation], self.scheduler.running)
        share = (self._max_draft_tokens + 1) // max(1, len(running)) - 1
        limits: Limits = {}
        for generation in running if share > 0 else ():
            limit = min(share, generation.max_tokens - generation.num_output_tokens - 1)
            if limit > 0 and generation.num_output_tokens and not generation.constraint:
                limits[generation] = limit
        if not self.drafter:
            for sequence, limit in limits.items():
                sequence.draft = ngram.propose(sequence.tokens, limit)
        elif limits and not self.scheduler.waiting and all(generation.gap == 1 for generation in running):
            self.drafter.propose(running, limits)
            return True
        return False

    def _add_rows(self, span: Span, generation: Generation, row: int, rows: StepRows) -> None:
        tokens, end = generation.tokens, span.position + len(span.tokens)
        for predicted in range(end - span.num_logits + 1, end + 1):
            if predicted < len(tokens):
                rows.scores.append(PromptRow(row, generation, tokens[predicted]))
            elif generation.max_tokens:
                history = tokens
                if predicted > len(tokens):  # after draft tokens
                    history = tokens + span.tokens[len(tokens) - span.position : predicted - span.position]
                rows.samples.append(sample_row(row, generation, history, self.runner.vocab_size))
            row += 1
