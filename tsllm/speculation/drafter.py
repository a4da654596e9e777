"""What the engine asks of a source of draft tokens, and what the sources that run a model share.

They sample with the request's own seed and options, so where they agree with the model on the odds they agree on the
token too. The engine accepts a draft token only if it is the very token that it would have chosen.
"""

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tsllm.runners.base import RunnerOutput
from tsllm.sampling.base import Sampler, SampleRow, draft_row
from tsllm.sampling.sequence import SampledSequence
from tsllm.scheduling.sequence import Span
from tsllm.speculation.draft_policy import DraftPolicy

Limits = dict[SampledSequence, int]  # the most draft tokens that each may get

_NEGLIGIBLE = 12  # logits so far below the highest add next to nothing to a softmax's sum


class Drafter(ABC):
    """Times the engine's steps, and drafts while its policy finds that this saves time."""

    def __init__(self, policy: DraftPolicy) -> None:
        self.policy = policy
        self.clock: Callable[[], float] = time.perf_counter
        self.resting_steps = 0  # for which the engine need not ask it, and which the engine counts down
        self._batch: list[SampledSequence] = []  # for which the policy knows a plain step's time
        self._lengths = 0  # of that batch, summed, before the step
        self._drafted = self._draft_seconds = 0.0

    def propose(self, batch: Sequence[SampledSequence], limits: Limits) -> None:
        """Before a step in which the whole batch decodes, give those in `limits` their draft tokens."""
        started = self.clock()
        if batch != self._batch:
            self._batch = list(batch)
            self.policy.start_batch(len(batch))
        self._lengths = sum(len(generation.tokens) for generation in batch)
        plain = self.policy.plain_seconds
        most_seconds = plain * self._draft(limits, plain) if plain else 0.0
        self._drafted = self.clock()
        self._draft_seconds = min(self._drafted - started, most_seconds)

    def follow(self, spans: list[Span], output: RunnerOutput) -> None:  # noqa: B027 - few have a use for it
        """After every step, when the sequences have their new tokens and still hold their blocks."""

    def settle(self, spans: list[Span]) -> None:
        """After the step that followed `propose`."""
        size, seconds = len(self._batch), self.clock() - self._drafted
        saved = (sum(len(generation.tokens) for generation in self._batch) - self._lengths) / size - 1
        extra_rows = sum(len(span.tokens) - 1 for span in spans)
        self.policy.record_step(seconds, self._draft_seconds, extra_rows, max(0, saved))
        self._learn()
        self.resting_steps = self.policy.rest(self._invested())

    def forget(self, generation: SampledSequence) -> None:
        """The generation has ended."""
        if generation in self._batch:
            self._batch = []

    def clear_cache(self) -> None:  # noqa: B027 - few have one
        """A step broke off, and all generations have been forgotten."""

    @abstractmethod
    def _draft(self, limits: Limits, plain_seconds: float) -> float:
        """Returns the most plain steps that it can have cost. Any more time went to another process."""

    @abstractmethod
    def _learn(self) -> None:
        """Compare the drafts with the tokens that came."""

    def _invested(self) -> float:
        """Steps that were spent on the running sequences, and that their draft tokens may yet earn back."""
        return 0.0


@dataclass
class Draft:
    """The tokens that a model has proposed for a generation in one step. The last may not be worth checking."""

    generation: SampledSequence
    start: int  # the position of the first
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    confidences: list[float] = field(default_factory=list)  # their probabilities, to that model
    chance: float = 1.0  # that all of them are accepted

    def verdicts(self) -> Iterator[bool]:
        return verdicts(self.tokens, self.generation.tokens[self.start :])

    def teach(self, policy: DraftPolicy) -> None:
        for confidence, accepted in zip(self.confidences, self.verdicts(), strict=False):
            policy.record_token(confidence, accepted, greedy=is_greedy(self.generation))


class DraftSampler:
    """Adds tokens to drafts."""

    def __init__(self, sampler: Sampler, policy: DraftPolicy, target_vocab_size: int) -> None:
        self._sampler, self._policy, self._target_vocab_size = sampler, policy, target_vocab_size

    def extend(self, drafts: list[Draft], logits: np.ndarray) -> list[bool]:
        """Each draft has a row of logits, and gets a token if one can be chosen. Returns which did.

        A token that is worth checking goes to the generation too.
        """
        rows = [self._row(row, draft, logits.shape[1]) for row, draft in enumerate(drafts)]
        tokens, _ = self._sampler.choose(logits, rows, []) if rows else ((), {})
        for draft, scores, token in zip(drafts, logits, tokens, strict=True):
            if token >= 0:
                draft.tokens.append(token)
                draft.confidences.append(_probability(scores, token))
                draft.chance *= self._policy.odds(draft.confidences[-1], greedy=is_greedy(draft.generation))
                if self._policy.is_worth_checking(draft.chance):
                    draft.generation.draft.append(token)
        return [token >= 0 for token in tokens]

    def _row(self, row: int, draft: Draft, vocab_size: int) -> SampleRow:
        history = draft.generation.tokens + draft.tokens
        return draft_row(row, draft.generation, history, self._target_vocab_size, vocab_size)


def is_greedy(generation: SampledSequence) -> bool:
    return generation.params.temperature == 0


def verdicts(proposed: Sequence[int], chosen: Sequence[int]) -> Iterator[bool]:
    """Whether each proposed token was right, up to the first that was not, and as far as tokens have been chosen."""
    for one, other in zip(proposed, chosen, strict=False):
        yield one == other
        if one != other:
            return


def _probability(scores: np.ndarray, token: int) -> float:
    highest = scores.max()
    if not np.isfinite(highest):
        return 0.0
    return float(np.exp(scores[token] - highest) / np.exp(scores[scores >= highest - _NEGLIGIBLE] - highest).sum())
