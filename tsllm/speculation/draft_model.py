"""Guess a sequence's next tokens with a smaller model.

The draft samples with the request's own seed and options, so where the two models agree on the odds they agree on
the token too. The engine keeps a guess only if it is the very token that it would have chosen.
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

_TOKENS_PER_PASS = 8  # that the draft model reads, roughly, in the time that it takes to guess one


@dataclass(frozen=True)
class Guess:
    token: int
    confidence: float  # its probability, to the draft model


class Shadow(Sequence):
    """A generation as the draft model has read it."""

    def __init__(self, generation: SampledSequence) -> None:
        super().__init__(generation.tokens)
        self.generation = generation
        self.cache_salt = generation.cache_salt
        self.is_greedy = generation.params.temperature == 0
        self.reading_cost = 0.0  # of its prompt, in plain steps, which its guesses are yet to earn back
        self.has_read_prompt = False
        self.guesses: list[Guess] = []  # of this step; the last may not be worth checking
        self.chance = 1.0  # that all of them come true

    def catch_up(self) -> None:
        """Take over the generation's new tokens. A guess that came true is computed already, unless it was the last."""
        known, new = len(self.tokens), self.generation.tokens[len(self.tokens) :]
        if self.guesses and new:
            self.num_computed_tokens = known + min(self.num_true(), len(self.guesses) - 1, len(new) - 1)
        self.tokens += new
        self.logits_from = len(self.tokens) - 1
        self.guesses, self.chance = [], 1.0

    def num_true(self) -> int:
        pairs = zip(self.guesses, self.generation.tokens[len(self.tokens) :], strict=False)
        matches = [guess.token == token for guess, token in pairs]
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
        self._shadows: dict[SampledSequence, Shadow] = {}
        self._batch: list[SampledSequence] = []  # for which the policy knows a plain step's time
        self._lengths = 0  # of that batch, summed, before the step
        self._started = self._drafted = 0.0

    def propose(self, batch: Listed[SampledSequence], limits: dict[SampledSequence, int]) -> None:
        """Before a step in which the whole batch decodes, give those in `limits` up to so many guesses each."""
        self._started = self.clock()
        if list(batch) != self._batch:
            self._batch, self.policy.plain_seconds = list(batch), None
        self._lengths = sum(len(generation.tokens) for generation in batch)
        invested = sum(shadow.reading_cost for shadow in self._shadows.values())
        if self.policy.plain_seconds and self.policy.balance + invested >= 0:
            self._follow(limits)
            self._guess(limits, self.policy.plain_seconds)
        self._drafted = self.clock()

    def settle(self, checked: int) -> None:
        """After the step that followed `propose`, which checked so many guesses."""
        saved = (sum(len(generation.tokens) for generation in self._batch) - self._lengths) / len(self._batch) - 1
        self.policy.record_step(self.clock() - self._drafted, self._drafted - self._started, checked, max(0, saved))
        for shadow in self._shadows.values():
            if shadow.guesses:
                true, seen = shadow.num_true(), len(shadow.generation.tokens) - len(shadow.tokens)
                for index, guess in enumerate(shadow.guesses[: min(true + 1, seen)]):
                    self.policy.record_guess(guess.confidence, index < true, greedy=shadow.is_greedy)
                shadow.catch_up()

    def forget(self, generation: SampledSequence) -> None:
        if shadow := self._shadows.pop(generation, None):
            self.scheduler.remove(shadow)

    def _follow(self, limits: dict[SampledSequence, int]) -> None:
        for generation, shadow in list(self._shadows.items()):
            if generation in limits and self._can_read(generation, len(shadow.tokens), limits[generation]):
                shadow.catch_up()
            else:
                self.forget(generation)
        for generation, limit in limits.items():
            # A reply that has lasted so long is likely to last as long again, and so to repay the reading.
            cost = self.policy.pass_cost * generation.num_prompt_tokens / _TOKENS_PER_PASS
            is_due = self.policy.balance >= 0 and generation.num_output_tokens >= cost / 2
            if generation not in self._shadows and is_due and self._can_read(generation, 0, limit):
                self._shadows[generation] = Shadow(generation)
                self.scheduler.add(self._shadows[generation])

    def _can_read(self, generation: SampledSequence, start: int, guesses: int) -> bool:
        tokens = generation.tokens
        return len(tokens) + guesses <= self._max_length and max(tokens[start:], default=0) < self._vocab_size

    def _guess(self, limits: dict[SampledSequence, int], plain_seconds: float) -> None:
        """One pass reads what is new, or a part of a prompt. Each further one adds a guess."""
        spans = [span for span in self.scheduler.schedule() if span.tokens]
        while spans:
            started = self.clock()
            shadows = self._extend(spans)
            cost = (self.clock() - started) / plain_seconds
            if reading := [each for each in self._shadows.values() if each.blocks and not each.has_read_prompt]:
                for shadow in reading:
                    shadow.reading_cost += cost / len(reading)
                    shadow.has_read_prompt = not shadow.gap
            elif sum(len(span.tokens) for span in spans) <= _TOKENS_PER_PASS:
                self.policy.record_pass(cost)
            spans = []
            for shadow in shadows:
                count = len(shadow.guesses)
                if self.policy.is_worth_checking(shadow.chance):
                    shadow.generation.draft.append(shadow.guesses[-1].token)
                goes_on = count < limits[shadow.generation] and self.policy.is_worth_extending(shadow.chance)
                if goes_on and self.scheduler.pool.grow(shadow, len(shadow.tokens) + count):
                    spans.append(self._guessed_span(shadow))

    def _guessed_span(self, shadow: Shadow) -> Span:
        """Guesses never enter a recurrent state, so a model that has one computes them all again."""
        first = 0 if self.scheduler.pool.states else len(shadow.guesses) - 1
        tokens = array("i", [guess.token for guess in shadow.guesses[first:]])
        return Span(shadow, len(shadow.tokens) + first, tokens, 1, shadow.state.slot)

    def _extend(self, spans: list[Span]) -> list[Shadow]:
        """Run the spans, and add a guess to each shadow that gets logits. Returns those."""
        logits = self.runner.run(spans).logits[:, : self._vocab_size]
        shadows = [span.sequence for span in spans if span.num_logits and isinstance(span.sequence, Shadow)]
        rows = [self._row(row, shadow) for row, shadow in enumerate(shadows)]
        tokens, _ = self._sampler.choose(logits, rows, []) if rows else ((), {})
        extended = []
        for shadow, scores, token in zip(shadows, logits, tokens, strict=True):
            if token >= 0:
                weights = np.exp(scores - scores.max())
                shadow.guesses.append(guess := Guess(token, float(np.nan_to_num(weights[token] / weights.sum()))))
                shadow.chance *= self.policy.odds(guess.confidence, greedy=shadow.is_greedy)
                extended.append(shadow)
        return extended

    def _row(self, row: int, shadow: Shadow) -> SampleRow:
        history = shadow.tokens + array("i", [each.token for each in shadow.guesses])
        try:
            sample = sample_row(row, shadow.generation, history, self._target_vocab_size)
        except RequestError:  # no token may follow these guesses, which fails the request only if they come true
            return SampleRow(row, shadow.generation, history, np.full(self._vocab_size, -np.inf, np.float32))
        return sample if sample.bias is None else sample._replace(bias=sample.bias[: self._vocab_size])
