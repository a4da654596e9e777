"""Draft tokens from a smaller model."""

import math

from tsllm.runners.base import Runner
from tsllm.sampling.base import Sampler
from tsllm.sampling.sequence import SampledSequence
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.speculation.draft_policy import DraftPolicy
from tsllm.speculation.drafter import Draft, Drafter, DraftSampler, Limits

_TOKENS_PER_PASS = 8  # that the draft model reads, roughly, in the time that it takes to draft one


class DraftSequence(Sequence):
    """A generation as the draft model has read it."""

    def __init__(self, generation: SampledSequence) -> None:
        super().__init__(generation.tokens)
        self.generation = generation
        self.cache_salt = generation.cache_salt
        self.reading_cost = 0.0  # of its prompt, in plain steps, which its draft tokens are yet to earn back
        self.has_read_prompt = False
        self.proposed = Draft(generation, len(self.tokens))

    def catch_up(self) -> None:
        """Take over the generation's new tokens. Accepted draft tokens are computed already, but for the last."""
        known, new, proposed = len(self.tokens), self.generation.tokens[len(self.tokens) :], self.proposed
        if proposed.tokens and new:
            self.num_computed_tokens = known + min(sum(proposed.verdicts()), len(proposed.tokens) - 1, len(new) - 1)
        self.tokens += new
        self.logits_from = len(self.tokens) - 1
        self.proposed = Draft(self.generation, len(self.tokens))


class ModelDrafter(Drafter):
    """Runs a draft model, with a scheduler and caches of its own."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        sampler: Sampler,
        policy: DraftPolicy,
        *,
        target_vocab_size: int,
        max_length: int,
    ) -> None:
        super().__init__(policy)
        self.runner, self.scheduler, self._max_length = runner, scheduler, max_length
        self._sampler = DraftSampler(sampler, policy, target_vocab_size)
        self._vocab_size = min(target_vocab_size, runner.vocab_size)  # either may be padded
        self._sequences: dict[SampledSequence, DraftSequence] = {}

    def forget(self, generation: SampledSequence) -> None:
        super().forget(generation)
        self._drop(generation)

    def clear_cache(self) -> None:
        self.scheduler.block_manager.clear_cache()

    def _drop(self, generation: SampledSequence) -> None:
        if sequence := self._sequences.pop(generation, None):
            self.scheduler.remove(sequence)

    def _invested(self) -> float:
        return sum(sequence.reading_cost for sequence in self._sequences.values())

    def _learn(self) -> None:
        for sequence in self._sequences.values():
            if sequence.proposed.tokens:
                sequence.proposed.teach(self.policy)
                sequence.catch_up()

    def _catch_up(self, limits: Limits) -> None:
        for generation, sequence in list(self._sequences.items()):
            if generation in limits and self._can_read(generation, len(sequence.tokens), limits[generation]):
                sequence.catch_up()
            else:
                self._drop(generation)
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

    def _draft(self, limits: Limits, plain_seconds: float) -> float:
        """One pass reads what is new, or a part of a prompt. Each further one adds a draft token."""
        self._catch_up(limits)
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
                count, chance = len(sequence.proposed.tokens), sequence.proposed.chance
                goes_on = count < limits[sequence.generation] and self.policy.is_worth_extending(chance)
                if goes_on and self.scheduler.block_manager.grow(sequence, len(sequence.tokens) + count):
                    spans.append(self._draft_span(sequence))
        return math.inf  # a prompt may take any time

    def _draft_span(self, sequence: DraftSequence) -> Span:
        """Draft tokens never enter a recurrent state, so a model that has one computes them all again."""
        tokens = sequence.proposed.tokens
        first = 0 if self.scheduler.block_manager.states else len(tokens) - 1
        return Span(sequence, len(sequence.tokens) + first, tokens[first:], 1, sequence.state.slot)

    def _extend(self, spans: list[Span]) -> list[DraftSequence]:
        """Run the spans, and add a draft token to each sequence that gets logits. Returns those."""
        logits = self.runner.run(spans).logits[:, : self._vocab_size]
        sequences = [span.sequence for span in spans if span.num_logits and isinstance(span.sequence, DraftSequence)]
        extended = self._sampler.extend([sequence.proposed for sequence in sequences], logits)
        return [sequence for sequence, has_token in zip(sequences, extended, strict=True) if has_token]
