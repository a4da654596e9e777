"""Draft tokens from a prediction head, wherever no n-gram match promises more."""

import numpy as np

from tsllm.runners.base import PredictionRunner, RunnerOutput
from tsllm.sampling.base import Sampler
from tsllm.sampling.sequence import SampledSequence
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.speculation.draft_policy import DraftPolicy
from tsllm.speculation.drafter import Draft, DraftSampler, Limits
from tsllm.speculation.ngram_drafter import NgramDrafter

_TRIAL_SHARE = 0.005  # of the time, for passes of a head that does not seem to pay


class HeadDrafter(NgramDrafter):
    """The head uses the model's block tables, so it shares the model's prefix cache and needs no scheduler.

    Its keys for a position are made of the next token too. So the last ones of a cached prefix are those of the request
    that computed it. Where another goes on differently from just there, only its draft tokens can be the worse for it.
    """

    def __init__(
        self,
        runner: PredictionRunner,
        block_manager: BlockManager,
        sampler: Sampler,
        policy: DraftPolicy,
        vocab_size: int,
    ) -> None:
        super().__init__(policy)
        self.runner, self._block_manager = runner, block_manager
        self._sampler = DraftSampler(sampler, policy, vocab_size)
        self._hidden_states: dict[Sequence, np.ndarray] = {}  # that gave the newest tokens, in the last step
        self._drafts: list[Draft] = []
        self._skipped = 0  # steps since the head last drafted

    def follow(self, spans: list[Span], output: RunnerOutput) -> None:
        """Keep the hidden states to draft from, and fill the head's cache as far as the model's is filled."""
        self._hidden_states, has_cache = {}, self.runner.has_cache
        own_spans, states, end_row = [], [], 0
        for span in spans:
            sequence, start, length = span.sequence, span.position, len(span.tokens)
            end_row += length if has_cache else span.num_logits
            count = min(length, sequence.num_computed_tokens - start)  # without rejected draft tokens
            last_row = end_row - 1 - (length - count)
            if span.num_logits and start + count == len(sequence.tokens) - 1:
                self._hidden_states[sequence] = output.hidden_states[last_row].copy()
            if has_cache:
                following = sequence.tokens[start + 1 : start + 1 + count]
                if len(following) < count:  # it ended without a token, but its blocks may be found again
                    following.append(sequence.tokens[-1])
                own_spans.append(Span(sequence, start, following, 0))
                states.append(output.hidden_states[last_row + 1 - count : last_row + 1])
        if own_spans:
            self.runner.run(own_spans, np.concatenate(states))

    def forget(self, generation: SampledSequence) -> None:
        super().forget(generation)
        self._hidden_states.pop(generation, None)

    def _rival_gain(self) -> float:
        return max(0.0, self.policy.gain(self.policy.usual_odds) - self.policy.pass_cost)

    def _draft(self, limits: Limits, plain_seconds: float) -> float:
        """Each pass adds a draft token."""
        most_cost, policy = super()._draft(limits, plain_seconds), self.policy
        self._drafts, self._skipped = [], self._skipped + 1
        if self._rival_gain() or self._skipped * _TRIAL_SHARE > policy.pass_cost + policy.row_cost:
            ready = (each for each in limits if each in self._hidden_states and not each.draft)
            self._drafts = [Draft(generation, len(generation.tokens)) for generation in ready]
        going = [(draft, self._hidden_states[draft.generation]) for draft in self._drafts]
        while going:
            started, drafts = self.clock(), [draft for draft, _ in going]
            logits, states = self.runner.run([*map(self._span, drafts)], np.stack([state for _, state in going]))
            results = zip(drafts, states, self._sampler.extend(drafts, logits), strict=True)
            going = [
                (draft, state) for draft, state, has_token in results if has_token and self._goes_on(draft, limits)
            ]
            policy.record_pass((self.clock() - started) / plain_seconds)
            most_cost, self._skipped = most_cost + 1, 0
        return most_cost

    def _goes_on(self, draft: Draft, limits: Limits) -> bool:
        return (
            len(draft.tokens) < limits[draft.generation]
            and self.policy.is_worth_extending(draft.chance)
            and self._block_manager.grow(draft.generation, self._span(draft).position + 1)
        )

    def _span(self, draft: Draft) -> Span:
        """A head without a cache stays at the model's last position."""
        position = draft.start - 2 + len(draft.tokens) * self.runner.has_cache
        return Span(draft.generation, position, (draft.tokens or draft.generation.tokens)[-1:], 1)

    def _learn(self) -> None:
        super()._learn()
        for draft in self._drafts:
            draft.teach(self.policy)
        self._drafts = []
