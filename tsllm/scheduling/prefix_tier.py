"""What the scheduler asks of a second, slower tier of the prefix cache, such as the disk's."""

from collections.abc import Iterable
from typing import Protocol

from tsllm.scheduling.sequence import Sequence


class PrefixTier(Protocol):
    """It brings blocks into the prefix cache for sequences that wait. Only `wait` may block."""

    @property
    def is_reading(self) -> bool:
        """Whether it holds blocks that it is still filling."""
        ...

    def start_step(self, upcoming: Iterable[Sequence]) -> None:
        """`upcoming` are the waiting sequences that may start soon."""
        ...

    def is_ready(self, sequence: Sequence) -> bool:
        """False while a sequence should go on waiting, and let others pass. Asking may start a read for it."""
        ...

    def admitted(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's cached tokens are owed to this tier."""
        ...

    def give_way(self, *, stops_reads: bool) -> bool:
        """Release the blocks that it holds for waiting sequences. Returns whether there were any."""
        ...

    def wait(self) -> None:
        """With nothing to compute: sleep until a sequence may be ready, or for a few milliseconds."""
        ...

    def computed(self, sequence: Sequence) -> None:
        """The runner has computed a span of this sequence, and with it every block that is cached."""
        ...

    def release(self, sequence: Sequence) -> None:
        """Before a sequence gives up its blocks, or leaves the queue."""
        ...

    def held(self, group: str) -> list[int]:
        """The blocks that it holds, for an audit."""
        ...
