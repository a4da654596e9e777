"""The adapters' kernels by themselves, since a change may be smaller than the rounding of the product that it joins."""

from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Listed

import torch
import torch.nn.functional as F

from tsllm.checkpoints.lora import Changes
from tsllm.models.blocks import HeadMatrices
from tsllm.models.weights import select_rows
from tsllm.runners.gpu.checks.judge import Result, judge
from tsllm.runners.gpu.checks.steps import CheckStage
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.kernels.adapters import TILE_ROWS, Factors, adapt
from tsllm.runners.gpu.kernels.latent_attention import adapt_heads
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.packing import Cut, PackedChanges, first_outputs

_ROWS_EACH = TILE_ROWS + 1


def adapter_faults(model: GpuModel) -> Iterator[str]:
    """At load: rows of every adapter and of none, in one step."""
    adapters = model.parts.adapters
    spans = DummyBatch([_ROWS_EACH] * (len(adapters) + 1), model.description.vocab, adapters=len(adapters)).whole()
    step, _ = CheckStage(model, [spans]).enter(spans)
    assert step.adapted is not None
    own = [adapters[span.sequence.adapter - 1] if span.sequence.adapter else {} for span in spans]
    return _faults(model.gpu, model.parts.adapted, own, step.adapted)


def new_adapter_faults(
    gpu: GpuDevice, changes: Changes, packed: Iterable[tuple[Listed[Cut], PackedChanges]]
) -> Iterator[str]:
    """While the model serves: rows of one adapter that is not added yet, and of none. It touches no step's memory."""
    rows = F.pad(torch.arange(_ROWS_EACH), (0, -_ROWS_EACH % TILE_ROWS), value=-1).view(-1, TILE_ROWS)
    products = [(cuts, Factors(own.entries[None], own.most_rank, own.most_outputs)) for cuts, own in packed]
    return _faults(gpu, products, [changes, {}], F.pad(rows, (1, 0)).to(gpu.device, torch.int32))


def _faults(
    gpu: GpuDevice, products: Iterable[tuple[Listed[Cut], Factors]], adapters: Listed[Changes], tiles: torch.Tensor
) -> Iterator[str]:
    """One product of each size. Each of `adapters` has _ROWS_EACH rows, in order."""
    random = torch.Generator().manual_seed(0)
    sizes = {(_shape(cuts[0]), own.most_rank, *first_outputs(cuts)): (cuts, own) for cuts, own in products}
    for cuts, factors in sizes.values():
        if isinstance(cuts[0].matrix, HeadMatrices):
            yield from _head_faults(gpu, cuts[0], factors, adapters, tiles)
            continue
        x = torch.randn(len(adapters) * _ROWS_EACH, len(cuts[0].inputs), generator=random).to(gpu.dtype)
        firsts = first_outputs(cuts)
        adapt(gpu, factors, x.to(gpu.device), out := gpu.zeros(len(x), firsts[-1]), tiles)
        for changes, own, got in zip(adapters, x.float().split(_ROWS_EACH), out.split(_ROWS_EACH), strict=True):
            for cut, first in zip(cuts, firsts, strict=False):
                expected = [_change(changes, cut, own, dtype) for dtype in (torch.float32, gpu.dtype)]
                result = Result(got[:, first : first + cut.outputs], torch.arange(len(own)), cut.matrix.weight.name)
                yield from judge("adapter", gpu, expected, [result])


def _shape(cut: Cut) -> tuple[int, bool | None]:
    return len(cut.inputs), cut.matrix.transposed if isinstance(cut.matrix, HeadMatrices) else None


def _head_faults(
    gpu: GpuDevice, cut: Cut, factors: Factors, adapters: Listed[Changes], tiles: torch.Tensor
) -> Iterator[str]:
    """The same for a matrix that is applied to each head by itself."""
    matrix, random = cut.matrix, torch.Generator().manual_seed(0)
    assert isinstance(matrix, HeadMatrices)
    size, width = matrix.outputs // matrix.heads, len(cut.inputs)
    inputs, outputs = (size, width) if matrix.transposed else (width, size)
    x = torch.randn(len(adapters) * _ROWS_EACH, cut.outputs // size, inputs, generator=random).to(gpu.dtype)
    adapt_heads(factors, x.to(gpu.device), out := gpu.zeros(*x.shape[:2], outputs), tiles, transposed=matrix.transposed)

    def expect(changes: Changes, own: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        whole = _change(changes, cut, torch.eye(width), dtype).unflatten(1, (-1, size))
        product = torch.einsum("ths,whs->thw" if matrix.transposed else "thw,whs->ths", own, whole)
        return product.flatten(1).to(dtype).float()

    for changes, own, got in zip(adapters, x.float().split(_ROWS_EACH), out.split(_ROWS_EACH), strict=True):
        expected = [expect(changes, own, dtype) for dtype in (torch.float32, gpu.dtype)]
        yield from judge("adapter", gpu, expected, [Result(got.flatten(1), torch.arange(len(own)), matrix.weight.name)])


def _change(changes: Changes, cut: Cut, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The change to the whole matrix, for inputs that are zero outside the cut, and then the cut's outputs."""
    if (change := changes.get(cut.matrix.weight.name)) is None:
        return x.new_zeros((len(x), cut.outputs))
    x = F.pad(x, (cut.inputs.start, cut.matrix.layout.inputs - cut.inputs.stop))
    up = select_rows(cut.matrix.rows, 0, change.up.read_floats())[1] * change.scale
    for factor in (change.down.read_floats(), up):
        x = (x @ torch.tensor(factor).to(dtype).float().T).to(dtype).float()
    return x if cut.rows is None else x[:, cut.rows]
