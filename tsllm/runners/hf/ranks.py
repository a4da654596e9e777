"""Tensor parallelism's division of labour: rank 0 schedules, and the others run the same steps."""

import datetime
import logging
import os
from array import array
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from tsllm.errors import SettingsError
from tsllm.runners.base import Logits, Runner
from tsllm.scheduling.sequence import Sequence, Span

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


def _end_process() -> NoReturn:
    """Ranks that are out of step cannot recover. torchrun ends the rest, and TorchServe starts them all again."""
    logger.exception("A rank failed or was lost, so this worker ends")
    logging.shutdown()
    os._exit(1)


class Leader:
    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self.vocab_size, self._runner, self._ranks = runner.vocab_size, runner, ranks

    def run(self, spans: list[Span]) -> Logits:
        numbers = array("i")
        for span in spans:
            numbers.extend((span.position, span.num_logits, len(span.tokens), len(span.sequence.blocks)))
            numbers += span.tokens + span.sequence.blocks
        try:
            self._ranks.send(numbers)
            return self._runner.run(spans)
        except Exception:
            _end_process()


def follow(run: Callable[[list[Span]], object], ranks: Ranks) -> NoReturn:
    try:
        while True:
            numbers, spans, at = ranks.receive(), [], 0
            while at < len(numbers):
                position, num_logits, num_tokens, num_blocks = numbers[at : at + 4]
                tokens, sequence = numbers[at + 4 : at + 4 + num_tokens], Sequence(())
                at += 4 + num_tokens + num_blocks
                sequence.blocks = numbers[at - num_blocks : at]
                spans.append(Span(sequence, position, tokens, num_logits))
            run(spans)
    except Exception:
        _end_process()
