"""Reference-counted KV blocks, and the prefix cache over them."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable

from tsllm.scheduling.sequence import Sequence

# The name of the prefix before a block, and the block's own tokens. Names are never reused, so
# equal keys mean equal tokens from the very start: there is no hash to collide.
Key = tuple[int, bytes]


class BlockPool:
    """A block is held by sequences, idle in the prefix cache, empty, or yet to be touched.

    Untouched memory costs nothing, so it is used only while at most `max_idle` blocks are idle.
    """

    def __init__(self, num_blocks: int, block_size: int, *, caching: bool = True, max_idle: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.caching = caching
        self._max_idle = num_blocks if max_idle is None else max_idle
        self._holders: list[int] = []  # for each block that was ever handed out
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # in eviction order
        self._cache: dict[Key, tuple[int, int]] = {}  # to the block, and the name of the prefix that it ends
        self._keys: dict[int, Key] = {}
        self._names = itertools.count(1)

    @property
    def num_touched(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_touched + len(self._empty) + len(self._idle)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence without blocks its cached prefix, if there is room for all of its tokens."""
        hits: list[tuple[int, int]] = []
        for index in range(sequence.logits_from // self.block_size):
            hit = self._cache.get(self._key(sequence, index, hits[-1][1] if hits else 0))
            if hit is None:
                break
            hits.append(hit)
        shared = sum(block not in self._idle for block, _ in hits)
        if self._blocks_for(len(sequence.tokens)) - shared > self.num_free:
            return False
        for block, name in hits:
            self._idle.pop(block, None)
            self._holders[block] += 1
            sequence.blocks.append(block)
            sequence.prefixes.append(name)
        sequence.num_computed_tokens = len(hits) * self.block_size
        return True

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Make room for the sequence's first `num_tokens`, or change nothing and return False."""
        missing = self._blocks_for(num_tokens) - len(sequence.blocks)
        if missing > 0:
            if missing > self.num_free:
                return False
            sequence.blocks.extend(self._take() for _ in range(missing))
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full, computed blocks to others."""
        if not self.caching:
            return
        for index in range(len(sequence.prefixes), sequence.num_computed_tokens // self.block_size):
            key = self._key(sequence, index, sequence.prefixes[-1] if index else 0)
            if key not in self._cache:
                self._cache[key] = sequence.blocks[index], next(self._names)
                self._keys[sequence.blocks[index]] = key
            sequence.prefixes.append(self._cache[key][1])

    def release(self, sequence: Sequence) -> None:
        # Last block first: a prefix's end is then evicted before its start, which more requests share.
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        del sequence.blocks[:], sequence.prefixes[:]
        sequence.num_computed_tokens = 0

    def clear_cache(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()
        self._cache.clear()
        self._keys.clear()

    def audit(self, sequences: Iterable[Sequence]) -> None:
        """Raise unless every block is in exactly one state, and held by exactly these sequences."""
        held = Counter(block for sequence in sequences for block in sequence.blocks)
        if self._holders != [held[block] for block in range(self.num_touched)]:
            raise AssertionError("reference counts differ from the sequences' block tables")
        if sorted([*held, *self._idle, *self._empty]) != list(range(self.num_touched)):
            raise AssertionError("a block is lost, or in two states")
        if self._keys != {block: key for key, (block, _) in self._cache.items()} or self._keys.keys() & self._empty:
            raise AssertionError("the prefix cache and its index differ")

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _key(self, sequence: Sequence, index: int, prefix: int) -> Key:
        return prefix, sequence.tokens[index * self.block_size : (index + 1) * self.block_size].tobytes()

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.num_touched < self.num_blocks and len(self._idle) <= self._max_idle:
            block = self.num_touched
            self._holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._cache[self._keys.pop(block)]
        self._holders[block] = 1
        return block
