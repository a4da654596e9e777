"""The packed runner on a GPU: transformers' modules around the native runner's attention kernel and graphs."""

import functools
from collections.abc import Hashable
from dataclasses import replace

import torch

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.attention_probe import AttentionProbe, ProbedAttention
from tsllm.runners.base import CacheSizes, RunnerOutput
from tsllm.runners.details import given_embeddings
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.graphs import GraphRunner
from tsllm.runners.gpu.inputs import Bounds, Needs, Packer, StepShape, slots_name
from tsllm.runners.gpu.kernels.attention import Scoring, attend, chunk_tokens, keys_and_values
from tsllm.runners.gpu.step import Caches, GpuStep, Memory, StepBuffers
from tsllm.runners.hf.modeling.decoder import Decoder
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.runners.hf.packed.runner import PackedForward
from tsllm.scheduling.cache_specs import FULL
from tsllm.scheduling.sequence import Span

_MOST_GRAPH_TOKENS = 512  # larger steps keep the GPU busy without a graph


class TritonAttention:
    """Every layer's attention. All are in the one cache group, and its last block takes the keys of padding."""

    def __init__(self, gpu: GpuDevice, layers: list[AttentionCall]) -> None:
        self._gpu, self._layers = gpu, layers
        tokens = [
            chunk_tokens(gpu, max(each.key_size, each.value_size), each.heads // each.kv_heads) for each in layers
        ]
        self.needs = Needs.of(gpu, tokens, [each.kv_heads for each in layers])
        self.memories: dict[Hashable, Memory] = {each.cache: self._memory(each) for each in layers if each.writes}

    def unpadded_step(self, spans: list[Span], caches: Caches) -> GpuStep:
        """A step in buffers of its own, with a row for each token and no more."""
        packer = Packer(self.needs, Bounds.of([spans]))
        (shape, numbers), buffers = packer.pack(spans), StepBuffers(self._gpu, packer, None)
        buffers.write(numbers, [])
        return GpuStep(buffers, shape, caches)

    def __call__(
        self,
        step: GpuStep,
        index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Cache a layer's keys and values, then attend. Each tensor, the result too, is [tokens, heads, size]."""
        layer, slots = self._layers[index], step.numbers[slots_name(FULL)]
        cache = step.caches[layer.cache]
        is_padding = step.once("padding", lambda: torch.arange(len(slots), device=slots.device) >= step.numbers["live"])
        if layer.writes:
            blocks = step.once("blocks", lambda: (slots // KV_BLOCK).masked_fill(is_padding, len(cache) - 1).long())
            offsets = step.once("offsets", lambda: (slots % KV_BLOCK).long())
            for cached, new in zip(keys_and_values(cache, layer.key_size), (key, value), strict=True):
                cached[blocks, offsets] = new.to(cache.dtype)
        # The kernel does not write the rows of padding, and a model's code may not expect NaN there.
        return self._attend(step, layer, query, cache, sinks).masked_fill_(is_padding[:, None, None], 0).to(query.dtype)

    def confirm(self, max_length: int) -> None:
        """Raise UnsuitedError unless each kind of layer is right on long sequences, which LoadCheck does not have."""
        for layer in dict.fromkeys(replace(each, cache=0, writes=True) for each in self._layers):
            if fault := self._probe(layer, max_length):
                raise UnsuitedError(f"its attention kernel differs from the plain one {fault}")

    def _memory(self, layer: AttentionCall) -> Memory:
        return Memory(FULL, (layer.kv_heads, KV_BLOCK * (layer.key_size + layer.value_size)), self._gpu.dtype)

    def _probe(self, layer: AttentionCall, max_length: int) -> str | None:
        gpu, sizes = self._gpu, (layer.heads, layer.kv_heads, layer.key_size, layer.value_size)
        probed = ProbedAttention(*sizes, layer.scale, layer.window, layer.softcap, layer.has_sinks)
        probe = AttentionProbe(probed, gpu.dtype, max_length, self.needs.chunk_tokens)
        cache = gpu.empty(len(probe.keys), *self._memory(layer).shape)
        for cached, made_up in zip(keys_and_values(cache, layer.key_size), (probe.keys, probe.values), strict=True):
            cached.copy_(made_up)
        sinks = None if probe.sinks is None else probe.sinks.to(gpu.device)

        def run(spans: list[Span], queries: torch.Tensor) -> torch.Tensor:
            return self._attend(self.unpadded_step(spans, {}), layer, queries.to(gpu.device), cache, sinks)

        return next(probe.faults(run), None)

    def _attend(
        self, step: GpuStep, layer: AttentionCall, query: torch.Tensor, cache: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        scoring = Scoring(layer.scale, layer.window, layer.softcap, None if sinks is None else sinks.float())
        return attend(self._gpu, query.to(cache.dtype).contiguous(), cache, step.tiles, scoring, None, None)


class GpuPackedRunner(GraphRunner):
    """Only steps of single tokens have graphs. Others are not padded, since the decoder's hooks count their rows."""

    def __init__(
        self, decoder: Decoder, layers: list[AttentionCall], max_sequences: int, max_length: int, num_blocks: int
    ) -> None:
        gpu = GpuDevice.open(decoder.device.index, str(decoder.placement.dtype).removeprefix("torch."), None)
        self.attention, rows = TritonAttention(gpu, layers), min(max_sequences, _MOST_GRAPH_TOKENS)
        packer = Packer(self.attention.needs, Bounds.for_serving(rows, rows, rows, max_length))
        super().__init__(gpu, packer, self.attention.memories, CacheSizes({FULL: num_blocks}))
        self.vocab_size, self._decoder = decoder.vocab_size, decoder
        self._model = PackedForward(decoder, len(layers))
        self.shapes = [shape for shape in packer.shapes if not shape.is_mixed]
        self.output = gpu.empty(0)

    def resize_caches(self, sizes: CacheSizes) -> None:
        super().resize_caches(sizes + CacheSizes({FULL: 1}))  # the block for padding
        self.sizes = sizes

    def run(self, spans: list[Span]) -> RunnerOutput:
        num_logits = sum(span.num_logits for span in spans)
        with self._decoder.running():
            if self._has_graph(spans):
                return RunnerOutput(self.compute(self.prepare(spans, None))[:num_logits])
            step = self.attention.unpadded_step(spans, self.caches)
            return RunnerOutput(self._logits(spans, step, step.numbers["wanted"][: max(1, num_logits)])[:num_logits])

    def launch(self, shape: StepShape) -> None:
        with self._decoder.running():
            super().launch(shape)

    def forward(self, step: GpuStep) -> None:
        logits = self._logits([], step, step.numbers["wanted"])
        if not len(self.output):  # only a forward shows the logits' dtype, which may be wider than the model's
            self.output = logits.new_empty((self.packer.bounds.logits, self.vocab_size))
        self.output[: len(logits)].copy_(logits)

    def _has_graph(self, spans: list[Span]) -> bool:
        """A replay would skip the hooks that add adapters and images."""
        if not self.graphs or len(spans) > self.packer.bounds.tokens or given_embeddings(spans):
            return False
        return all(len(span.tokens) == 1 and not span.sequence.adapter for span in spans)

    def _logits(self, spans: list[Span], step: GpuStep, wanted: torch.Tensor) -> torch.Tensor:
        tokens, positions = step.numbers["tokens"].long(), step.numbers["positions"].long()
        return self._model(spans, tokens, positions, wanted.long(), functools.partial(self.attention, step))
