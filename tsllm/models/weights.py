"""Matches a description's parameters to a checkpoint's tensors, in any layout that the family is published in."""

import functools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, TensorType, check_tensor, no_place_for
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.parameters import CONVERTED, Parameter, Slot, with_ties_filled
from tsllm.checkpoints.parameters import Weights as BaseWeights
from tsllm.checkpoints.quantization import Weight
from tsllm.checkpoints.quantized.coded import as_matrices, joined
from tsllm.checkpoints.shards import join_shards
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Matrix, NgramEmbedding, Rows, Vector
from tsllm.models.description import Description
from tsllm.models.ngrams import NgramHash, read_hash
from tsllm.models.registry import describe
from tsllm.native.abi import NativeError, library

logger = logging.getLogger(__name__)

# Where checkpoints have put a decoder.
_ROOTS = "model|backbone|bert|roberta|distilbert|mpnet|nomic_bert|gte|new"
_DECODER = re.compile(rf"(({_ROOTS})\.)?((language|text)_model\.)?(model\.)?(?P<rest>.*)", re.DOTALL)
# Mixtral and others number an expert's matrices.
_NUMBERED, _SIDES = re.compile(r"(\.experts\.[0-9]+\.)w([123])\."), {"1": "gate_proj", "2": "down_proj", "3": "up_proj"}
# For each fused parameter of all experts, the matrices of one expert that go into it.
_PER_EXPERT = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class DescribedWeights(BaseWeights):
    """A slot for each parameter of the description. Making one reads only the files' headers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: str | None,
        adapter: Adapter | None = None,
        *,
        in_bfloat16: bool | None = False,
        keeps_fp8: bool = False,
        task: str = "generate",
        description: Description | None = None,
    ) -> None:
        """`description` is for weights that are more, or other, than the model that config.json describes."""
        description = self.description = description or describe(checkpoint.config, task=task)
        self.vocab_size, self.max_positions, self.task = description.vocab, description.max_positions, task
        ties = description.ties()
        parameters = [parameter for tie in ties for parameter in tie]
        self._prefixes = {  # by the first part of the rest of a name
            each.name.removeprefix(description.prefix).partition(".")[0]: description.prefix
            * each.name.startswith(description.prefix)
            for each in parameters
        }

        tensors = {self._own_name(name) or name: tensor for name, tensor in checkpoint.tensors.items()}
        tensors = with_ties_filled(_split(tensors, dict(description.splits)), ties)
        if adapter:
            tensors = adapter.merged_into(tensors, self.adapted_name)
        for parameter in parameters:
            if len(parameter.shape) == 3 and parameter.layout and not checkpoint.config.get(CONVERTED):
                _fuse_experts(parameter, tensors)
            join_shards(parameter, tensors)
        super().__init__(ties, tensors, checkpoint, quantization, in_bfloat16=in_bfloat16, keeps_fp8=keeps_fp8)
        self._by_name = {name: slot for slot in self.slots for name in slot.names}
        self._check_leftovers()

    @functools.cached_property
    def hashes(self) -> dict[NgramEmbedding, NgramHash]:
        return {block: read_hash(block, self.slot) for block in self.description.parts(NgramEmbedding)}

    def slot(self, parameter: Parameter) -> Slot:
        return self._by_name[parameter.name]

    def adapted_name(self, published: str) -> str | None:
        has_other_parts = self.description.prefix != "model."
        return self._own_name(published) or (None if has_other_parts else published)

    def replace_weights(self, weights: Iterable[Weight]) -> None:
        """Put each in the place of the one that has its name."""
        new = {weight.name: weight for weight in weights}
        self.slots = [replace(slot, weight=new.get(slot.weight.name, slot.weight)) for slot in self.slots]
        self._by_name = {name: slot for slot in self.slots for name in slot.names}

    def unrotate(self) -> None:
        """For the GPU's kernels, which take activations as they are, and so need no rotation to round them."""
        try:
            if "int8_rotated" in self.formats:
                library()
        except NativeError:
            raise UnsuitedError("int8 must be rounded again, by a native library that does not load here") from None
        self.replace_weights(slot.weight.unrotated(slot.layout.inputs) for slot in self.slots if slot.layout)

    def floats(self, vector: Vector) -> np.ndarray:
        stored = self._read(vector.stored) if vector.stored else np.zeros(vector.size, np.float32)
        return np.asarray((stored + np.float32(vector.offset)) * np.float32(vector.scale))

    def bias(self, matrix: Matrix) -> np.ndarray | None:
        """The matrix's part of its bias, with the experts' end to end."""
        return select_rows(matrix.rows, 0, self._read(matrix.bias))[1] if matrix.bias else None

    def _read(self, parameter: Parameter) -> np.ndarray:
        return self.slot(parameter).weight.tensor.read_floats().reshape(-1)

    def _own_name(self, published: str) -> str | None:
        """The description's name for a tensor of the decoder, or None for any other."""
        match = _DECODER.fullmatch(published)
        assert match
        name = _NUMBERED.sub(lambda found: f"{found[1]}{_SIDES[found[2]]}.", match["rest"])
        for old, new in self.description.renames:
            name = name.replace(old, new)
        if (prefix := self._prefixes.get(name.partition(".")[0])) is None:
            return None
        return prefix + name

    def _check_leftovers(self) -> None:
        """Towers and other whole modules may be left over, but no part of the decoder."""
        used, spare = self._used_names(), self.description.spare_tensors
        left = [name for name in self._tensors if name not in used and not name.endswith("inv_freq")]
        left = sorted(name for name in left if not name.removeprefix(self.description.prefix).startswith(spare))
        for name in left:
            if self._own_name(name):
                raise no_place_for(name)
        if left and self.description.prefix == "model.":
            logger.info("%s has no use for %d of the tensors, such as %s", self.description.name, len(left), left[0])


def select_rows(rows: Rows | None, start: int, chunk: np.ndarray) -> tuple[int, np.ndarray]:
    """Select one part's rows from a chunk of a fused matrix that begins at row `start`.

    Returns the index of the first selected row within that part, and the rows. If the part has pieces, the chunk must
    be the whole matrix; `place_rows` takes any chunk.
    """
    if rows is None:
        return start, chunk
    if rows.pieces:
        assert start == 0
        return 0, np.concatenate([select_rows(piece, 0, chunk)[1] for piece in _pieces(rows)])
    periods, within = divmod(start, rows.period)
    before = periods * rows.run + min(max(within - rows.first, 0), rows.run)
    offsets = np.arange(start, start + len(chunk)) % rows.period - rows.first
    return before, chunk[(offsets >= 0) & (offsets < rows.run)]


def place_rows(rows: Rows | None, total: int, start: int, chunk: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """As `select_rows`, for each piece of the part. `total` is the number of rows of the fused matrix."""
    if rows is None or not rows.pieces:
        return [select_rows(rows, start, chunk)]
    placed = []
    for piece in _pieces(rows):
        first, own = select_rows(piece, start, chunk)
        placed.append(((piece.first - rows.first) * (total // rows.period) + first, own))
    return placed


def _pieces(rows: Rows) -> list[Rows]:
    return [Rows(rows.first + sum(rows.pieces[:i]), run, rows.period) for i, run in enumerate(rows.pieces)]


def _split(tensors: dict[str, Tensor], splits: dict[str, tuple[str, ...]]) -> dict[str, Tensor]:
    """Divide the weights and biases of modules that are published fused, and that transformers holds apart."""
    result = {}
    for name, tensor in tensors.items():
        *path, module, ending = name.split(".") if splits and "." in name else ("", "")
        if module not in splits or not tensor.shape or not tensor.is_readable:
            result[name] = tensor
            continue
        for part, rows in zip(
            splits[module], np.array_split(np.arange(tensor.shape[0]), len(splits[module])), strict=True
        ):
            result[".".join([*path, part, ending])] = joined([tensor], rows)
    return result


def _fuse_experts(parameter: Parameter, tensors: dict[str, Tensor]) -> None:
    """Give the parameter its own shape if it is published one expert at a time, or transposed."""
    name, (count, outputs, inputs) = parameter.name, parameter.shape
    if found := tensors.get(name):
        if found.shape != parameter.shape and found.shape == (count, inputs, outputs):
            tensors[name] = Tensor(found.dtype, parameter.shape, lambda *rows: found.read(*rows).swapaxes(1, 2))
        return
    names = list(_expert_names(name, count))
    if names[0] not in tensors:
        return
    dtype, each = tensors[names[0]].dtype, len(names) // count
    expected = TensorType(dtype if dtype in FLOAT_FORMATS else "F32, F16 or BF16", (outputs // each, inputs))
    for part in names:
        check_tensor(part, tensors.get(part), expected)
    tensors[name] = as_matrices(joined([tensors.pop(part) for part in names]), count)


def _expert_names(fused: str, count: int) -> Iterator[str]:
    module, _, own = fused.rpartition(".")
    return (f"{module}.{expert}.{part}.weight" for expert in range(count) for part in _PER_EXPERT[own])
