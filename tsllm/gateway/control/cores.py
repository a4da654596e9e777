"""Divides the cores among the workers that have requests, so that an idle model leaves its cores to the others."""

import asyncio
from collections import Counter

from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.shares import cores_by_node

_IDLE_SECONDS = 0.05  # before an idle worker's cores go to the others; its next request often comes sooner


class Cores:
    def __init__(self, machine: Machine) -> None:
        self._threads = machine.threads()
        self._nodes = cores_by_node(machine.numa_nodes(), self._threads)
        self._busy: dict[Replica, None] = {}
        self._sweep: asyncio.TimerHandle | None = None

    def update(self, replica: Replica) -> None:
        """A replica has got its first request, or has finished its last."""
        if not replica.share.threads:
            return
        if not replica.load:
            if self._sweep is None:
                self._sweep = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop_idle)
        elif replica not in self._busy or replica.threads is None:
            self._busy[replica] = None
            self._divide()

    def _drop_idle(self) -> None:
        self._sweep = None
        self._busy = {replica: None for replica in self._busy if replica.load}
        self._divide()

    def _divide(self) -> None:
        """A worker that is bound to no NUMA node takes a part of each."""
        is_placed = any(replica.share.node in self._nodes for replica in self._busy)
        parts: Counter[Replica] = Counter()
        for node, left in self._nodes.items() if is_placed else [(None, self._threads)]:
            users = [each for each in self._busy if each.share.node == node or each.share.node not in self._nodes]
            users.sort(key=lambda each: each.share.threads * each.share.need.ranks)  # what one leaves goes to the next
            for number, replica in enumerate(users):
                part = min(left // (len(users) - number), replica.share.threads * replica.share.need.ranks)
                parts[replica] += part
                left -= part
        for replica in self._busy:
            most = replica.share.threads
            replica.use_threads(most if len(self._busy) == 1 else min(most, parts[replica] // replica.share.need.ranks))
