"""Copies matrices to the GPU, several as one, in the layouts of kernels/weights.py."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F

from tsllm.checkpoints.lora import Changes
from tsllm.checkpoints.quantization import BLOCK, Weight
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights, select_rows
from tsllm.native.abi import round_up
from tsllm.native.runtime import Runtime
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.adapters import ENTRY_FIELDS
from tsllm.runners.gpu.kernels.weights import CHUNK, Packed

_ALIGNED = 16  # rows, so that each matrix's outputs start where wide loads can


@dataclass(frozen=True, eq=False)
class Cut:
    """The part of a matrix that one rank holds. None is all."""

    matrix: Matrix
    rows: np.ndarray | range | None = None
    columns: range | None = None
    experts: range | None = None

    @property
    def outputs(self) -> int:
        return self.matrix.outputs if self.rows is None else len(self.rows)

    @property
    def inputs(self) -> range:
        return self.columns or range(self.matrix.layout.inputs)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """Its own of a number for each of the matrix's rows, as [experts, outputs]."""
        own = numbers.reshape(-1, self.matrix.outputs)
        own = own[self.experts.start : self.experts.stop] if self.experts else own
        return own if self.rows is None else own[:, self.rows]


def first_outputs(cuts: Sequence[Cut]) -> list[int]:
    """Where each starts among the outputs of their merged product, and where that ends."""
    return list(accumulate((round_up(cut.outputs, _ALIGNED) for cut in cuts), initial=0))


def kind_of(weight: Weight) -> tuple[str, bool, tuple[int, ...]]:
    """Matrices of one kind can be merged."""
    levels = weight.levels if weight.quantization == "int4" else ()
    return weight.quantization or "floats", weight.format == "int4_offset", levels


def least_columns(weight: Weight) -> int:
    """A cut's columns must be a multiple of this."""
    return CHUNK if weight.quantization == "fp8" else BLOCK if weight.quantization else 1


def pack(gpu: GpuDevice, weights: DescribedWeights, runtime: Runtime | None, cuts: Sequence[Cut]) -> Packed:
    """Cuts of one kind, with the same inputs. A tensor that several of them come from is read once."""
    sources = {slot: slot.matrices for slot in (weights.slot(cut.matrix.weight) for cut in cuts)}
    form, has_offsets, levels = kind_of(next(iter(sources.values())))
    firsts, columns = first_outputs(cuts), cuts[0].inputs
    count, outputs = len(cuts[0].experts or range(cuts[0].matrix.layout.count)), firsts[-1]
    all_rows, chunks = count * outputs, -(-len(columns) // CHUNK)
    is_coarse = math.gcd(CHUNK, columns.start, *(each.scale_columns for each in sources.values())) == CHUNK
    group, factors_dtype = (CHUNK, torch.float32) if is_coarse else (BLOCK, gpu.dtype)

    shape, dtype = {
        "floats": ((all_rows, len(columns)), gpu.dtype),
        "int8": ((all_rows, chunks * CHUNK), torch.int8),
        "fp8": ((all_rows, chunks * CHUNK), torch.uint8),
        "int4": ((chunks, all_rows, CHUNK // 2), torch.uint8),
    }[form]
    values = gpu.zeros(*shape, dtype=dtype)
    factors = gpu.zeros((form != "floats") + has_offsets, chunks, all_rows, CHUNK // group, dtype=factors_dtype)
    bias = np.zeros(all_rows, np.float32)
    places = {slot: np.full(weight.tensor.num_rows, -1) for slot, weight in sources.items()}
    for cut, first in zip(cuts, firsts, strict=False):
        own_places = places[weights.slot(cut.matrix.weight)]
        targets = np.arange(count)[:, None] * outputs + first + np.arange(cut.outputs)
        own_places[cut.of(select_rows(cut.matrix.rows, 0, np.arange(len(own_places)))[1])] = targets
        if columns.start == 0 and (own_bias := weights.bias(cut.matrix)) is not None:  # a sum over ranks has it once
            bias[targets] = cut.of(own_bias)

    for slot, weight in sources.items():
        for start, stored, scales in weight.rows(runtime):
            targets = places[slot][start : start + len(stored)]
            if not (kept := targets >= 0).any():
                continue
            rows, own = torch.from_numpy(targets[kept]).to(gpu.device), slice(None) if kept.all() else kept
            widened = _values(gpu, weight, stored[own], columns)
            values[..., rows, :] = widened.to(dtype)
            if scales is not None:
                firsts_of_groups = columns.start + np.arange(0, chunks * CHUNK, group)  # the padding repeats the last
                groups = np.minimum(firsts_of_groups, columns.stop - 1) // weight.scale_columns
                spread = torch.from_numpy(scales[own].reshape(len(rows), scales.shape[1], -1)[:, groups])
                factors[:, :, rows] = (
                    spread.to(gpu.device, factors_dtype).unflatten(1, (chunks, -1)).permute(3, 1, 0, 2)
                )

    if form == "fp8":
        assert gpu.fp8
        if gpu.fp8 == torch.float8_e4m3fnuz:  # AMD's: the same bits are half as much, and -0 is NaN
            values.masked_fill_(values == 0x80, 0)
            factors *= 2
        values = values.view(gpu.fp8)
    own_scales, own_offsets = (*factors, None, None)[:2]
    own_bias = torch.from_numpy(bias).to(gpu.device, gpu.dtype) if bias.any() else None
    return Packed(form, count, outputs, len(columns), values, own_scales, own_offsets, own_bias, levels)


def _values(gpu: GpuDevice, weight: Weight, stored: np.ndarray, columns: range) -> torch.Tensor:
    rows = torch.from_numpy(stored if stored.flags.writeable else stored.copy()).to(gpu.device)
    if weight.quantization == "int4":
        rows = torch.stack([rows & 15, rows >> 4], -1).flatten(1)
    rows = rows[:, columns.start : columns.stop]
    if not weight.quantization:
        return rows.view(torch.bfloat16) if weight.tensor.dtype == "BF16" else rows
    rows = F.pad(rows, (0, -len(columns) % CHUNK))
    if weight.quantization != "int4":
        return rows
    low, high = rows.unflatten(1, (-1, 2, CHUNK // 2)).unbind(2)
    return (low | high << 4).transpose(0, 1)


@dataclass(frozen=True)
class PackedChanges:
    """One adapter's changes to the matrices of one merged product. Each takes only the memory of its own rank."""

    values: torch.Tensor  # flat: each down as [rank, inputs], and each scaled up as [rank, outputs]
    entries: torch.Tensor  # its row of the kernels' table, which points into `values`
    most_rank: int
    most_outputs: int


def pack_changes(gpu: GpuDevice, changes: Changes, cuts: Sequence[Cut]) -> PackedChanges | None:
    """None if the adapter changes none of these matrices."""
    entries, pieces, size = np.zeros((len(cuts), ENTRY_FIELDS), np.int64), [], 0

    def place(factor: np.ndarray) -> int:
        nonlocal size
        pieces.append(np.pad(factor.ravel(), (0, -factor.size % _ALIGNED)))
        size += len(pieces[-1])
        return size - len(pieces[-1])

    downs: dict[str, int] = {}  # the parts of a fused matrix share theirs
    for entry, cut, first in zip(entries, cuts, first_outputs(cuts), strict=False):
        if change := changes.get(name := cut.matrix.weight.name):
            if name not in downs:
                downs[name] = place(change.down.read_floats()[:, cut.inputs.start : cut.inputs.stop])
            up = select_rows(cut.matrix.rows, 0, change.up.read_floats())[1] * np.float32(change.scale)
            entry[:] = change.rank, downs[name], place((up if cut.rows is None else up[cut.rows]).T), first, cut.outputs
    if not pieces:
        return None
    values = torch.from_numpy(np.concatenate(pieces)).to(gpu.device, gpu.dtype, copy=True)  # a copy is aligned
    entries[:, 1:3] = values.data_ptr() + values.itemsize * entries[:, 1:3]
    most_rank, most_outputs = int(entries[:, 0].max()), int(entries[:, 4].max())
    return PackedChanges(values, torch.from_numpy(entries).to(gpu.device), most_rank, most_outputs)
