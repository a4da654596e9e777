"""One rule: spend a token budget closing the gap between known and computed tokens, oldest sequence first.

Chunked prefill is a gap larger than the budget, a prefix hit a gap that starts smaller, preemption a
gap that opens again, and speculation a gap stretched by draft tokens. shares.py has the exceptions to "oldest first".
A step overshoots its budget rather than end inside a run of tokens that see each other.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from tsllm.scheduling import shares
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.prefix_tier import PrefixTier
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.scheduling.waiting import WaitingQueue


class Scheduler:
    """Decides which tokens each step computes."""

    def __init__(
        self,
        block_manager: BlockManager,
        *,
        max_sequences: int,
        max_tokens: int,
        max_logits: int,
        max_tokens_beside_streams: int | None = None,
    ) -> None:
        self.block_manager = block_manager
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.num_preemptions = 0
        self.tier: PrefixTier | None = None  # set it while there is no sequence
        self._held: Counter[object] = Counter()  # slots, by request
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._max_logits = max_logits
        # A step's length is the pause that running streams see while a prompt is read.
        self._max_tokens_beside_streams = max_tokens_beside_streams or max_tokens

    def take_full_steps(self) -> None:
        """For offline work, where nobody sees a stream pause, and longer steps read prompts faster."""
        self._max_tokens_beside_streams = self._max_tokens

    def add(self, sequence: Sequence) -> None:
        """The caller sees to it that the sequence, at its longest, fits the cache alone."""
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:  # or it was never added
            self._free_slot(sequence)
        self._release(sequence)

    def schedule(self) -> list[Span]:
        """Plan a step, and count its known tokens as computed.

        Their blocks enter the prefix cache at once. A runner writes all of a step's keys before it reads
        any, so requests that arrive together share their prefix from the step that computes it.
        """
        if self.block_manager.states:
            self.block_manager.states.start_step()
            for sequence in self._upcoming():
                self.block_manager.expect(sequence)
        if self.tier:
            self.tier.start_step(self._upcoming())
        self._share_slots()
        overtaken = self._let_overtake()
        spans: list[Span] = []
        streaming = overtaken or any(sequence.gap == 1 for sequence in self.running)
        tokens, logits = self._max_tokens_beside_streams if streaming else self._max_tokens, self._max_logits
        preemptions = self.num_preemptions
        while tokens > 0 and logits > 0:
            if len(spans) == len(self.running):
                # After a preemption, a newcomer would only be the next to go.
                is_closed = overtaken or self.num_preemptions > preemptions
                if is_closed or not self._admit(self._next_to_start()):
                    break
            sequence = self.running[len(spans)]
            share = max(1, tokens // 2) if sequence in overtaken else tokens  # half, so that it never starves
            span = self._plan(sequence, share, logits, len(self.running) - len(spans) - 1)
            if span is None:
                if not (self.tier and self.tier.give_way(stops_reads=True)):
                    self._preempt(self.running[-1])
                overtaken = [long for long in overtaken if long in self.running]
                continue
            spans.append(span)
            tokens -= len(span.tokens)
            logits -= span.num_logits
        return spans

    def finish_step(self, spans: list[Span]) -> None:
        """The runner has computed the step, so every cached block holds what it should."""
        if self.block_manager.states:
            self.block_manager.states.finish_step()
        if self.tier:
            for span in spans:
                self.tier.computed(span.sequence)

    def starved(self) -> Sequence | None:
        """After a step with no spans: the sequence that cannot start even alone, for the host has no memory left.

        If the sequences are only waiting for the second tier, it waits a moment for that.
        """
        sequence = None if self.running else self._next_to_start()
        if self._admit(sequence) or self.running or not self.waiting:
            return None
        if self.tier and not (sequence and self.tier.is_ready(sequence) and not self.tier.is_reading):
            self.tier.wait()
            return None
        return None if self._admit(sequence) else sequence

    def _next_to_start(self) -> Sequence | None:
        if not self.waiting:
            return None
        heads = itertools.islice(self.waiting.heads(), self._max_sequences + 1)  # one more than may hold a slot
        return shares.next_to_start(filter(self._is_ready, heads), self._held)

    def _is_ready(self, sequence: Sequence) -> bool:
        return not self.tier or self.tier.is_ready(sequence)

    def _upcoming(self) -> Iterator[Sequence]:
        return itertools.chain(itertools.islice(self.waiting, self._max_sequences), self._next_requests())

    def _next_requests(self) -> Iterator[Sequence]:
        """The first waiting sequence of as many requests as there are slots. A server has no more requests."""
        return itertools.islice(self.waiting.heads(), self._max_sequences)

    def _share_slots(self) -> None:
        """With every slot taken, free one for a request that has far fewer than another."""
        newcomer = self._next_to_start() if len(self.running) == self._max_sequences else None
        if newcomer and (giver := shares.slot_for(newcomer, self.running)):
            self._preempt(giver)
            self._admit(newcomer)

    def _let_overtake(self) -> list[Sequence]:
        """Start those that should not wait for a prompt of several steps. Return the prompts that are overtaken."""
        longs = [sequence for sequence in self.running if sequence.gap > self._max_tokens]
        while longs and sum(other.gap for other in self._overtaking(longs[-1])) < self._max_tokens_beside_streams // 2:
            hurried = (sequence for sequence in self._next_requests() if shares.overtakes(sequence, longs[-1]))
            if not self._admit(shares.next_to_start(filter(self._is_ready, hurried), self._held)):
                break
        return [long for long in longs if self._overtaking(long)]

    def _overtaking(self, long: Sequence) -> list[Sequence]:
        return [other for other in self.running[self.running.index(long) + 1 :] if shares.overtakes(other, long)]

    def _admit(self, sequence: Sequence | None) -> bool:
        if sequence is None or len(self.running) == self._max_sequences or not self._is_ready(sequence):
            return False
        if not self.block_manager.admit(sequence):
            return bool(self.tier and self.tier.give_way(stops_reads=False)) and self._admit(sequence)
        from_disk = self.tier.admitted(sequence) if self.tier else 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens, sequence.num_disk_tokens = sequence.num_computed_tokens, from_disk
        self.waiting.remove(sequence, ends_turn=True)
        self.running.append(sequence)
        self._held[sequence.request] += 1
        return True

    def _plan(self, sequence: Sequence, max_tokens: int, max_logits: int, behind: int) -> Span | None:
        start, known = self.block_manager.resume(sequence), len(sequence.tokens)
        # Most spans are one token that neither starts a block nor fills one.
        if (
            known == start + 1
            and known % self.block_manager.block_size > 1
            and not (sequence.draft or self.block_manager.states)
        ):
            sequence.num_computed_tokens = sequence.logits_from = known
            return Span(sequence, start, sequence.tokens[start:], 1)
        end = min(known, start + max_tokens, sequence.logits_from + max_logits)
        if sequence.whole_runs:
            end = next((run.stop for run in sequence.whole_runs if run.start < end < run.stop), end)
        if not self.block_manager.grow(sequence, end):
            return None
        tokens, num_logits = sequence.tokens[start:end], max(0, end - sequence.logits_from)
        if sequence.draft and end == known:
            # A draft token never takes a running sequence's place in the step, nor preempts one.
            draft = sequence.draft[: max(0, min(max_tokens - len(tokens), max_logits - num_logits) - behind)]
            if self.block_manager.grow(sequence, end + len(draft)):
                tokens += draft
                num_logits += len(draft)
        del sequence.draft[:]
        sequence.num_computed_tokens = end
        sequence.logits_from = max(sequence.logits_from, end)
        self.block_manager.publish(sequence)
        if self.block_manager.states:
            return Span(sequence, start, tokens, num_logits, *self.block_manager.states.plan(sequence))
        return Span(sequence, start, tokens, num_logits)

    def _preempt(self, sequence: Sequence) -> None:
        self._free_slot(sequence)
        self._release(sequence)
        self.waiting.add(sequence, first=True)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        if self.tier:
            self.tier.release(sequence)
        self.block_manager.release(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._held[sequence.request] -= 1
        if not self._held[sequence.request]:
            del self._held[sequence.request]
