"""Tensor parallelism: rank 0 plans and samples, and the others get each step's numbers.

Sampled tokens go from GPU to GPU, so no rank waits for its own.
"""

from array import array
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist

from tsllm.runners.base import RunnerOutput
from tsllm.runners.gpu.inputs import StepShape
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.runners.process_group import Ranks, end_process
from tsllm.scheduling.sequence import Span


class GpuLeader:
    """The runner of rank 0."""

    def __init__(self, runner: GpuRunner, ranks: Ranks) -> None:
        self.vocab_size, self._runner, self._ranks = runner.vocab_size, runner, ranks

    def run(self, spans: list[Span]) -> RunnerOutput:
        return self.start(spans, None)

    def start(self, spans: list[Span], sampled: torch.Tensor | None) -> RunnerOutput:
        try:
            shape, numbers = self._runner.prepare(spans, sampled)
            self._ranks.send(array("i", shape) + array("i", numbers.tobytes()))
            dist.broadcast(self._runner.buffers.sampled, 0)
            return self._runner.finish(shape, sum(span.num_logits for span in spans))
        except Exception:
            end_process()


def follow(runner: GpuRunner, ranks: Ranks) -> NoReturn:
    try:
        runner.model.gpu.activate()
        while True:
            numbers = ranks.receive()
            runner.buffers.write(np.frombuffer(numbers, np.int32)[2:], [])
            dist.broadcast(runner.buffers.sampled, 0)
            runner.compute(StepShape(numbers[0], bool(numbers[1])))
    except Exception:
        end_process()
