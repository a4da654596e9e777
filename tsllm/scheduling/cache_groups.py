"""How sequences hold the blocks of a cache group. The block manager asks every group the same questions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from tsllm.scheduling.block_pool import BlockPool
from tsllm.scheduling.cache_specs import CacheSpec, SlidingWindowSpec
from tsllm.scheduling.prefixes import Prefix
from tsllm.scheduling.sequence import Sequence


class CacheGroup(BlockPool, ABC):
    """A `hit` is the path in the prefix tree that a sequence starts from, with a node for each cached block."""

    def __init__(self, spec: CacheSpec, num_blocks: int, block_size: int, max_idle: int | None = None) -> None:
        super().__init__(num_blocks, max_idle)
        self.name, self.block_bytes, self.block_size = spec.name, spec.block_bytes, block_size

    @abstractmethod
    def resumable(self, path: list[Prefix]) -> Iterator[bool]:
        """For each node of a path, whether a sequence could go on from its end. It may stop where none can follow."""

    @abstractmethod
    def needed(self, depth: int) -> range:
        """The nodes of a path whose blocks a sequence reads if it starts after the first `depth`."""

    @abstractmethod
    def num_held(self, depth: int, token_blocks: int) -> int:
        """The most blocks that a sequence holds if it starts there, and its tokens fill `token_blocks` blocks."""

    def can_admit(self, hit: list[Prefix], token_blocks: int) -> bool:
        """Whether there is room for a sequence whose tokens fill so many blocks."""
        cached = [hit[index].blocks[self] for index in self.needed(len(hit))]
        return self.has_room(cached, self.num_held(len(hit), token_blocks))

    @abstractmethod
    def admit(self, sequence: Sequence, hit: list[Prefix]) -> None: ...

    @abstractmethod
    def finish(self, sequence: Sequence) -> None:
        """Release all that the sequence holds."""

    @abstractmethod
    def held_by(self, sequences: list[Sequence]) -> Iterable[int]: ...


class PagedGroup(CacheGroup):
    """Layers that keep every position. A sequence has a table with a block for every `block_size` tokens."""

    def resumable(self, path: list[Prefix]) -> Iterator[bool]:
        for prefix in path:
            if self not in prefix.blocks:
                return
            yield True

    def needed(self, depth: int) -> range:
        return range(depth)

    def num_held(self, depth: int, token_blocks: int) -> int:
        return token_blocks

    def admit(self, sequence: Sequence, hit: list[Prefix]) -> None:
        table = sequence.block_tables[self.name]
        for prefix in hit:
            table.append(prefix.blocks[self])
            self.hold(table[-1])

    def resume(self, sequence: Sequence) -> None:
        """Before a running sequence's next span: release the blocks that it will not read again."""

    def grow(self, sequence: Sequence, count: int) -> None:
        """`can_take` must have allowed it."""
        sequence.block_tables[self.name].extend(self.take() for _ in range(count))

    def publish(self, sequence: Sequence, indices: range) -> None:
        table = sequence.block_tables[self.name]
        for index in indices:
            if table[index] >= 0:
                self.cache(table[index], sequence.prefixes[index])

    def finish(self, sequence: Sequence) -> None:
        # Last block first: a prefix's end is then evicted before its start, which more requests share.
        table = sequence.block_tables[self.name]
        for block in reversed(table):
            if block >= 0:
                self.release(block)
        del table[:]

    def held_by(self, sequences: list[Sequence]) -> Iterable[int]:
        return (block for sequence in sequences for block in sequence.block_tables[self.name])


class SlidingWindowGroup(PagedGroup):
    """Its tables go by position too, with -1 for the blocks that lie behind the window."""

    def __init__(self, spec: SlidingWindowSpec, num_blocks: int, block_size: int, max_idle: int | None = None) -> None:
        super().__init__(spec, num_blocks, block_size, max_idle)
        self.window, self.max_blocks = spec.window, spec.max_blocks

    def resumable(self, path: list[Prefix]) -> Iterator[bool]:
        cached = 0  # the latest nodes in a row that have their block
        for depth, prefix in enumerate(path, 1):
            cached = cached + 1 if self in prefix.blocks else 0
            yield cached >= depth - self._behind(depth * self.block_size)

    def needed(self, depth: int) -> range:
        return range(self._behind(depth * self.block_size), depth)

    def num_held(self, depth: int, token_blocks: int) -> int:
        return min(token_blocks - self._behind(depth * self.block_size), self.max_blocks)

    def admit(self, sequence: Sequence, hit: list[Prefix]) -> None:
        behind = self._behind(len(hit) * self.block_size)
        sequence.block_tables[self.name].extend([-1] * behind)
        super().admit(sequence, hit[behind:])

    def resume(self, sequence: Sequence) -> None:
        table, end = sequence.block_tables[self.name], self._behind(sequence.num_computed_tokens)
        first = end
        while first and table[first - 1] >= 0:
            first -= 1
        for index in range(first, end):
            self.release(table[index])
            table[index] = -1

    def _behind(self, position: int) -> int:
        """How many blocks no query sees from this position on."""
        return max(0, position + 1 - self.window) // self.block_size
