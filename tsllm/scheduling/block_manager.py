"""A sequence's place in each cache group, and the prefix cache over them all."""

from collections.abc import Iterable

from tsllm.scheduling.groups import CacheGroup, WindowGroup
from tsllm.scheduling.prefixes import Prefix
from tsllm.scheduling.sequence import Sequence
from tsllm.scheduling.states import StateGroup


class BlockManager:
    """The cache groups of a model. `num_blocks` and `max_idle` are of the layers that remember all positions."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        *,
        caching: bool = True,
        max_idle: int | None = None,
        windows: WindowGroup | None = None,
        states: StateGroup | None = None,
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.caching = caching
        self.full = CacheGroup(num_blocks, max_idle)
        self.windows = windows
        self.states = states
        self._groups = [group for group in (self.full, windows, states) if group]
        self._root = Prefix()

    @property
    def num_touched(self) -> int:
        return self.full.num_touched

    @property
    def num_free(self) -> int:
        return self.full.num_free

    @property
    def usage(self) -> float:
        """The share of the fullest group that sequences hold."""
        return max(1 - group.num_free / group.num_blocks for group in self._groups)

    def expect(self, sequence: Sequence) -> None:
        """Note where a waiting prompt parts from the others, so that whoever passes there first saves the state."""
        if not self.caching or sequence.prefixes:
            return
        if known := self._known_prefixes(sequence):
            known[-1].is_fork = True
        self._extend_path(sequence, sequence.logits_from // self.block_size)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence without blocks its cached prefix, if there is room for all of its tokens."""
        hit = self._resumable(sequence.prefixes or self._known_prefixes(sequence))
        position, total = len(hit) * self.block_size, self._blocks_for(len(sequence.tokens))
        blocks, last = [prefix.blocks[self.full] for prefix in hit], hit[-1] if hit else None
        if not self.full.has_room(blocks, total) or (self.states and not self.states.can_start(last)):
            return False
        if self.windows:
            behind = self._behind_window(position)
            seen = [prefix.blocks[self.windows] for prefix in hit[behind:]]
            if not self.windows.has_room(seen, min(total - behind, self.windows.most_held)):
                return False
            sequence.window_blocks.extend([-1] * behind + seen)
            for block in seen:
                self.windows.hold(block)
        sequence.blocks.extend(blocks)
        for block in blocks:
            self.full.hold(block)
        self._extend_path(sequence, len(hit))
        sequence.num_computed_tokens, sequence.num_published = position, len(hit)
        if self.states:
            self.states.start(sequence, last)
        return True

    def resume(self, sequence: Sequence) -> int:
        """Return where a running sequence's next span starts, and release what lies behind its window from there."""
        if self.states:  # guesses never enter a state, so those that came true are computed again
            sequence.num_computed_tokens = sequence.state.position
        if self.windows:
            table, end = sequence.window_blocks, self._behind_window(sequence.num_computed_tokens)
            first = end
            while first and table[first - 1] >= 0:
                first -= 1
            for index in range(first, end):
                self.windows.release(table[index])
                table[index] = -1
        return sequence.num_computed_tokens

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Make room for the sequence's first `num_tokens`, or change nothing and return False."""
        missing = self._blocks_for(num_tokens) - len(sequence.blocks)
        if missing <= 0:
            return True
        if not self.full.can_take(missing) or (self.windows and not self.windows.can_take(missing)):
            return False
        sequence.blocks.extend(self.full.take() for _ in range(missing))
        if self.windows:
            sequence.window_blocks.extend(self.windows.take() for _ in range(missing))
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full, computed blocks to others. One that ends in a stand-in waits for a step."""
        count = sequence.num_computed_tokens // self.block_size
        if not self.caching or count == sequence.num_published:
            return
        count -= sequence.tokens[count * self.block_size - 1] < 0
        self._extend_path(sequence, count)
        for index in range(sequence.num_published, count):
            self.full.cache(sequence.blocks[index], sequence.prefixes[index])
            if self.windows and sequence.window_blocks[index] >= 0:
                self.windows.cache(sequence.window_blocks[index], sequence.prefixes[index])
        sequence.num_published = count

    def release(self, sequence: Sequence) -> None:
        # Last block first: a prefix's end is then evicted before its start, which more requests share.
        for block in reversed(sequence.blocks):
            self.full.release(block)
        for block in reversed(sequence.window_blocks):
            if self.windows and block >= 0:
                self.windows.release(block)
        if self.states:
            self.states.finish(sequence)
        if sequence.prefixes:
            sequence.prefixes[-1].pins -= 1
            sequence.prefixes[-1].prune()
        del sequence.blocks[:], sequence.window_blocks[:], sequence.prefixes[:]
        sequence.num_computed_tokens = sequence.num_published = 0

    def clear_cache(self) -> None:
        for group in self._groups:
            group.clear_cache()

    def audit(self, sequences: Iterable[Sequence]) -> None:
        """Raise unless exactly these sequences hold blocks, and the tree has no node that nothing needs."""
        sequences = list(sequences)
        self.full.audit(block for sequence in sequences for block in sequence.blocks)
        if self.windows:
            self.windows.audit(block for sequence in sequences for block in sequence.window_blocks)
        if self.states:
            self.states.audit(self.states.held_by(sequences))
        ends = [sequence.prefixes[-1] for sequence in sequences if sequence.prefixes]
        nodes = list(self._root.children.values())
        for node in nodes:
            if node.pins != ends.count(node) or not (node.children or node.blocks or node.pins):
                raise AssertionError("the prefix tree has a node that should have been pruned")
            nodes += node.children.values()

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _behind_window(self, position: int) -> int:
        """How many blocks no query sees from this position on."""
        assert self.windows
        return max(0, position + 1 - self.windows.window) // self.block_size

    def _tokens(self, sequence: Sequence, index: int) -> bytes:
        """What names a block under the one before it: all that shapes its keys and values, and starts within it."""
        start, end = index * self.block_size, (index + 1) * self.block_size
        tokens = sequence.tokens[start:end].tobytes()
        if index and not sequence.mm_embeddings:
            return tokens
        mm_embeddings = [
            (embedding.start, embedding.key) for embedding in sequence.mm_embeddings if start <= embedding.start < end
        ]
        others = mm_embeddings if index else (sequence.cache_salt, sequence.adapter, mm_embeddings)
        return tokens + repr(others).encode() if others else tokens

    def _known_prefixes(self, sequence: Sequence) -> list[Prefix]:
        """The nodes that the tree has for the tokens that the sequence may skip."""
        path = [self._root]
        for index in range(sequence.logits_from // self.block_size):
            if not (child := path[-1].children.get(self._tokens(sequence, index))):
                break
            path.append(child)
        return path[1:]

    def _resumable(self, path: list[Prefix]) -> list[Prefix]:
        """The longest start of a path from whose end every group can go on."""
        longest = windowed = 0  # the latter counts the latest prefixes in a row that have their window block
        for depth, prefix in enumerate(path, 1):
            if self.full not in prefix.blocks:
                break
            windowed = windowed + 1 if self.windows in prefix.blocks else 0
            has_window = not self.windows or windowed >= depth - self._behind_window(depth * self.block_size)
            if has_window and (not self.states or self.states in prefix.blocks):
                longest = depth
        return path[:longest]

    def _extend_path(self, sequence: Sequence, count: int) -> None:
        path = sequence.prefixes
        if count <= len(path):
            return
        if path:
            path[-1].pins -= 1
        for index in range(len(path), count):
            path.append((path[-1] if path else self._root).child(self._tokens(sequence, index)))
        path[-1].pins += 1
