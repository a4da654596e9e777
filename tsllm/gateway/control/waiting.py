"""The requests that wait for one version of a model. Clients take turns, and `priority` orders each client's own."""

import asyncio
import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tsllm.gateway.control.replica import Replica


@dataclass(frozen=True)
class QueueTicket:
    """What the queue knows of a request."""

    client: str = ""  # the name of its API key
    priority: int = 0  # lower goes first
    prompt: str = ""  # text that two requests share as far as their prompts do
    adapter: str | None = None
    version: str | None = None  # if the request names one


@dataclass(order=True)
class Waiter:
    priority: int
    arrival: int
    ticket: QueueTicket = field(compare=False)
    turn: "asyncio.Future[Replica | None]" = field(compare=False)  # None sends it to another version


class WaitingRoom:
    def __init__(self) -> None:
        self._lines: OrderedDict[str, list[Waiter]] = OrderedDict()  # by client, the next to be served first
        self._arrivals, self._count = itertools.count(), 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Waiter]:
        """Over a copy, in order of arrival."""
        return iter(sorted(itertools.chain(*self._lines.values()), key=lambda waiter: waiter.arrival))

    def add(self, ticket: QueueTicket) -> Waiter:
        waiter = Waiter(ticket.priority, next(self._arrivals), ticket, asyncio.get_running_loop().create_future())
        bisect.insort(self._lines.setdefault(ticket.client, []), waiter)
        self._count += 1
        return waiter

    def discard(self, waiter: Waiter) -> None:
        line = self._lines.get(waiter.ticket.client, [])
        if (at := bisect.bisect_left(line, waiter)) < len(line) and line[at] is waiter:
            del line[at]
            self._count -= 1
            if not line:
                del self._lines[waiter.ticket.client]

    def pop(self) -> Waiter:
        client, line = next(iter(self._lines.items()))
        self._lines.move_to_end(client)
        self.discard(waiter := line[0])
        return waiter

    def displaced_by(self, client: str, priority: int) -> Waiter | None:
        """Who gives up a place in a full room: the last of the longest line, or else a worse one of the same client."""
        own, longest = self._lines.get(client, []), max(self._lines.values(), key=len, default=[])
        if len(longest) > len(own) + 1:
            return longest[-1]
        return own[-1] if own and priority < own[-1].priority else None
