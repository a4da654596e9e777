"""The adapters' kernels by themselves, since a change may be smaller than the rounding of the product that it joins."""

from collections.abc import Iterator
from collections.abc import Sequence as Listed

import torch

from tsllm.checkpoints.lora import LowRank
from tsllm.models.blocks import Matrix
from tsllm.models.weights import select_rows
from tsllm.runners.gpu.checks.judge import ReferenceTensors, Result, judge
from tsllm.runners.gpu.checks.steps import CheckStage
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.kernels.adapters import TILE_ROWS, adapt
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.packing import first_outputs

_ROWS_EACH = TILE_ROWS + 1


def adapter_faults(model: GpuModel, references: Listed[ReferenceTensors]) -> Iterator[str]:
    """One product of each size, with rows of every adapter and of none."""
    gpu, adapters, random = model.gpu, model.parts.adapters, torch.Generator().manual_seed(0)
    spans = DummyBatch([_ROWS_EACH] * (len(adapters) + 1), model.description.vocab, adapters=len(adapters)).whole()
    step, place = CheckStage(model, [spans]).enter(spans)
    assert step.adapted is not None
    sizes = {
        (len(cuts[0].inputs), factors.most_rank, *first_outputs(cuts)): (cuts, factors)
        for cuts, factors in model.parts.adapted
    }
    for cuts, factors in sizes.values():
        x = references[1].rounded(torch.randn(len(spans) * _ROWS_EACH, len(cuts[0].inputs), generator=random))
        given, firsts = place(x), first_outputs(cuts)
        adapt(gpu, factors, given, out := gpu.zeros(len(given), firsts[-1]), step.adapted)
        for span, own, got in zip(spans, x.split(_ROWS_EACH), out.split(_ROWS_EACH), strict=False):
            changes = adapters[span.sequence.adapter - 1] if span.sequence.adapter else {}
            for cut, first in zip(cuts, firsts, strict=False):
                expected = [_change(each, cut.matrix, changes.get(cut.matrix.weight.name), own) for each in references]
                result = Result(got[:, first : first + cut.outputs], torch.arange(len(own)), cut.matrix.weight.name)
                yield from judge("adapter", gpu, expected, [result])


def _change(tensors: ReferenceTensors, matrix: Matrix, change: LowRank | None, x: torch.Tensor) -> torch.Tensor:
    if change is None:
        return x.new_zeros((len(x), matrix.outputs))
    up = select_rows(matrix.rows, 0, change.up.read_floats())[1] * change.scale
    for factor in (change.down.read_floats(), up):
        x = tensors.rounded(x @ tensors.rounded(torch.tensor(factor, dtype=torch.float32)).T)
    return x
