"""torchrun's rendezvous backend `tsllm`, with which ranks listen on loopback alone.

torchrun's own backends open a store without authentication on every interface, whatever address they are given.
This file is copied to the top of an archive, where torchrun finds it as a plugin, so it imports nothing of tsllm.
"""

import datetime
import os
import socket
from collections.abc import Callable

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous.api import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

_HOST = "127.0.0.1"
_TIMEOUT = datetime.timedelta(minutes=10)


class LoopbackRendezvous(RendezvousHandler):  # type: ignore[misc]
    """One host has nobody to wait for, so this only opens the store through which its ranks find each other."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        if parameters.max_nodes != 1:
            raise ValueError(f"tsllm's ranks share one host, but torchrun's nnodes is {parameters.max_nodes}.")
        self._run_id = str(parameters.run_id)
        # The ranks inherit these. gloo would take the address of the host's name, and NCCL any interface but this.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")

    def next_rendezvous(self) -> RendezvousInfo:
        """Ranks that are started again get a new store, without the addresses of the dead."""
        listener = socket.create_server((_HOST, 0))
        port = listener.getsockname()[1]
        store = TCPStore(_HOST, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(_HOST, port))

    @property
    def use_agent_store(self) -> bool:
        """Otherwise rank 0 would open a store of its own, on every interface."""
        return True

    def get_backend(self) -> str:
        return "tsllm"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


def plugin() -> Callable[[RendezvousParameters], RendezvousHandler]:
    """The entry point in the group `torchrun.handlers`."""
    return LoopbackRendezvous
