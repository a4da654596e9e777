"""The native runner on a GPU. It starts each step as one graph, and never waits for it."""

import torch

from tsllm.runners.base import CacheSizes, RunnerOutput
from tsllm.runners.gpu.dummy_batches import with_stand_ins
from tsllm.runners.gpu.graphs import GraphRunner
from tsllm.runners.gpu.inputs import Bounds, Packer, StepShape
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.step import GpuStep
from tsllm.scheduling.sequence import Span


class GpuRunner(GraphRunner):
    """A graph ends with the hidden states that are wanted. The head runs after it, on only that many rows."""

    def __init__(self, model: GpuModel, bounds: Bounds, sizes: CacheSizes) -> None:
        super().__init__(model.gpu, Packer(model.needs, bounds), model.memories, sizes, model.given_shape)
        self.model, self.vocab_size = model, model.description.vocab
        description = model.description
        self.output = model.gpu.empty(bounds.logits, description.hidden if description.head else description.outputs)

    @property
    def buffer_bytes(self) -> int:
        return int(self.buffers.nbytes + self.output.nbytes)

    def run(self, spans: list[Span]) -> RunnerOutput:
        return self.start(spans, None)

    def start(self, spans: list[Span], sampled: torch.Tensor | None) -> RunnerOutput:
        return self.finish(self.prepare(spans, sampled), sum(span.num_logits for span in spans))

    def finish(self, shape: StepShape, num_logits: int) -> RunnerOutput:
        hidden = self.compute(shape)[:num_logits]
        if not self.model.description.head:
            return RunnerOutput(hidden_states=hidden.float().cpu().numpy())
        if not (num_logits and self.model.has_head):  # only rank 0 has the head
            return RunnerOutput(hidden.new_empty((0, self.vocab_size)))
        return RunnerOutput(self.model.logits(hidden, self.buffers.section(shape, "adapted_logits")))

    def forward(self, step: GpuStep) -> None:
        wanted = step.numbers["wanted"]
        torch.index_select(self.model.forward(step), 0, wanted, out=self.output[: len(wanted)])

    def run_dummy(self, spans: list[Span], shape: StepShape) -> torch.Tensor:
        hidden = self.compute(self.prepare(*with_stand_ins(spans, self.gpu.device), shape))
        if self.model.has_head:
            self.model.logits(hidden[: shape.tokens], self.buffers.section(shape, "adapted_logits"))
        return hidden
