"""Steps as CUDA graphs, for the native runner and the packed one.

A graph replays a step's launches without Python, but its sizes and addresses are fixed. So a step is padded to one of a
few shapes, each with its own graph, and its inputs are copied into buffers that never move.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping

import torch

from tsllm.runners.base import CacheSizes
from tsllm.runners.details import given_embeddings
from tsllm.runners.gpu.device import GpuDevice, Work
from tsllm.runners.gpu.inputs import Packer, StepShape
from tsllm.runners.gpu.step import Caches, GpuStep, Memory, StepBuffers, allocate
from tsllm.scheduling.sequence import Span


class GraphRunner(ABC):
    """Owns the input buffers, the caches and the graphs. A subclass says what a step computes."""

    vocab_size: int
    output: torch.Tensor  # never moves; a step leaves its wanted rows at the start

    def __init__(
        self,
        gpu: GpuDevice,
        packer: Packer,
        memories: Mapping[Hashable, Memory],
        sizes: CacheSizes,
        given_shape: tuple[int, int] | None = None,
    ) -> None:
        self.gpu, self.packer, self.memories = gpu, packer, memories
        self.shapes = packer.shapes  # those that get a graph at load, the largest first
        self.buffers = StepBuffers(gpu, packer, given_shape)
        self.resize_caches(sizes)

    @abstractmethod
    def forward(self, step: GpuStep) -> None:
        """Queue the launches that fill `output`. They may depend on the step's shape, but not on its contents."""

    def resize_caches(self, sizes: CacheSizes) -> None:
        """They are empty afterwards, and the graphs are gone."""
        self.graphs: dict[StepShape, Work] = {}
        self.caches: Caches = {}  # frees the old ones first
        self.sizes, self.caches = sizes, allocate(self.gpu, self.memories, sizes)

    def record_graphs(self) -> None:
        """Every shape must have run already, since a capture cannot compile a kernel."""
        self.buffers.numbers.zero_()
        for shape in (self.shapes[0], self.shapes[-1]):
            self.gpu.check_never_waits(functools.partial(self.launch, shape))
        self.graphs = {}
        self.gpu.new_graph_pool()
        self.graphs = {shape: self.record(shape) for shape in self.shapes}

    def record(self, shape: StepShape) -> Work:
        return self.gpu.record(functools.partial(self.launch, shape))

    def forget_adapter_graphs(self) -> None:
        """For when the adapters' launches change. Each graph is recorded again by the first step that needs it."""
        self.graphs = {shape: graph for shape, graph in self.graphs.items() if not shape.adapters}

    def prepare(self, spans: list[Span], sampled: torch.Tensor | None, shape: StepShape | None = None) -> StepShape:
        """Queue the copies of a step's inputs."""
        self.gpu.activate()
        shape, numbers = self.packer.pack(spans, shape)
        self.buffers.write(numbers, [] if self.buffers.given is None else given_embeddings(spans))
        if sampled is not None:
            self.buffers.sampled[: len(sampled)].copy_(sampled)
        return shape

    def compute(self, shape: StepShape) -> torch.Tensor:
        """Queue the step that was prepared last, as a graph if it has one."""
        if shape.adapters and self.graphs and shape not in self.graphs:
            # Without a graph, the step would need its peak memory a second time, outside the graphs' pool.
            self.graphs[shape] = self.record(shape)
        if graph := self.graphs.get(shape):
            graph()
        else:
            self.launch(shape)
        return self.output

    def launch(self, shape: StepShape) -> None:
        """Queue the step that was prepared last, one kernel after another."""
        self.forward(GpuStep(self.buffers, shape, self.caches))

    def run_dummy(self, spans: list[Span], shape: StepShape) -> torch.Tensor:
        """For the checks at load: compute the spans in this shape, with every kernel that a real step would launch."""
        return self.compute(self.prepare(spans, None, shape))
