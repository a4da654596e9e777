"""The memory that the workers on this host have reserved and not yet touched, which the kernel still counts as free.

A claim is the name of an abstract socket, and /proc/net/unix lists them all. So a claim needs no file, is seen by every
server and user in the network namespace, and ends with its process. Nothing listens on the socket.
"""

import contextlib
import gc
import itertools
import re
import secrets
import socket
import weakref
from collections import Counter
from pathlib import Path

from tsllm.platform import memory

_SOCKETS = Path("/proc/net/unix")
_NAME = re.compile(rb"@tsllm-memory/(\w{12})/([0-9]{1,9})/([0-9]{1,16})/([\w,]+)")  # owner, version, bytes, limits
_MOST_LIMITS = 6  # a socket's name has 107 bytes
_own_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


def unreserved_memory() -> int:
    """Bytes that can still be allocated, and that no worker has reserved."""
    if sum(claim.nbytes for claim in list(_own_claims)) > max(0, balance := _balance()):
        gc.collect()  # a model that this process has dropped keeps its claim until it is collected
        balance = _balance()
    return max(0, balance)


def reserved_memory() -> int:
    """Bytes that could still be allocated, if workers had not reserved them."""
    claimed, rooms = _claimed(), memory.memory_by_limit()
    return max(0, min(rooms.values()) - max(0, min(room - claimed[limit] for limit, room in rooms.items())))


def _balance() -> int:
    """Claims are read first: a claim that shrinks meanwhile has become used memory, which is then counted."""
    claimed = _claimed()
    return min(room - claimed[limit] for limit, room in memory.memory_by_limit().items())


def _claimed() -> Counter[str]:
    """The bytes that are claimed under each limit."""
    try:
        # Twice, because one reading may miss a socket while others come and go.
        listed = _NAME.findall(_SOCKETS.read_bytes() + _SOCKETS.read_bytes())
    except OSError:
        listed = []
    latest = {owner: (size, limits) for owner, _, size, limits in sorted(listed, key=lambda claim: int(claim[1]))}
    claimed: Counter[str] = Counter()
    for size, limits in latest.values():
        claimed.update(dict.fromkeys(limits.decode().split(","), int(size)))
    return claimed


class Claim:
    """One worker's entry. It counts against the host's memory, and each cgroup's limit that binds the worker."""

    def __init__(self) -> None:
        self._owner, self._versions = secrets.token_hex(6), itertools.count()
        self._limits = ",".join(list(memory.memory_by_limit())[:_MOST_LIMITS])
        self._socket: socket.socket | None = None
        self.nbytes = 0
        _own_claims.add(self)

    def set(self, nbytes: int) -> None:
        if nbytes == self.nbytes:
            return
        # A process without sockets claims nothing, but it still grows only into memory that is free.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            new = stack.enter_context(socket.socket(socket.AF_UNIX))
            new.bind(f"\0tsllm-memory/{self._owner}/{next(self._versions)}/{nbytes}/{self._limits}")
            stack.pop_all()
            self.close()
            self._socket, self.nbytes = new, nbytes

    def add(self, nbytes: int, spare: int = 0) -> bool:
        """Claim more, if `spare` bytes then stay free.

        The claim is made before the last look at the others, so of two that race, at least one sees both and withdraws.
        """
        if _balance() < nbytes + spare:
            return False
        before = self.nbytes
        self.set(before + nbytes)
        if _balance() < spare:
            self.set(before)
            return False
        return True

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self.nbytes = None, 0
