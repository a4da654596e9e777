"""Draft tokens from a smaller model.

The draft samples with the request's own seed and options, so where the two models agree on the odds they agree on
the token too. The engine accepts a draft token only if it is the very token that it would have chosen.
"""

import time
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Listed
from dataclasses import dataclass

import numpy as np

from tsllm.errors import RequestError
from tsllm.runners.base import Runner
from tsllm.sampling.base import Sampler, SampleRow, sample_row
from tsllm.sampling.sequence import SampledSequence
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.speculation.draft_policy import DraftPolicy

_TOKENS_PER_PASS = 8  # that the draft model reads, roughly, in the time that it takes to draft one


@dataclass(frozen=True)
class DraftToken:
    token: int
    confidence: float  # its probability, to the draft model


class DraftSequence(Sequence):
    """A generation as the draft model has read it."""

    def __init__(self, generation: SampledSequence) -> None:
        super().__init__(generation.tokens)
        self.generation = generation
        self.cache_salt = generation.cache_salt
        self.is_greedy = generation.params.temperature == 0
        self.reading_cost = 0.0  # of its prompt, in plain steps, which its draft tokens are yet to earn back
        self.has_read_prompt = False
        self.drafts: list[DraftToken] = []  # of this step; the last may not be worth checking
        self.chance = 1.0  # that all of them are accepted

    def catch_up(self) -> None:
        """Take over the generation's new tokens. Accepted draft tokens are computed already, but for the last."""
        known, new = len(self.tokens), self.generation.tokens[len(self.tokens) :]
        if self.drafts and new:
            self.num_computed_tokens = known + min(self.num_accepted(), len(self.drafts) - 1, len(new) - 1)
        self.tokens += new
        self.logits_from = len(self.tokens) - 1
        self.drafts, self.chance = [], 1.0

    def num_accepted(self) -> int:
        pairs = zip(self.drafts, self.generation.tokens[len(self.tokens) :], strict=False)
        matches = [draft.token == token for draft, token in pairs]
        return [*matches, False].index(False)


class Drafter:
    """Runs a draft model, with a scheduler and caches of its own, while the policy finds that it pays."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        sampler: Sampler,
        *,
        target_vocab_size: int,
        max_length: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler, self.policy, self.clock = scheduler, DraftPolicy(), clock
        self.runner, self._sampler, self._max_length = runner, sampler, max_length
        self._target_vocab_size = target_vocab_size
        self._vocab_size = min(target_vocab_size, runner.vocab_size)  # either may be padded
        self._sequences: dict[SampledSequence, DraftSequence] = {}
        self._batch: list[SampledSequence] = []  # for which the policy knows a plain step's time
        self._lengths = 0  # of that batch, summed, before the step
        self._started = self._drafted = 0.0

    def propose(self, batch: Listed[SampledSequence], limits: dict[SampledSequence, int]) -> None:
        """Before a step in which the whole batch decodes, give those in `limits` up to so many draft tokens."""
        self._started = self.clock()
        if list(batch) != self._batch:
            self._batch, self.policy.plain_seconds = list(batch), None
        self._lengths = sum(len(generation.tokens) for generation in batch)
        invested = sum(sequence.reading_cost for sequence in self._sequences.values())
        if self.policy.plain_seconds and self.policy.balance + invested >= 0:
            self._follow(limits)
            self._draft(limits, self.policy.plain_seconds)
        self._drafted = self.clock()

    def settle(self, checked: int) -> None:
        """After the step that followed `propose`, which checked so many draft tokens."""
        saved = (sum(len(generation.tokens) for generation in self._batch) - self._lengths) / len(self._batch) - 1
        self.policy.record_step(self.clock() - self._drafted, self._drafted - self._started, checked, max(0, saved))
        for sequence in self._sequences.values():
            if sequence.drafts:
                accepted, seen = sequence.num_accepted(), len(sequence.generation.tokens) - len(sequence.tokens)
                for index, draft in enumerate(sequence.drafts[: min(accepted + 1, seen)]):
                    self.policy.record_token(draft.confidence, index < accepted, greedy=sequence.is_greedy)
                sequence.catch_up()

    def forget(self, generation: SampledSequence) -> None:
        if sequence := self._sequences.pop(generation, None):
            self.scheduler.remove(sequence)

    def _follow(self, limits: dict[SampledSequence, int]) -> None:
        for generation, sequence in list(self._sequences.items()):
            if generation in limits and self._can_read(generation, len(sequence.tokens), limits[generation]):
                sequence.catch_up()
            else:
                self.forget(generation)
        for generation, limit in limits.items():
            # A reply that has lasted so long is likely to last as long again, and so to repay the reading.
            cost = self.policy.pass_cost * generation.num_prompt_tokens / _TOKENS_PER_PASS
            is_due = self.policy.balance >= 0 and generation.num_output_tokens >= cost / 2
            if generation not in self._sequences and is_due and self._can_read(generation, 0, limit):
                self._sequences[generation] = DraftSequence(generation)
                self.scheduler.add(self._sequences[generation])

    def _can_read(self, generation: SampledSequence, start: int, count: int) -> bool:
        tokens = generation.tokens
        return len(tokens) + count <= self._max_length and max(tokens[start:], default=0) < self._vocab_size

    def _draft(self, limits: dict[SampledSequence, int], plain_seconds: float) -> None:
        """One pass reads what is new, or a part of a prompt. Each further one adds a draft token."""
        spans = [span for span in self.scheduler.schedule() if span.tokens]
        while spans:
            started = self.clock()
            sequences = self._extend(spans)
            cost = (self.clock() - started) / plain_seconds
            if reading := [each for each in self._sequences.values() if each.blocks and not each.has_read_prompt]:
                for sequence in reading:
                    sequence.reading_cost += cost / len(reading)
                    sequence.has_read_prompt = not sequence.gap
            elif sum(len(span.tokens) for span in spans) <= _TOKENS_PER_PASS:
                self.policy.record_pass(cost)
            spans = []
            for sequence in sequences:
                count = len(sequence.drafts)
                if self.policy.is_worth_checking(sequence.chance):
                    sequence.generation.draft.append(sequence.drafts[-1].token)
                goes_on = count < limits[sequence.generation] and self.policy.is_worth_extending(sequence.chance)
                if goes_on and self.scheduler.block_manager.grow(sequence, len(sequence.tokens) + count):
                    spans.append(self._draft_span(sequence))

    def _draft_span(self, sequence: DraftSequence) -> Span:
        """Draft tokens never enter a recurrent state, so a model that has one computes them all again."""
        first = 0 if self.scheduler.block_manager.states else len(sequence.drafts) - 1
        tokens = array("i", [draft.token for draft in sequence.drafts[first:]])
        return Span(sequence, len(sequence.tokens) + first, tokens, 1, sequence.state.slot)

    def _extend(self, spans: list[Span]) -> list[DraftSequence]:
        """Run the spans, and add a draft token to each sequence that gets logits. Returns those."""
        logits = self.runner.run(spans).logits[:, : self._vocab_size]
        sequences = [span.sequence for span in spans if span.num_logits and isinstance(span.sequence, DraftSequence)]
        rows = [self._row(row, sequence) for row, sequence in enumerate(sequences)]
        tokens, _ = self._sampler.choose(logits, rows, []) if rows else ((), {})
        extended = []
        for sequence, scores, token in zip(sequences, logits, tokens, strict=True):
            if token >= 0:
                weights = np.exp(scores - scores.max())
                sequence.drafts.append(draft := DraftToken(token, float(np.nan_to_num(weights[token] / weights.sum()))))
                sequence.chance *= self.policy.odds(draft.confidence, greedy=sequence.is_greedy)
                extended.append(sequence)
        return extended

    def _row(self, row: int, sequence: DraftSequence) -> SampleRow:
        history = sequence.tokens + array("i", [each.token for each in sequence.drafts])
        try:
            sample = sample_row(row, sequence.generation, history, self._target_vocab_size)
        except RequestError:  # no token may follow these drafts, which fails the request only if they are accepted
            return SampleRow(row, sequence.generation, history, np.full(self._vocab_size, -np.inf, np.float32))
        return sample if sample.bias is None else sample._replace(bias=sample.bias[: self._vocab_size])
