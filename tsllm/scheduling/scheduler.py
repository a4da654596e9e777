"""One rule: spend a token budget closing the gap between known and computed tokens, oldest sequence first.

Chunked prefill is a gap larger than the budget, a prefix hit a gap that starts smaller, preemption a
gap that opens again, and speculation a gap stretched by guesses.
"""

import itertools
from collections import OrderedDict

from tsllm.scheduling.blocks import BlockPool
from tsllm.scheduling.sequence import Sequence, Span


class Scheduler:
    """Decides which tokens each step computes."""

    def __init__(
        self,
        pool: BlockPool,
        *,
        max_sequences: int,
        max_tokens: int,
        max_logits: int,
        max_tokens_beside_streams: int | None = None,
    ) -> None:
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.num_preemptions = 0
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._max_logits = max_logits
        # A step's length is the pause that running streams see while a prompt is read.
        self._max_tokens_beside_streams = max_tokens_beside_streams or max_tokens

    def add(self, sequence: Sequence) -> None:
        """The caller sees to it that the sequence, at its longest, fits the pool alone."""
        overtaken = list(itertools.takewhile(lambda s: s.priority > sequence.priority, reversed(self.waiting)))
        self.waiting[sequence] = None
        for other in reversed(overtaken):
            self.waiting.move_to_end(other)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:  # or it was never added
            self.running.remove(sequence)
        self.pool.release(sequence)

    def schedule(self) -> list[Span]:
        """Plan a step, and count its known tokens as computed.

        Their blocks enter the prefix cache at once. A runner writes all of a step's keys before it reads
        any, so requests that arrive together share their prefix from the step that computes it.
        """
        if self.pool.states:
            self.pool.states.start_step()
            for sequence in itertools.islice(self.waiting, self._max_sequences):
                self.pool.expect(sequence)
        spans: list[Span] = []
        streaming = any(len(s.tokens) - s.num_computed_tokens == 1 for s in self.running)
        tokens, logits = self._max_tokens_beside_streams if streaming else self._max_tokens, self._max_logits
        preemptions = self.num_preemptions
        while tokens and logits:
            # After a preemption, a newcomer would only be the next to go.
            if len(spans) == len(self.running) and (self.num_preemptions > preemptions or not self._admit()):
                break
            span = self._plan(self.running[len(spans)], tokens, logits, behind=len(self.running) - len(spans) - 1)
            if span is None:
                self._preempt_youngest()
                continue
            spans.append(span)
            tokens -= len(span.tokens)
            logits -= span.num_logits
        return spans

    def _admit(self) -> bool:
        sequence = next(iter(self.waiting), None)
        if sequence is None or len(self.running) == self._max_sequences or not self.pool.admit(sequence):
            return False
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _plan(self, sequence: Sequence, max_tokens: int, max_logits: int, behind: int) -> Span | None:
        start, known = self.pool.resume(sequence), len(sequence.tokens)
        end = min(known, start + max_tokens, sequence.logits_from + max_logits)
        if not self.pool.grow(sequence, end):
            return None
        tokens, num_logits = sequence.tokens[start:end], max(0, end - sequence.logits_from)
        if sequence.draft and end == known:
            # A guess never takes a running sequence's place in the step, nor preempts one.
            draft = sequence.draft[: max(0, min(max_tokens - len(tokens), max_logits - num_logits) - behind)]
            if self.pool.grow(sequence, end + len(draft)):
                tokens += draft
                num_logits += len(draft)
        del sequence.draft[:]
        sequence.num_computed_tokens = end
        sequence.logits_from = max(sequence.logits_from, end)
        self.pool.publish(sequence)
        if self.pool.states:
            return Span(sequence, start, tokens, num_logits, *self.pool.states.plan(sequence, self.pool.block_size))
        return Span(sequence, start, tokens, num_logits)

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self.pool.release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.num_preemptions += 1
