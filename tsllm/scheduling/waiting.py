"""The sequences that wait for a slot. No operation on one of them looks at the others."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator

from tsllm.scheduling.sequence import Sequence

_Requests = OrderedDict[object, OrderedDict[Sequence, None]]


class WaitingQueue:
    """Ordered by priority, then by request, and then by arrival. Requests of one priority take turns."""

    def __init__(self) -> None:
        self._priorities: list[int] = []  # in order
        self._requests: dict[int, _Requests] = {}  # by priority
        self._places: dict[Sequence, tuple[int, object]] = {}  # the priority and the request of each

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._places

    def __iter__(self) -> Iterator[Sequence]:
        return (each for priority in self._priorities for own in self._requests[priority].values() for each in own)

    def heads(self) -> Iterator[Sequence]:
        """The first sequence of each request."""
        return (next(iter(own)) for priority in self._priorities for own in self._requests[priority].values())

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """With `first`, it goes ahead of those of its priority."""
        if sequence.priority not in self._requests:
            bisect.insort(self._priorities, sequence.priority)
            self._requests[sequence.priority] = OrderedDict()
        requests = self._requests[sequence.priority]
        if sequence.request not in requests:
            requests[sequence.request] = OrderedDict()
        requests[sequence.request][sequence] = None
        self._places[sequence] = sequence.priority, sequence.request
        if first:
            requests.move_to_end(sequence.request, last=False)
            requests[sequence.request].move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence, *, ends_turn: bool = False) -> None:
        """With `ends_turn`, the rest of its request goes behind the other requests."""
        priority, request = self._places.pop(sequence)
        requests = self._requests[priority]
        del requests[request][sequence]
        if not requests[request]:
            del requests[request]
        elif ends_turn:
            requests.move_to_end(request)
        if not requests:
            del self._requests[priority]
            del self._priorities[bisect.bisect_left(self._priorities, priority)]
