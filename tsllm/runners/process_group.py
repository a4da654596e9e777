"""The processes that share one model, and how their hosts talk."""

import datetime
import logging
import os
from array import array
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
        if gpu is not None:
            torch.cuda.set_device(gpu)
        if not dist.is_initialized():
            dist.init_process_group("gloo" if gpu is None else "nccl", timeout=_LOADING)
        self.size, self.rank = size, dist.get_rank()
        self._steps = dist.new_group(backend="gloo", timeout=_IDLE)

    def least(self, value: int) -> int:
        shared = torch.tensor([value])
        dist.all_reduce(shared, dist.ReduceOp.MIN, self._steps)
        return int(shared)

    def most(self, value: int) -> int:
        return -self.least(-value)

    def send(self, numbers: "array[int]") -> None:
        dist.broadcast(torch.tensor([len(numbers)]), 0, self._steps)
        dist.broadcast(torch.frombuffer(numbers, dtype=torch.int32), 0, self._steps)

    def receive(self) -> "array[int]":
        size = torch.tensor([0])
        dist.broadcast(size, 0, self._steps)
        numbers = array("i", bytes(4 * int(size)))
        dist.broadcast(torch.frombuffer(numbers, dtype=torch.int32), 0, self._steps)
        return numbers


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
