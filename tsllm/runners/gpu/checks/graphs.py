"""Each graph against the launches that it recorded."""

import itertools
from collections.abc import Iterator

import torch

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import CacheSizes
from tsllm.runners.bounds import replay_error
from tsllm.runners.gpu.dummy_batches import DummyBatch, with_stand_ins
from tsllm.runners.gpu.inputs import LEAST_SPLIT, StepShape
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW
from tsllm.scheduling.sequence import Sequence, Span

_LENGTHS = (70, 41, 23)
_MOST_ROWS = 512  # that are compared, of one step


class GraphCheck:
    """A step of every shape, in which a few sequences go on from the step before. The caches must hold `sizes`."""

    def __init__(self, runner: GpuRunner, max_length: int) -> None:
        self._runner, needs, bounds = runner, runner.model.needs, runner.packer.bounds
        self._max_length, self._most_rows = max_length, min(bounds.logits, _MOST_ROWS)
        lengths = [min(length, max_length) for length in _LENGTHS][: min(bounds.sequences, bounds.logits)]
        self._batch = DummyBatch(lengths, runner.vocab_size, adapters=needs.adapters, has_states=needs.has_states)
        # The sequences follow a history that is long enough to be split. All of it is one block of zeros.
        self._history, zeros = 2 * LEAST_SPLIT * (2 * LEAST_SPLIT + lengths[0] <= max_length), self._batch.sizes[FULL]
        for sequence in self._batch.sequences:
            sequence.use_blocks([*[zeros] * (self._history // KV_BLOCK), *sequence.blocks])
        self.sizes = self._batch.sizes + CacheSizes({FULL: 1, WINDOW: 1})
        self.is_finite = True

    def run_plainly(self) -> None:
        """This compiles the kernels."""
        results = list(self._results())
        self.is_finite = all(each.isfinite().all() for each in results)

    def confirm(self) -> None:
        """Raise UnsuitedError unless every row of every graph is what the same launches give without one."""
        runner, graphs = self._runner, self._runner.graphs
        runner.graphs = {}
        plain = list(self._results())
        runner.graphs = graphs
        for shape, got, expected in zip(runner.packer.shapes, list(self._results()), plain, strict=True):
            if error := replay_error(got, expected, runner.model.gpu.dtype):
                raise UnsuitedError(f"the graph for {shape.tokens} tokens differs from its own kernels by {error:.1%}")

    def _results(self) -> Iterator[torch.Tensor]:
        runner, shapes, sequences = self._runner, self._runner.packer.shapes, len(self._batch.sequences)
        for cache in runner.caches.values():  # or a graph that wrote nothing would find what the pass before wrote
            cache.zero_()
        counts = (
            [max(1, min(19, shape.tokens - 2)) if shape.is_mixed else 1, 1, 1][: min(sequences, shape.tokens)]
            for shape in shapes
        )
        for shape, own in zip(shapes, self._batch.steps(counts), strict=True):
            spans = [span._replace(position=self._history + span.position) for span in own]
            spans += self._fillers(shape, spans)
            runner.prepare(*with_stand_ins(spans, runner.model.gpu.device), shape)
            hidden = runner.compute(shape)
            if runner.model.has_head:  # for its kernels to be compiled too
                rows = hidden[: min(shape.tokens, len(hidden))]
                runner.model.logits(rows, runner.buffers.section(shape, "adapted_logits"))
            yield hidden[: sum(span.num_logits for span in spans)].cpu().clone()

    def _fillers(self, shape: StepShape, spans: list[Span]) -> Iterator[Span]:
        """New sequences for the rest of the step, as far as the caches have blocks."""
        runner, tokens = self._runner, shape.tokens - sum(len(span.tokens) for span in spans)
        pools = [len(runner.caches[key]) for key, each in runner.model.memories.items() if each.group != STATE]
        free = iter(range(self.sizes[FULL], min(pools, default=self.sizes[FULL] + shape.tokens)))
        rows = self._most_rows - len(spans)
        count = min(tokens, rows, runner.packer.bounds.sequences - len(spans))
        for number in range(count):
            length = min(tokens // count + (number < tokens % count), self._max_length) if shape.is_mixed else 1
            sequence = Sequence((shape.tokens + 13 * number + at) % runner.vocab_size for at in range(length))
            sequence.use_blocks(itertools.islice(free, -(-length // KV_BLOCK)))
            if own := sequence.tokens[: len(sequence.blocks) * KV_BLOCK]:
                yield Span(sequence, 0, own, min(len(own), rows // count))
