"""Adds files to the folder within its size limit, which all the processes that use the folder share.

A file's modification time says when it was last used, and the oldest goes first. Writers take turns under a lock on the
folder, and keep the files' total size in a small file. They raise it before they write and lower it after they delete,
so a killed process leaves it too high and never too low. Each scan of the folder puts it right. Readers take no lock.
"""

import contextlib
import errno
import fcntl
import heapq
import math
import os
import re
import struct
import time
from collections.abc import Iterator

from tsllm.disk_cache.folder import descriptor, status_of
from tsllm.utils.sizes import MIB

_BLOCK_NAME = re.compile(r"[0-9a-f]{64}")  # no other file is counted or deleted
_TOTAL, _PARTIAL = "total", "partial"
_TOTAL_FORMAT = struct.Struct("<qq")  # the total, and its complement as a check
_PAGE = 4096
_KEPT_FREE_BYTES, _KEPT_FREE_SHARE = 1024 * MIB, 20  # of the disk: the smaller of 1 GiB and a twentieth
_MOST_CANDIDATES = 16384  # that a scan remembers
_LOCK_SECONDS = 10
_FUTURE_NS = 60 * 10**9


class Quota:
    """One thread uses it. `folder` is always the descriptor of the same Folder."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._candidates: list[tuple[int, str]] | None = None  # times and names from the last scan, the oldest last

    def touch(self, folder: int, name: str, size: int, used_ns: int) -> bool:
        """Note a use of the file, or return False if there is none of this size."""
        if not (status := status_of(name, folder)) or status.st_size != size:
            return False
        if _last_use(status) < used_ns:
            try:
                os.utime(name, ns=(used_ns, used_ns), dir_fd=folder, follow_symlinks=False)
            except FileNotFoundError:
                return False
        return True

    def add(self, folder: int, name: str, data: memoryview, used_ns: int) -> bool:
        """Write or replace a file. Returns False if it would take the place of files that were used later."""
        with _locked(folder):
            _remove(folder, _PARTIAL)  # of a writer that was killed
            total = self._make_room(folder, _on_disk(len(data)), used_ns)
            if total is None:
                return False
            _set_total(folder, total + _on_disk(len(data)))
            try:
                replaced = status_of(name, folder)
                _write(folder, name, data, max(used_ns, _last_use(replaced)) if replaced else used_ns)
                total += _on_disk(len(data)) - (_on_disk(replaced.st_size) if replaced else 0)
            finally:
                _remove(folder, _PARTIAL)
                _set_total(folder, total)
        return True

    def _make_room(self, folder: int, size: int, used_ns: int) -> int | None:
        """Returns the total of the files that are left, or None if there is no room."""
        total = None if self._candidates is None else _total(folder)  # a power cut may have left it too low
        total = self._scan(folder) if total is None else total
        limit = max(0, self._limit - _on_disk(os.fstat(folder).st_size) - 4 * _PAGE)  # less the folder and small files
        total = self._evict(folder, total, limit, math.inf)  # the limit may be lower than the last writer's
        most = min(limit, total + _spare_bytes(folder))
        if size <= most:
            total = self._evict(folder, total, most - size, used_ns)
        if total + size <= most:
            return total
        _set_total(folder, total)
        if most < limit:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        return None

    def _evict(self, folder: int, total: int, target: float, before_ns: float) -> int:
        """Delete files that were last used before some time, until the total is down to `target`. Returns the total."""
        may_scan = True
        while total > target:
            if self._candidates and self._candidates[-1][0] < before_ns:
                scanned_use, name = self._candidates.pop()
                if (status := status_of(name, folder)) and _last_use(status) == scanned_use:
                    _remove(folder, name)
                    total, may_scan = total - _on_disk(status.st_size), True
            elif may_scan:
                total, may_scan = self._scan(folder), False
            else:
                break
        return total

    def _scan(self, folder: int) -> int:
        total = 0

        def files() -> Iterator[tuple[int, str]]:
            nonlocal total
            with os.scandir(folder) as entries:
                for entry in entries:
                    if _BLOCK_NAME.fullmatch(entry.name) and (status := status_of(entry.name, folder)):
                        total += _on_disk(status.st_size)
                        yield _last_use(status), entry.name

        self._candidates = heapq.nsmallest(_MOST_CANDIDATES, files())[::-1]
        return total


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _spare_bytes(folder: int) -> float:
    """What may still be taken of the disk. It is negative once other programs have eaten into what is kept free."""
    disk = os.fstatvfs(folder)
    kept_free = min(_KEPT_FREE_BYTES, disk.f_blocks * disk.f_frsize // _KEPT_FREE_SHARE)
    return disk.f_bavail * disk.f_frsize - kept_free if disk.f_blocks else math.inf


def _last_use(status: os.stat_result) -> int:
    """A file from the future, as after the clock was set back, would otherwise never be evicted."""
    return 0 if status.st_mtime_ns > time.time_ns() + _FUTURE_NS else status.st_mtime_ns


def _write(folder: int, name: str, data: memoryview, used_ns: int) -> None:
    """It is not synced: what a power cut leaves of it fails its checksum."""
    with descriptor(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as file:
        while data:
            data = data[os.write(file, data) :]
        os.utime(file, ns=(used_ns, used_ns))
    os.replace(_PARTIAL, name, src_dir_fd=folder, dst_dir_fd=folder)


def _remove(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _total(folder: int) -> int | None:
    with contextlib.suppress(OSError, struct.error):
        with descriptor(_TOTAL, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder) as file:
            total, check = _TOTAL_FORMAT.unpack(os.read(file, _TOTAL_FORMAT.size))
        return int(total) if 0 <= total == ~check else None
    return None


def _set_total(folder: int, total: int) -> None:
    status = status_of(_TOTAL, folder)
    if not status or (status.st_nlink, status.st_size) != (1, _TOTAL_FORMAT.size):
        _remove(folder, _TOTAL)
    with descriptor(_TOTAL, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, folder) as file:
        os.write(file, _TOTAL_FORMAT.pack(total, ~total))


@contextlib.contextmanager
def _locked(folder: int) -> Iterator[None]:
    """The kernel frees the lock of a killed process. One that is only stopped must not hold up this one for ever."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process keeps it locked") from None
            time.sleep(0.001)
    try:
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
