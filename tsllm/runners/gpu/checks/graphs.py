"""Checks each graph against the launches that it recorded, for the native runner and the packed one."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import CacheSizes
from tsllm.runners.bounds import replay_error
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.graphs import GraphRunner
from tsllm.runners.gpu.inputs import LEAST_SPLIT, StepShape
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)

_LENGTHS = (70, 41, 23)
_MOST_ROWS = 512  # that are compared, of one step


class GraphCheck:
    """A step of every shape, in which a few sequences go on from the step before. The caches must hold `sizes`."""

    def __init__(self, runner: GraphRunner, max_length: int) -> None:
        self._runner, needs, bounds = runner, runner.packer.needs, runner.packer.bounds
        self._max_length, self._most_rows = max_length, min(bounds.logits, _MOST_ROWS)
        lengths = [min(length, max_length) for length in _LENGTHS][: min(bounds.sequences, bounds.logits)]
        self._batch = DummyBatch(lengths, runner.vocab_size, adapters=needs.adapters, has_states=needs.has_states)
        # The sequences follow a history that is long enough to be split. All of it is one block of zeros.
        self._history, zeros = 2 * LEAST_SPLIT * (2 * LEAST_SPLIT + lengths[0] <= max_length), self._batch.num_blocks
        for sequence in self._batch.sequences:
            sequence.use_blocks([*[zeros] * (self._history // KV_BLOCK), *sequence.blocks])
        self.sizes = self._batch.sizes(needs.paged_groups) + CacheSizes(needs.paged_groups)
        self._expected: list[torch.Tensor] = []

    @property
    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self._expected)

    def record_or_fall_back(self, guard: AbstractContextManager[None]) -> None:
        """Leave the runner with checked graphs, or with none. `guard` turns a failure into an UnsuitedError."""
        try:
            with guard:
                self.run_plainly()
                self._runner.record_graphs()
                self.confirm()
        except UnsuitedError as error:
            fall_back(logger, f"Falling back to steps without graphs: {error}.")
            self._runner.graphs = {}

    def run_plainly(self) -> None:
        """Run every shape before there are graphs. This compiles the kernels, and gives what `confirm` expects."""
        self._expected = [rows.cpu().clone() for rows in self._results()]

    def confirm(self) -> None:
        """Raise UnsuitedError unless every row of every graph is as expected. No rank stops before the others."""
        gpu, pairs = self._runner.gpu, zip(self._results(), self._expected, strict=True)
        errors = [replay_error(got, expected.to(gpu.device), gpu.dtype) for got, expected in pairs]
        for shape, error in zip(self._runner.shapes, errors, strict=True):
            if error:
                raise UnsuitedError(f"the graph for {shape.tokens} tokens differs from its own kernels by {error:.1%}")

    def _results(self) -> Iterator[torch.Tensor]:
        """Each is overwritten by the next."""
        runner, shapes, sequences = self._runner, self._runner.shapes, len(self._batch.sequences)
        for cache in runner.caches.values():  # or a graph that wrote nothing would find what the pass before wrote
            cache.zero_()
        counts = (
            [max(1, min(19, shape.tokens - 2)) if shape.is_mixed else 1, 1, 1][: min(sequences, shape.tokens)]
            for shape in shapes
        )
        for shape, own in zip(shapes, self._batch.steps(counts), strict=True):
            spans = [span._replace(position=self._history + span.position) for span in own]
            spans += self._fillers(shape, spans)
            yield runner.run_dummy(spans, shape)[: sum(span.num_logits for span in spans)]

    def _fillers(self, shape: StepShape, spans: list[Span]) -> Iterator[Span]:
        """New sequences for the rest of the step, as far as the caches have blocks."""
        runner, tokens = self._runner, shape.tokens - sum(len(span.tokens) for span in spans)
        end = min(runner.sizes[group] for group in runner.packer.needs.paged_groups)
        free = iter(range(self._batch.num_blocks + 1, end))
        rows = self._most_rows - len(spans)
        count = min(tokens, rows, runner.packer.bounds.sequences - len(spans))
        for number in range(count):
            length = min(tokens // count + (number < tokens % count), self._max_length) if shape.is_mixed else 1
            sequence = Sequence((shape.tokens + 13 * number + at) % runner.vocab_size for at in range(length))
            sequence.use_blocks(itertools.islice(free, -(-length // KV_BLOCK)))
            if own := sequence.tokens[: len(sequence.blocks) * KV_BLOCK]:
                yield Span(sequence, 0, own, min(len(own), rows // count))
