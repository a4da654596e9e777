"""How far a kernel's result may lie from the reference's.

How much rounding matters depends on the weights: large biases in the keys can move attention by tens of percent. So the
reference computes everything twice, the second time with the GPU's roundings, and a kernel may differ from the first
result by a few times as much as the second does.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from tsllm.models.blocks import LayerNorm, Matrix, Norm
from tsllm.runners.bounds import rounding_bound
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.reference.tensors import LazyTensors

_MARGIN = 4  # times the reference's own error from rounding
_WORST_VALUE = 5  # times a row's error, for the largest among many
_ROWS_AT_ONCE = 1024


class ReferenceTensors(LazyTensors):
    """The reference's weights. In a copy made by `rounding`, they and the results of products and norms are rounded."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.weights, parts.runtime, parts.adapters)
        self._dtype, self._fp8 = torch.float32, None

    def rounding(self, gpu: GpuDevice) -> "ReferenceTensors":
        tensors = copy.copy(self)
        tensors._dtype, tensors._fp8 = gpu.dtype, gpu.fp8
        return tensors

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self._dtype).float()

    def rows(self, matrix: Matrix, start: int, stop: int) -> torch.Tensor:
        return self.rounded(super().rows(matrix, start, stop))

    def linear(self, matrix: Matrix, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        if self._fp8 and self._weights.slot(matrix.weight).weight.quantization == "fp8":
            scales = x.abs().amax(1, keepdim=True).clamp(min=1e-20) / torch.finfo(self._fp8).max
            x = (x / scales).to(self._fp8).float() * scales
        return self.rounded(super().linear(matrix, self.rounded(x), expert))

    def norm(self, norm: Norm | LayerNorm | None, x: torch.Tensor) -> torch.Tensor:
        return self.rounded(super().norm(norm, x))


class Result(NamedTuple):
    """What a kernel gave in one step."""

    got: torch.Tensor  # further rows than `rows` has are padding
    rows: torch.Tensor  # the reference's row for each
    where: str


def judge(name: str, gpu: GpuDevice, references: Iterable[torch.Tensor], results: Iterable[Result]) -> Iterator[str]:
    """`references` are the exact result and the rounded one. The worst row of each step counts, and its worst value."""
    exact, rounded = (each.to(gpu.device) for each in references)
    sizes = _rms(exact, 1)
    sizes = sizes.clamp(min=max(1e-20, float(sizes.median())))
    # A channel that is far larger than the rest has errors that are too.
    value_sizes = (sizes * _rms(exact / sizes, 0).clamp(min=1)).maximum(exact.abs())

    def errors(got: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """[rows, 2]: of each row as a whole, and of its worst value."""
        gaps = (got.float() - exact[rows]).abs()
        return torch.stack([_rms(gaps / sizes[rows], 1)[:, 0], (gaps / value_sizes[rows]).amax(1)], 1)

    noise = errors(rounded, torch.arange(len(exact), device=gpu.device)).nan_to_num(0, 0)
    least, every_row = rounding_bound(gpu.dtype), []
    bounds = max(least, _MARGIN * noise[:, 0].max()), max(_WORST_VALUE * least, _MARGIN * noise[:, 1].max())
    for got, rows, where in results:
        pieces = zip(got[: len(rows)].split(_ROWS_AT_ONCE), rows.to(gpu.device).split(_ROWS_AT_ONCE), strict=True)
        own = torch.cat([errors(*piece) for piece in pieces]).nan_to_num(torch.inf, torch.inf)
        every_row.append(own[:, 0])
        for error, bound, what in zip(own.amax(0), bounds, ("a row", "a value"), strict=True):
            if error > bound:
                yield fault(name, f"by {error:.1%} in {what} of {where}, where rounding explains {bound:.1%}")
    # A few rows that rounding moves far must not excuse an error in all the others.
    if (error := torch.cat(every_row).median()) > max(least, _MARGIN * noise[:, 0].median()):
        yield fault(name, f"by {error:.1%} in most rows")


def fault(name: str, how: str) -> str:
    return f"its {name} kernels differ from the reference {how}"


def _rms(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.square().mean(dim, keepdim=True).sqrt()
