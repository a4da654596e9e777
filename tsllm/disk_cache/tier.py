"""Which blocks go to disk, and which come back before a sequence starts.

A block is queued for writing by the step that fills it, so there is nothing to do at an eviction or a crash. A waiting
sequence is looked up, and if the disk takes it further than memory does, the missing blocks are read into the prefix
cache while other sequences run. It is then admitted like any other, with an ordinary hit.
"""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tsllm.disk_cache.keys import Keys
from tsllm.disk_cache.transfers import Lookup, Place, Read, Transfers
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.block_pool import DiskCopy
from tsllm.scheduling.cache_specs import FULL
from tsllm.scheduling.prefixes import Prefix
from tsllm.scheduling.sequence import Sequence

_MOST_READS = 8  # for one sequence: each damaged file, and each loss of its blocks to another, takes one more
_WRITE_WAIT_SECONDS = 2.0  # for a sequence that would evict blocks which are not yet written
_POLL_SECONDS = 0.005


@dataclass
class _Record:
    """A sequence, from when it nears the front of the queue until it gives up its blocks."""

    keys: Keys
    lookup: Lookup
    num_reads: int = 0
    taken: dict[Place, int] = field(default_factory=dict)  # the blocks that its read fills
    held: list[tuple[str, int]] = field(default_factory=list)  # its hit, kept from eviction until it is admitted
    from_disk: range = range(0)  # the blocks by which the disk has lengthened its hit
    waits_until: float | None = None
    num_offered: int = 0  # blocks


class DiskTier:
    """The scheduler's PrefixTier. `identity_of` takes an adapter's number, and returns what Keys needs for it."""

    def __init__(
        self, manager: BlockManager, transfers: Transfers, identity_of: Callable[[int], Callable[[], bytes]]
    ) -> None:
        self.transfers = transfers
        self._manager, self._groups, self._identity_of = manager, manager.groups, identity_of
        self._kept = [group for group in manager.groups.values() if transfers.keeps(group.name)]
        self._records: dict[Sequence, _Record] = {}
        self._reads: dict[Sequence, Read] = {}

    @property
    def is_reading(self) -> bool:
        return bool(self._reads)

    def start_step(self, upcoming: Iterable[Sequence]) -> None:
        for sequence, read in list(self._reads.items()):
            if read.is_done or self.transfers.is_stalled:
                self._end_read(sequence)
        for sequence in upcoming:
            self._record(sequence)

    def is_ready(self, sequence: Sequence) -> bool:
        record = self._record(sequence)
        if sequence in self._reads or self._waits_for_writes(sequence, record):
            return False
        found = record.lookup.found
        if record.held or found == set() or record.num_reads == _MOST_READS or self.transfers.is_stalled:
            return True
        self._manager.expect(sequence)
        path = sequence.prefixes
        in_memory = len(self._manager.resumable(path))
        if found is None:
            return in_memory == len(path)
        self._mark_fork(path, found)
        depth = self._depth(path, found)
        return depth <= in_memory or not self._start_read(sequence, record, range(in_memory, depth))

    def admitted(self, sequence: Sequence) -> int:
        record = self._records[sequence]
        self._let_go(record)
        record.lookup.is_cancelled = True
        start, stop = record.from_disk.start, min(record.from_disk.stop, sequence.num_published)
        return max(0, stop - start) * self._manager.block_size

    def give_way(self, *, stops_reads: bool) -> bool:
        reading = list(self._reads) if stops_reads else []
        for sequence in reading:
            self._end_read(sequence)
        holders = [record for sequence, record in self._records.items() if record.held and sequence not in self._reads]
        for record in holders:
            self._let_go(record)
        return bool(reading or holders)

    def wait(self) -> None:
        self.transfers.news.wait(_POLL_SECONDS)
        self.transfers.news.clear()

    def computed(self, sequence: Sequence) -> None:
        """Its first offer has its hit too, which marks those files as used, and writes any that have gone."""
        record = self._records[sequence]
        if sequence.num_published > record.num_offered and not self.transfers.is_backed_up:
            indices, record.num_offered = range(record.num_offered, sequence.num_published), sequence.num_published
            places = [Place(group.name, index) for index in indices for group in self._kept]
            # Each state within a reply replaces the last, so only the final one is written.
            passing = self._latest_state(sequence)
            self._write(sequence, [place for place in places if place != passing])

    def release(self, sequence: Sequence) -> None:
        if not (record := self._records.get(sequence)):
            return
        if sequence in self._reads:
            self._end_read(sequence)
        self._let_go(record)
        record.lookup.is_cancelled = True
        if (place := self._latest_state(sequence)) and not self.transfers.is_backed_up:
            self._write(sequence, [place])
        del self._records[sequence]

    def held(self, group: str) -> list[int]:
        blocks = [block for record in self._records.values() for name, block in record.held if name == group]
        taken = (each for record in self._records.values() for each in record.taken.items())
        return blocks + [block for place, block in taken if place.group == group]

    def _record(self, sequence: Sequence) -> _Record:
        if not (record := self._records.get(sequence)):
            size = self._manager.block_size
            keys, count = Keys(sequence, size, self._identity_of(sequence.adapter)), sequence.logits_from // size
            is_worthwhile = count and not self.transfers.is_stalled
            lookup = self.transfers.look_up(keys, count) if is_worthwhile else Lookup(set())
            record = self._records[sequence] = _Record(keys, lookup)
        return record

    def _waits_for_writes(self, sequence: Sequence, record: _Record) -> bool:
        """In a small cache, the next request would evict the end of the last one before that is on disk."""
        count = self._manager.blocks_for(len(sequence.tokens))
        if not (
            self.transfers.is_writing and any(each.would_lose_writes(each.num_held(0, count)) for each in self._kept)
        ):
            return False
        record.waits_until = record.waits_until or time.monotonic() + _WRITE_WAIT_SECONDS
        return time.monotonic() < record.waits_until

    def _mark_fork(self, path: list[Prefix], found: set[Place]) -> None:
        """Where the files end, this prompt parts from an earlier one, so a state is worth saving there."""
        if shared := next(index for index in itertools.count() if Place(FULL, index) not in found):
            path[shared - 1].is_fork = True

    def _depth(self, path: list[Prefix], found: set[Place]) -> int:
        """How many blocks of a path a sequence could skip, with those in memory and those on disk."""
        runs, deepest = dict.fromkeys(self._kept, 0), 0  # for each group, the latest blocks in a row that it has
        for index, prefix in enumerate(path):
            for group in runs:
                runs[group] = runs[group] + 1 if group in prefix.blocks or (group.name, index) in found else 0
            if all(run >= len(group.needed(index + 1)) for group, run in runs.items()):
                deepest = index + 1
        return deepest

    def _start_read(self, sequence: Sequence, record: _Record, gain: range) -> bool:
        """Returns whether the sequence has to wait, for its own read or for another's of the same blocks."""
        path, token_blocks = sequence.prefixes, self._manager.blocks_for(len(sequence.tokens))
        cached: dict[str, list[int]] = {}
        missing: list[Place] = []
        for name, group in self._groups.items():
            needed = group.needed(gain.stop)
            cached[name] = [path[index].blocks[group] for index in needed if group in path[index].blocks]
            missing += [Place(name, index) for index in needed if group not in path[index].blocks]
            if not group.has_room(cached[name], group.num_held(gain.stop, token_blocks)):
                return False
        for other in self._reads:
            taken = self._records[other].taken
            if any(place in taken and other.prefixes[place.number] is path[place.number] for place in missing):
                return True
        record.held = [(name, block) for name, blocks in cached.items() for block in blocks]
        for name, block in record.held:
            self._groups[name].hold(block)
        record.taken = {place: self._groups[place.group].take() for place in missing}
        record.from_disk = range(min(gain.start, record.from_disk.start) if record.num_reads else gain.start, gain.stop)
        record.num_reads += 1
        blocks = [(place, block) for place, block in record.taken.items() if self.transfers.keeps(place.group)]
        self._reads[sequence] = self.transfers.read(record.keys, blocks)
        return True

    def _end_read(self, sequence: Sequence) -> None:
        """What has arrived enters the prefix cache, even if the rest never will."""
        record, read = self._records[sequence], self._reads.pop(sequence)
        self.transfers.cancel(read)
        is_whole = True
        for place, block in record.taken.items():
            group, prefix = self._groups[place.group], sequence.prefixes[place.number]
            if place in read.filled or not self.transfers.keeps(place.group):
                group.copies[block] = DiskCopy(is_written=True)
                group.cache(block, prefix)
                group.hold(prefix.blocks[group])  # another sequence's, if that has computed it meanwhile
                record.held.append((place.group, prefix.blocks[group]))
            else:
                is_whole = False
            group.release(block)
        record.taken = {}
        record.lookup.found = (record.lookup.found or set()) - read.failed
        if not is_whole:
            self._let_go(record)

    def _let_go(self, record: _Record) -> None:
        while record.held:  # last block first, as a sequence does
            name, block = record.held.pop()
            self._groups[name].release(block)

    def _latest_state(self, sequence: Sequence) -> Place | None:
        states, latest = self._manager.states, sequence.state.latest
        if states and latest and states.has_computed(latest):
            return Place(states.name, sequence.prefixes.index(latest))
        return None

    def _write(self, sequence: Sequence, places: list[Place]) -> None:
        blocks = []
        for place in places:
            group = self._groups[place.group]
            if (block := sequence.prefixes[place.number].blocks.get(group)) is not None:
                copy = group.copies.setdefault(block, DiskCopy())
                copy.is_queued = True
                blocks.append((place, block, copy))
        if blocks:
            self.transfers.write(self._records[sequence].keys, blocks)
