"""The slots of recurrent layers, and when a state is saved for others to resume from.

A state cannot be cut short as a KV cache can, and one is as large as a thousand tokens' keys and values or more.
So it is saved only where a later prompt is likely to pick up: where prompts have been seen to part, near the end of a
prompt, and near the end of a reply.
"""

from collections.abc import Iterator

from tsllm.scheduling.cache_groups import CacheGroup
from tsllm.scheduling.cache_specs import CacheSpec
from tsllm.scheduling.prefixes import Prefix
from tsllm.scheduling.sequence import Sequence, Store

# A template's last few tokens open the reply, and often differ in the next turn's prompt.
_PROMPT_MARGIN = 8
_LEAST_GAP = 32  # tokens: computing fewer again costs about what a save does


class StateGroup(CacheGroup):
    """A block here is one state of every recurrent layer. A running sequence has one of its own."""

    def __init__(self, spec: CacheSpec, num_blocks: int, block_size: int, max_idle: int | None = None) -> None:
        super().__init__(spec, num_blocks, block_size, max_idle)
        self._in_step: list[int] = []  # saved states that the step being planned reads or writes
        self._unwritten: set[int] = set()

    def start_step(self) -> None:
        for slot in self._in_step:
            self.release(slot)
        self._in_step.clear()
        self._unwritten.clear()

    def finish_step(self) -> None:
        self._unwritten.clear()

    def resumable(self, path: list[Prefix]) -> Iterator[bool]:
        return (self in prefix.blocks for prefix in path)

    def needed(self, depth: int) -> range:
        return range(max(0, depth - 1), depth)

    def num_held(self, depth: int, token_blocks: int) -> int:
        return len(self.needed(depth)) + 1

    def has_computed(self, prefix: Prefix) -> bool:
        """Whether a state is saved there, and not only promised by the step in progress."""
        return self in prefix.blocks and prefix.blocks[self] not in self._unwritten

    def can_admit(self, hit: list[Prefix], token_blocks: int) -> bool:
        return all(map(self.has_computed, hit[-1:])) and super().can_admit(hit, token_blocks)

    def admit(self, sequence: Sequence, hit: list[Prefix]) -> None:
        state = sequence.state
        if hit:
            state.source = hit[-1].blocks[self]
            self.hold(state.source)
            hit[-1].is_fork = True  # whoever saved it must now leave it in place
        state.slot = self.take()
        state.position = state.saved_position = sequence.num_computed_tokens
        state.num_offered = sequence.num_published
        state.prompt_end = state.prompt_end or len(sequence.tokens)

    def resume(self, sequence: Sequence) -> None:
        """Draft tokens never enter a state, so those that were accepted are computed again."""
        sequence.num_computed_tokens = sequence.state.position

    def plan(self, sequence: Sequence) -> tuple[int, tuple[Store, ...]]:
        """The slot that a span starts from, and its stores. The last of those comes before any draft."""
        state, end = sequence.state, sequence.num_computed_tokens
        start, source = state.position, state.slot if state.position else -1
        if state.source >= 0:
            source, state.source = state.source, -1
            self._in_step.append(source)
        stores = (*self._saves(sequence, start), Store(end - start, state.slot))
        state.position = end
        return source, stores

    def finish(self, sequence: Sequence) -> None:
        state = sequence.state
        for slot in (state.source, state.slot):
            if slot >= 0:
                self.release(slot)
        state.source = state.slot = -1
        state.latest = None

    def clear_cache(self) -> None:
        self.start_step()
        super().clear_cache()

    def held_by(self, sequences: list[Sequence]) -> list[int]:
        return [*self._in_step, *(slot for each in sequences for slot in (each.state.source, each.state.slot))]

    def _saves(self, sequence: Sequence, start: int) -> Iterator[Store]:
        state, block_size = sequence.state, self.block_size
        near_prompt_end = (state.prompt_end - _PROMPT_MARGIN) // block_size * block_size
        first, state.num_offered = state.num_offered, sequence.num_published
        for index in range(first, sequence.num_published):
            prefix, position = sequence.prefixes[index], (index + 1) * block_size
            in_reply = position > state.prompt_end and index + 1 == sequence.num_published
            due = position - state.saved_position >= _LEAST_GAP
            if not (prefix.is_fork or (due and (position == near_prompt_end or in_reply))):
                continue
            state.saved_position = position
            if self in prefix.blocks:
                continue
            if in_reply:  # where a reply will end is unknown, so each save replaces the last
                if (latest := state.latest) and not latest.is_fork and self in latest.blocks:
                    self.forget(latest.blocks[self])
                state.latest = prefix
            if self.can_take(1):
                slot = self.take()
                self.cache(slot, prefix)
                self._in_step.append(slot)
                self._unwritten.add(slot)
                yield Store(position - start, slot)
