"""The threads that copy blocks between the KV cache and the folder. The engine's thread never touches the disk."""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tsllm.disk_cache.block_files import BlockBuffer, DamagedFileError, file_bytes
from tsllm.disk_cache.folder import Folder, status_of
from tsllm.disk_cache.keys import Keys
from tsllm.disk_cache.quota import Quota
from tsllm.scheduling.block_pool import DiskCopy
from tsllm.scheduling.cache_specs import FULL

logger = logging.getLogger(__name__)

FINISH_SECONDS = 10.0  # that a stop waits for the queued writes
_STALL_SECONDS = 10.0  # for one file, after which requests no longer wait for the disk
_READERS = 4  # one checks about 2 GB a second, and an SSD gives more
_MOST_QUEUED = 1 << 16  # blocks, each of which is a few numbers here and no copy
_WARNING_SECONDS = 600


class Place(NamedTuple):
    """A block of a sequence."""

    group: str
    number: int  # its place in the sequence


@dataclass
class Lookup:
    """Which of a sequence's blocks have files."""

    found: set[Place] | None = None  # None until it is known
    is_cancelled: bool = False


@dataclass
class Read:
    """Files on their way into blocks that the caller holds. It ends at the first that cannot be read."""

    keys: Keys
    left: deque[tuple[Place, int]]  # each with its block
    filled: set[Place] = field(default_factory=set)
    failed: set[Place] = field(default_factory=set)
    num_reading: int = 0
    num_copying: int = 0
    is_cancelled: bool = False

    @property
    def is_done(self) -> bool:
        return not (self.left or self.num_reading)


class Transfers:
    """`memory` has the arrays of each cache group that keeps anything, each with a row for every block."""

    def __init__(self, folder: Folder, limit: int, memory: Mapping[str, list[np.ndarray]]) -> None:
        self.read_bytes = self.written_bytes = self.num_errors = 0
        self.news = threading.Event()  # set whenever some work ends
        self._folder, self._quota, self._memory = folder, Quota(limit), memory
        self._sizes = {group: file_bytes(arrays) for group, arrays in memory.items()}
        self._finder = ThreadPoolExecutor(1, "tsllm-disk-lookup")  # one, so that requests keep their order
        self._readers = ThreadPoolExecutor(_READERS, "tsllm-disk-read")
        self._writer = ThreadPoolExecutor(1, "tsllm-disk-write")
        self._changed = threading.Condition()
        self._reads: deque[Read] = deque()
        self._num_queued = 0
        self._busy_since: dict[int, float] = {}  # by thread, for those that a request may be waiting for
        self._warned: dict[str, float] = {}

    def keeps(self, group: str) -> bool:
        return group in self._memory

    @property
    def is_writing(self) -> bool:
        return self._num_queued > 0

    @property
    def is_backed_up(self) -> bool:
        return self._num_queued >= _MOST_QUEUED

    @property
    def is_stalled(self) -> bool:
        started = min(self._busy_since.copy().values(), default=None)
        if is_stalled := started is not None and time.monotonic() - started > _STALL_SECONDS:
            self._warn("The disk of prefix_cache_dir does not answer, so prompts are computed without it")
        return is_stalled

    def look_up(self, keys: Keys, count: int) -> Lookup:
        lookup = Lookup()
        self._start(self._finder, lambda: self._look_up(keys, count, lookup))
        return lookup

    def read(self, keys: Keys, blocks: list[tuple[Place, int]]) -> Read:
        read = Read(keys, deque(blocks))
        with self._changed:
            self._reads.append(read)
        for _ in range(min(_READERS, len(blocks))):
            self._start(self._readers, self._read_all)
        return read

    def cancel(self, read: Read) -> None:
        """Afterwards no thread writes to its blocks. It waits for a copy in memory at most, and never for the disk."""
        with self._changed:
            read.is_cancelled = True
            read.left.clear()
            self._changed.wait_for(lambda: not read.num_copying)

    def write(self, keys: Keys, blocks: list[tuple[Place, int, DiskCopy]]) -> None:
        """Nothing is copied until a block's turn comes, and one that has been reused by then is left out."""
        with self._changed:
            self._num_queued += len(blocks)
        self._start(self._writer, lambda: self._write_all(keys, blocks))

    def finish_writes(self) -> None:
        """Any thread may call this."""
        with self._changed:
            self._changed.wait_for(lambda: not self._num_queued, FINISH_SECONDS)

    def _start(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> None:
        try:
            threads.submit(work)
        except RuntimeError:  # Python starts no more work once its main thread has ended
            work()

    def _look_up(self, keys: Keys, count: int, lookup: Lookup) -> None:
        found = set()
        with self._reporting("read"), self._timed(), self._folder.opened() as folder:
            for index in range(count):
                with self._timed():
                    for group, size in self._sizes.items():
                        if (status := status_of(keys.of(group, index).hex(), folder)) and status.st_size == size:
                            found.add(Place(group, index))
                if lookup.is_cancelled or (FULL in self._sizes and Place(FULL, index) not in found):
                    break
        lookup.found = found
        self.news.set()

    def _read_all(self) -> None:
        buffers = self._buffers()
        while turn := self._next_to_read():
            read, place, block = turn
            with self._reporting("read"), self._timed(), self._folder.opened() as folder:
                if (buffer := buffers(place.group)).read(folder, read.keys.of(*place)):
                    self._fill(read, place, block, buffer)
            with self._changed:
                if place not in read.filled and not read.is_cancelled:
                    read.failed.add(place)
                    read.left.clear()
                read.num_reading -= 1
            if read.is_done:
                self.news.set()

    def _next_to_read(self) -> tuple[Read, Place, int] | None:
        """Reads take turns, so that a short one does not wait for a long one."""
        with self._changed:
            while self._reads:
                if (read := self._reads.popleft()).left:
                    self._reads.append(read)
                    read.num_reading += 1
                    return read, *read.left.popleft()
        return None

    def _fill(self, read: Read, place: Place, block: int, buffer: BlockBuffer) -> None:
        with self._changed:
            if read.is_cancelled:
                return
            read.num_copying += 1
        try:
            buffer.copy_to(block)
            read.filled.add(place)
        finally:
            with self._changed:
                read.num_copying -= 1
                self.read_bytes += len(buffer.file)
                self._changed.notify_all()

    def _write_all(self, keys: Keys, blocks: list[tuple[Place, int, DiskCopy]]) -> None:
        buffers = self._buffers()
        with self._reporting("write"), self._folder.opened() as folder:
            for place, block, copy in blocks:
                if not keys.has_room:
                    break
                key, used_ns = keys.of(*place), keys.used_ns(place.number)
                # A block that was just computed replaces its file, which may be a damaged one.
                is_there = copy.is_written and self._quota.touch(folder, key.hex(), self._sizes[place.group], used_ns)
                if not (is_there or copy.is_stale):
                    (buffer := buffers(place.group)).copy_from(block, key)
                    if not copy.is_stale:  # or the block was reused during the copy
                        copy.is_written = keys.has_room = self._quota.add(folder, key.hex(), buffer.file.data, used_ns)
                        self.written_bytes += len(buffer.file) * copy.is_written
                copy.is_queued = False
        for _, _, copy in blocks:
            copy.is_queued = False
        with self._changed:
            self._num_queued -= len(blocks)
            self._changed.notify_all()
        self.news.set()

    def _buffers(self) -> Callable[[str], BlockBuffer]:
        """For one thread, while it has work."""
        return functools.cache(lambda group: BlockBuffer(self._memory[group]))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self._busy_since.pop(threading.get_ident(), None)

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        """Whatever goes wrong costs only a miss. No message has a file's name, which would confirm a guessed prompt."""
        try:
            yield
        except Exception as error:
            reason = error.strerror if isinstance(error, OSError) else type(error).__name__
            reason = "a file is damaged, and will be replaced" if isinstance(error, DamagedFileError) else reason
            with self._changed:
                self.num_errors += 1
            self._warn(f"Cannot {verb} prefixes in {self._folder.path}: {reason}")

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        if message not in self._warned or now - self._warned[message] > _WARNING_SECONDS:
            self._warned[message] = now
            logger.warning("%s", message)
