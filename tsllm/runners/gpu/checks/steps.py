"""The steps in which the GPU computes the rows that the reference computes at once."""

import itertools
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed

import torch
import torch.nn.functional as F

from tsllm.models.blocks import LayerInput
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import CacheSizes
from tsllm.runners.gpu.checks.judge import Result
from tsllm.runners.gpu.dummy_batches import DummyBatch, with_stand_ins
from tsllm.runners.gpu.inputs import Bounds, Packer
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.step import Caches, GpuStep, StepBuffers, allocate
from tsllm.scheduling.sequence import Span, Store

Own = Callable[[torch.Tensor], torch.Tensor]  # picks a step's rows of one of the reference's tensors, for the GPU
Compute = Callable[[Own, GpuStep], torch.Tensor]


class CheckStage:
    """Puts these steps' numbers on the GPU, one step at a time."""

    def __init__(self, model: GpuModel, steps: Listed[list[Span]], sizes: CacheSizes | None = None) -> None:
        self._gpu, self._packer = model.gpu, Packer(model.needs, Bounds.of(steps))
        self._buffers = StepBuffers(model.gpu, self._packer, model.given_shape)
        self._caches: Caches = allocate(model.gpu, model.memories, sizes) if sizes else {}

    def enter(self, spans: list[Span]) -> tuple[GpuStep, Own]:
        """With what pads rows to the step's shape, and puts them on the GPU."""
        spans, sampled = with_stand_ins(spans, self._gpu.device)
        shape, numbers = self._packer.pack(spans)
        self._buffers.write(numbers, [])
        self._buffers.sampled[: len(sampled)] = sampled

        def place(rows: torch.Tensor) -> torch.Tensor:
            return F.pad(rows.to(self._gpu.device, self._gpu.dtype), (0, 0, 0, shape.tokens - len(rows)))

        return GpuStep(self._buffers, shape, self._caches), place


class CheckSteps:
    """A few sequences: piece by piece, then again from saved states, then in copies that fill the larger shapes."""

    def __init__(self, model: GpuModel, counts: Listed[Listed[int]], max_length: int, max_tokens: int) -> None:
        """`counts` has the tokens that each sequence adds in each step."""
        description, needs = model.description, model.needs
        lengths = [min(sum(own), max_length) for own in zip(*counts, strict=True)]
        vocab = min(
            [description.vocab, *(block.table.outputs for block in description.parts(LayerInput) if block.table)]
        )
        batch = DummyBatch(lengths, vocab, adapters=needs.adapters, has_states=needs.has_states)
        first = batch.sequences[0]
        first.tokens[0] = first.tokens[-1] = vocab - 1  # the table's last row, in a prompt and as a sampled token
        first.whole_runs = (range(min(counts[0][0], lengths[0], 2 * KV_BLOCK + 5)),)
        self.whole = batch.whole()
        self._steps = [*filter(None, batch.steps(counts)), *_resumed(self.whole) * needs.has_states]
        # Each of many experts meets few tokens, so only large steps call for their larger tiles.
        largest = max(sum(len(span.tokens) for span in spans) for spans in self._steps)
        sizes = {min(1 << power, max_tokens) for power in range(8, max(8, max_tokens.bit_length()) + 1)}
        self._steps += [_filled(self.whole, size) for size in sorted(sizes) if size > largest]
        self._firsts = dict(zip(batch.sequences, itertools.accumulate([0, *lengths]), strict=False))
        self._stage = CheckStage(model, self._steps, batch.sizes(needs.paged_groups))

    def results(self, compute: Compute, most_tokens: int | None = None) -> Iterator[Result]:
        for spans in self._steps:
            starts = (self._firsts[span.sequence] + span.position for span in spans)
            rows = torch.cat([at + torch.arange(len(span.tokens)) for at, span in zip(starts, spans, strict=True)])
            if len(rows) <= (most_tokens or len(rows)):
                step, place = self._stage.enter(spans)
                got = compute(lambda whole: place(whole[rows]), step)  # noqa: B023
                yield Result(got, rows, f"a step of {len(rows)} {'single ' * (len(rows) == len(spans))}tokens")


def _resumed(spans: list[Span]) -> list[list[Span]]:
    """A span that saves its state on the way and ends in draft tokens, and the spans that go on from both states."""
    whole = next((span for span in spans if len(span.tokens) >= 8 and not span.sequence.whole_runs), None)
    if whole is None:
        return []
    tokens, saved, kept = whole.tokens, len(whole.tokens) // 2, len(whole.tokens) - 3

    def go_on(position: int, slot: int) -> Span:
        return whole._replace(position=position, tokens=tokens[position:], state=slot)

    return [[whole._replace(stores=(Store(saved, 0), Store(kept, 1)))], [go_on(saved, 0), go_on(kept, 1)]]


def _filled(whole: list[Span], size: int) -> list[Span]:
    """Copies of the spans, which write the same keys to the same blocks. The last is cut short."""
    spans = []
    for span in whole * size:
        if size and all(run.stop <= size for run in span.sequence.whole_runs):
            spans.append(span._replace(tokens=span.tokens[:size]))
            size -= len(spans[-1].tokens)
    return spans
