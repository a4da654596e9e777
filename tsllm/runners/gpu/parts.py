"""A description's matrices and vectors on the GPU, and how they are divided among ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from tsllm.checkpoints.lora import Changes
from tsllm.models.blocks import LayerNorm, Matrix, Norm, Vector
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.adapters import ENTRY_FIELDS, Factors, adapt
from tsllm.runners.gpu.kernels.norms import NO_NORM, LoadedNorm
from tsllm.runners.gpu.kernels.products import Groups, Multiplier
from tsllm.runners.gpu.kernels.weights import Packed
from tsllm.runners.gpu.packing import Cut, PackedChanges, first_outputs, kind_of, least_columns, pack, pack_changes


@dataclass(frozen=True)
class Shard:
    """One of several equal parts of a block."""

    rank: int = 0
    ranks: int = 1

    def of(self, count: int, each: int = 1) -> range:
        """Its own of `count` runs of `each` places. Where runs are fewer than ranks, several ranks have each."""
        first = self.rank * count // self.ranks
        return range(first * each, (first + max(1, count // self.ranks)) * each)


WHOLE = Shard()


class AdaptableProduct:
    """The adapters' changes to one merged product. `factors` is replaced only when the kernels' launches change."""

    def __init__(self, gpu: GpuDevice, cuts: Sequence[Cut]) -> None:
        self._gpu, self.cuts = gpu, cuts
        self.factors: Factors | None = None
        self._loaded: dict[int, PackedChanges] = {}  # by the adapter's number

    def add(self, number: int, changes: PackedChanges | None, room: int) -> None:
        """`changes` is None if the adapter leaves this product alone. The table gets room for so many adapters."""
        if changes:
            self._loaded[number] = changes
        if not (loaded := self._loaded):
            self.factors = None
            return
        most = max(each.most_rank for each in loaded.values()), max(each.most_outputs for each in loaded.values())
        factors, new = self.factors, {number: changes} if changes else {}
        if not factors or (len(factors.table), factors.most_rank, factors.most_outputs) != (room, *most):
            factors, new = (
                Factors(self._gpu.zeros(room, len(self.cuts), ENTRY_FIELDS, dtype=torch.int64), *most),
                loaded,
            )
        for own_number, own in new.items():
            factors.table[own_number - 1] = own.entries
        self.factors = factors

    def remove(self, number: int) -> None:
        """The launches stay as they are until the next `add`, since the next adapter often needs the same ones."""
        if self._loaded.pop(number, None) and self.factors and number <= len(self.factors.table):
            self.factors.table[number - 1].zero_()


@dataclass(frozen=True)
class _Product:
    packed: Packed
    adapters: AdaptableProduct
    columns: dict[int, slice]  # of each matrix, by its place among the projection's


class Projection:
    """Matrices with the same inputs, as one product for each format among them."""

    def __init__(self, parts: "Parts", cuts: Sequence[Cut | None], dtype: torch.dtype | None) -> None:
        self._gpu, self._multiply, self._dtype, self._count = parts.gpu, parts.multiply, dtype, len(cuts)
        by_kind: dict[object, dict[int, Cut]] = defaultdict(dict)
        for place, cut in enumerate(cuts):
            if cut:
                by_kind[kind_of(parts.weights.slot(cut.matrix.weight).weight)][place] = cut
        self._products = []
        for own in by_kind.values():
            merged = list(own.values())
            firsts = zip(own.items(), first_outputs(merged), strict=False)
            columns = {place: slice(first, first + cut.outputs) for (place, cut), first in firsts}
            self._products.append(_Product(parts.packed(merged), parts.adaptable_product(merged), columns))

    def __call__(
        self, x: torch.Tensor, adapted: torch.Tensor | None, groups: Groups | None = None
    ) -> list[torch.Tensor]:
        """A view of each matrix's outputs, or None for one that is absent. `adapted` has the adapters' tiles."""
        results: list[torch.Tensor] = [None] * self._count
        for product in self._products:
            packed = product.packed
            if packed.format == "floats" and not groups and not self._dtype:
                out = F.linear(x, packed.values, packed.bias)
            else:
                out = self._multiply(packed, x, groups, self._dtype)
            if adapted is not None and (factors := product.adapters.factors):
                adapt(self._gpu, factors, x, out, adapted)
            for place, columns in product.columns.items():
                results[place] = out[:, columns]
        return results


class Parts:
    """Loads what a block asks for, and counts the memory."""

    def __init__(
        self,
        gpu: GpuDevice,
        weights: DescribedWeights,
        runtime: Runtime | None = None,
        adapters: Sequence[Changes] = (),
        share: Shard = WHOLE,
    ) -> None:
        self.gpu, self.weights, self.runtime, self.adapters, self.share = gpu, weights, runtime, adapters, share
        self.multiply = Multiplier(gpu)
        self.nbytes = 0
        self.adaptable: list[AdaptableProduct] = []  # one for each merged product
        self._norms: dict[Norm | LayerNorm, LoadedNorm] = {}
        self._whole: dict[object, Packed] = {}  # so that a tied head is the embedding

    @property
    def adapted(self) -> list[tuple[Sequence[Cut], Factors]]:
        """Each merged product that an adapter changes."""
        return [(each.cuts, each.factors) for each in self.adaptable if each.factors]

    def projection(self, *matrices: Matrix | Cut | None, dtype: torch.dtype | None = None) -> Projection:
        """`dtype` is that of the outputs, if it is not the GPU's."""
        return Projection(self, [Cut(each) if isinstance(each, Matrix) else each for each in matrices], dtype)

    def packed(self, cuts: Sequence[Cut]) -> Packed:
        cut, key = cuts[0], object()
        if len(cuts) == 1 and cut.rows is cut.columns is cut.experts is None:
            key = self.weights.slot(cut.matrix.weight), cut.matrix.rows, cut.matrix.bias
        if key not in self._whole:
            packed = self._whole[key] = pack(self.gpu, self.weights, self.runtime, cuts)
            self._count(packed.values, packed.scales, packed.offsets, packed.bias)
        return self._whole[key]

    def adaptable_product(self, cuts: Sequence[Cut]) -> AdaptableProduct:
        """With the adapters that the model starts with."""
        self.adaptable.append(product := AdaptableProduct(self.gpu, cuts))
        for number, changes in enumerate(self.adapters, 1):
            product.add(number, packed := pack_changes(self.gpu, changes, cuts), len(self.adapters))
            self._count(packed.values if packed else None)
        return product

    def floats(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self.gpu.device)
        self._count(tensor)
        return tensor

    def vector(self, vector: Vector | None, own: np.ndarray | range | None = None) -> torch.Tensor | None:
        return vector and self.floats(self.weights.floats(vector)[slice(None) if own is None else own])

    def norm(self, norm: Norm | LayerNorm | None) -> LoadedNorm:
        if norm and norm not in self._norms:
            bias = self.vector(norm.bias) if isinstance(norm, LayerNorm) else None
            self._norms[norm] = LoadedNorm(self.vector(norm.weight), float(norm.eps), bias)
        return self._norms[norm] if norm else NO_NORM

    def share_of(self, *counts: int, then: Matrix | None = None) -> Shard:
        """This rank's share if the counts divide among the ranks, and the inputs of `then` too. Otherwise the whole."""
        ranks = self.share.ranks
        columns = ranks * least_columns(self.weights.slot(then.weight).weight) if then else 1
        divides = all(count % ranks == 0 for count in counts) and (not then or then.layout.inputs % columns == 0)
        return self.share if divides else WHOLE

    def _count(self, *tensors: torch.Tensor | None) -> None:
        self.nbytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
