"""Starts steps on a GPU, each as one graph, and never waits for them."""

import functools

import numpy as np
import torch

from tsllm.runners.base import CacheSizes, RunnerOutput
from tsllm.runners.details import given_embeddings
from tsllm.runners.gpu.device import Work
from tsllm.runners.gpu.inputs import Bounds, Packer, StepShape
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.step import Step, StepBuffers, allocate
from tsllm.scheduling.sequence import Span


class GpuRunner:
    """A graph ends with the hidden states that are wanted. The head follows it, for just so many rows."""

    def __init__(self, model: GpuModel, bounds: Bounds, sizes: CacheSizes) -> None:
        self.model, self.vocab_size = model, model.description.vocab
        self.packer = Packer(model.needs, bounds)
        self.buffers = StepBuffers(model.gpu, self.packer, model.given_shape)
        self.caches = allocate(model.gpu, model.memories, sizes)
        self.graphs: dict[StepShape, Work] = {}
        self._hidden = model.gpu.empty(bounds.logits, model.description.hidden)

    @property
    def buffer_bytes(self) -> int:
        return int(self.buffers.nbytes + self._hidden.nbytes)

    def resize_caches(self, sizes: CacheSizes) -> None:
        """They are empty afterwards, and the graphs are gone."""
        self.graphs, self.caches = {}, {}
        self.caches = allocate(self.model.gpu, self.model.memories, sizes)

    def record_graphs(self) -> None:
        """One for each shape, which must have run already."""
        self.buffers.numbers.zero_()
        record = self.model.gpu.record
        self.graphs = {shape: record(functools.partial(self._forward, shape)) for shape in self.packer.shapes}

    def run(self, spans: list[Span]) -> RunnerOutput:
        return self.start(spans, None)

    def start(self, spans: list[Span], sampled: torch.Tensor | None) -> RunnerOutput:
        shape, _ = self.prepare(spans, sampled)
        return self.finish(shape, sum(span.num_logits for span in spans))

    def prepare(
        self, spans: list[Span], sampled: torch.Tensor | None, shape: StepShape | None = None
    ) -> tuple[StepShape, np.ndarray]:
        """Queue the copies of a step's inputs."""
        self.model.gpu.activate()
        shape, numbers = self.packer.pack(spans, shape)
        self.buffers.write(numbers, given_embeddings(spans) if self.model.given_shape else [])
        if sampled is not None:
            self.buffers.sampled[: len(sampled)].copy_(sampled)
        return shape, numbers

    def compute(self, shape: StepShape) -> torch.Tensor:
        """Queue the step whose inputs were copied last. The wanted hidden states are the first rows of the result."""
        if graph := self.graphs.get(shape):
            graph()
        else:
            self._forward(shape)
        return self._hidden

    def finish(self, shape: StepShape, num_logits: int) -> RunnerOutput:
        hidden = self.compute(shape)[:num_logits]
        if not self.model.description.head:
            return RunnerOutput(hidden_states=hidden.float().cpu().numpy())
        if not (num_logits and self.model.has_head):  # only rank 0 has the head
            return RunnerOutput(hidden.new_empty((0, self.vocab_size)))
        return RunnerOutput(self.model.logits(hidden, self.buffers.section(shape, "adapted_logits")))

    def _forward(self, shape: StepShape) -> None:
        step = Step(self.buffers, shape, self.caches)
        wanted = step.numbers["wanted"]
        torch.index_select(self.model.forward(step), 0, wanted, out=self._hidden[: len(wanted)])
