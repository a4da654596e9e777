"""The reference-counted blocks of one cache group."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tsllm.scheduling.prefixes import Prefix

_MOST_PASSED = 1024  # idle blocks, in the search for one that can go without loss


@dataclass(slots=True)
class DiskCopy:
    """How far a block's contents are on their way to disk. The writer's thread shares it."""

    is_queued: bool = False
    is_written: bool = False
    is_stale: bool = False  # the block has been taken for other contents, so whatever was read of it must be dropped


class BlockPool:
    """Each block is held by sequences, idle in the prefix cache, empty, or yet to be touched.

    Untouched memory costs nothing, so it is used only while at most `max_idle` blocks are idle.
    """

    def __init__(self, num_blocks: int, max_idle: int | None = None) -> None:
        self.num_blocks = num_blocks
        # On a CPU, other workers want the same memory: only reserved blocks may be touched (loading/reservation.py).
        self.num_reserved = num_blocks
        self.reserve: Callable[[int], bool] = lambda count: False  # raises num_reserved by at least count, if it can
        self.copies: dict[int, DiskCopy] = {}  # by block, with prefix_cache_dir
        self._max_idle = num_blocks if max_idle is None else max_idle
        self._holders: list[int] = []  # for each block that was ever handed out
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # in eviction order
        self._prefixes: dict[int, Prefix] = {}  # of the blocks that are cached

    @property
    def num_touched(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_touched + len(self._empty) + len(self._idle)

    def has_room(self, cached: list[int], total: int) -> bool:
        """Whether a sequence could hold `total` blocks, these cached ones among them."""
        return self.can_take(total - sum(self._holders[block] > 0 for block in cached))

    def can_take(self, count: int) -> bool:
        """Whether so many blocks are free, and have memory."""
        missing = count - (self.num_free - self.num_blocks + self.num_reserved)
        return missing <= 0 or self.reserve(missing)

    def take(self) -> int:
        """Hold a block whose contents no longer matter. `can_take` must have allowed it."""
        if self._empty:
            block = self._empty.pop()
        elif len(self._idle) <= self._max_idle and (self.num_touched < self.num_reserved or self.reserve(1)):
            block = self.num_touched
            self._holders.append(0)
        else:
            written = (each for each in itertools.islice(self._idle, _MOST_PASSED) if not self._awaits_write(each))
            block = next(written, next(iter(self._idle)))
            del self._idle[block]
            self._uncache(block)
        if copy := self.copies.pop(block, None):
            copy.is_stale = True
        self._holders[block] = 1
        return block

    def would_lose_writes(self, count: int) -> bool:
        """Whether taking so many blocks would evict some that are still on their way to disk."""
        unwritten = sum(map(self._awaits_write, self._idle))
        untouched = self.num_blocks - self.num_touched if unwritten <= self._max_idle else 0
        return unwritten > 0 and count > len(self._empty) + len(self._idle) - unwritten + untouched

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            if block in self._prefixes:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, prefix: Prefix) -> None:
        """Offer a held block to whoever has this prefix, unless another block serves it already."""
        if self not in prefix.blocks:
            prefix.blocks[self] = block
            self._prefixes[block] = prefix

    def forget(self, block: int) -> None:
        """Take a block out of the prefix cache."""
        self._uncache(block)
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)

    def clear_cache(self) -> None:
        for block in list(self._prefixes):
            self.forget(block)

    def audit(self, held_blocks: Iterable[int]) -> None:
        """Raise unless every block is in exactly one state, and held as often as it is listed."""
        held = Counter(block for block in held_blocks if block >= 0)
        if self._holders != [held[block] for block in range(self.num_touched)]:
            raise AssertionError("reference counts differ from the sequences' block tables")
        if sorted([*held, *self._idle, *self._empty]) != list(range(self.num_touched)):
            raise AssertionError("a block is lost, or in two states")
        indexed = all(prefix.blocks.get(self) == block for block, prefix in self._prefixes.items())
        if not indexed or self._prefixes.keys() & self._empty:
            raise AssertionError("the prefix cache and its index differ")

    def _awaits_write(self, block: int) -> bool:
        copy = self.copies.get(block)
        return copy is not None and copy.is_queued and not copy.is_written

    def _uncache(self, block: int) -> None:
        prefix = self._prefixes.pop(block)
        del prefix.blocks[self]
        prefix.prune()
