"""Chooses a replica for a request: the least loaded, unless another has the request's prefix in its cache."""

from collections import OrderedDict

from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.waiting import QueueTicket

_PREFIX_LENGTHS = (16384, 4096, 1024, 256, 64)  # in characters, longest first
_REMEMBERED_PREFIXES = 20_000
_MOST_EXTRA_LOAD = 4  # requests, that a cached prefix is worth


class Balancer:
    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self._holders: OrderedDict[int, str] = OrderedDict()  # a replica's name, by the hash of a prefix

    def free(self) -> list[Replica]:
        """Those with a free slot. One that is late in answering the watchdog is used only if all are."""
        ready = [replica for replica in self.replicas if replica.takes_requests]
        prompt = [replica for replica in ready if not replica.is_late] or ready
        return [replica for replica in prompt if replica.load < replica.worker.slots]

    def choose(self, free: list[Replica], ticket: QueueTicket) -> Replica:
        if len(self.replicas) == 1:
            return free[0]
        # Each client and each adapter has a prefix cache of its own.
        starts = [ticket.prompt[:length] for length in _PREFIX_LENGTHS if len(ticket.prompt) >= length]
        prefixes = [hash((ticket.client, ticket.adapter, start)) for start in starts]
        chosen, by_name = min(free, key=lambda replica: replica.load), {replica.name: replica for replica in free}
        for index, prefix in enumerate(prefixes):
            # A longer prefix is worth more: a short one, which all requests may share, only breaks a tie.
            worth = min(len(prefixes) - index - 1, _MOST_EXTRA_LOAD)
            if (holder := by_name.get(self._holders.get(prefix, ""))) and holder.load <= chosen.load + worth:
                chosen = holder
                break
        for prefix in prefixes:
            self._holders[prefix] = chosen.name
            self._holders.move_to_end(prefix)
        while len(self._holders) > _REMEMBERED_PREFIXES:
            self._holders.popitem(last=False)
        return chosen

    def remove(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        if len(self.replicas) < 2:
            self._holders.clear()
