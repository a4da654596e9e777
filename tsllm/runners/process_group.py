"""The processes that share one model, and the channel between their hosts. ranks.py has what they say on it."""

import datetime
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import torch
import torch.distributed as dist

from tsllm.errors import SettingsError
from tsllm.runners.base import Footprint

logger = logging.getLogger(__name__)

_IDLE = datetime.timedelta(days=3650)  # a follower waits this long for the next step
_LOADING = datetime.timedelta(minutes=30)  # and a rank this long for another that is behind


class Ranks:
    """The processes that torchrun has started on one host."""

    def __init__(self, size: int, gpu: int | None) -> None:
        if os.environ.get("WORLD_SIZE") != str(size):
            raise SettingsError(
                f"tensor_parallel_size is {size}, which needs TorchServe to start that many ranks, as it does for an "
                "archive built with that setting. To run in one process, set tensor_parallel_size=1."
            )
        if os.environ.get("LOCAL_WORLD_SIZE", str(size)) != str(size):
            raise SettingsError(f"The {size} ranks of tensor_parallel_size must all be on one host.")
        # As runners/rendezvous.py does, for a launcher that is the caller's own.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.activate()
        if not dist.is_initialized():
            dist.init_process_group("gloo" if gpu is None else "nccl", timeout=_LOADING)
        self.size, self.rank = size, dist.get_rank()
        self._hosts = dist.new_group(backend="gloo", timeout=_IDLE)
        self.commands: dict[str, Callable[..., object]] = {}  # that the leader may have this rank run, by name

    def activate(self) -> None:
        """Each thread has its own current GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def least(self, value: int) -> int:
        shared = torch.tensor([value])
        dist.all_reduce(shared, dist.ReduceOp.MIN, self._hosts)
        return int(shared)

    def most(self, value: int) -> int:
        return -self.least(-value)

    def send(self, message: bytes) -> None:
        """To all the other ranks, each of which must call `receive`."""
        dist.broadcast(torch.tensor([len(message)]), self.rank, self._hosts)
        dist.broadcast(torch.frombuffer(bytearray(message), dtype=torch.uint8), self.rank, self._hosts)

    def receive(self, sender: int = 0) -> bytes:
        size = torch.tensor([0])
        dist.broadcast(size, sender, self._hosts)
        message = bytearray(int(size))
        dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), sender, self._hosts)
        return bytes(message)


def end_process() -> NoReturn:
    """Ranks that are out of step cannot recover. torchrun ends the rest, and TorchServe starts them all again."""
    logger.exception("A rank failed or was lost, so this worker ends")
    logging.shutdown()
    os._exit(1)


def neediest(own: Footprint, ranks: Ranks) -> Footprint:
    """The most that any rank needs. All ranks get the same blocks, so the plan must hold on the one with least room."""
    groups = tuple(replace(spec, block_bytes=ranks.most(spec.block_bytes)) for spec in own.groups)
    weight_bytes, working_bytes = ranks.most(own.weight_bytes), ranks.most(own.working_bytes)
    return replace(own, weight_bytes=weight_bytes, working_bytes=working_bytes, groups=groups)
