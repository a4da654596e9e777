"""What `--lora` can keep beside a model's weights: low-rank changes to single matrices, and nothing else."""

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor, narrowed
from tsllm.checkpoints.lora import Adapter, Changes, LowRank, not_in_base, other_shape, renamed
from tsllm.checkpoints.parameters import Slot, Weights
from tsllm.errors import ModelError
from tsllm.loading.merging import is_unreachable

MAX_RANK = 512
_MORE = "which is more than a low-rank change to a linear layer"


def changes_of(adapter: Adapter, weights: Weights, *, compares_matrices: bool = True) -> Changes:
    """Raises if the adapter does more. PEFT saves copies of some frozen tensors, which must equal the model's."""
    slots = {name: slot for slot in weights.slots for name in slot.names}

    def own_name(key: str) -> str | None:
        if is_unreachable(key, weights):
            return None
        if (name := weights.adapted_name(key)) is None:
            raise _only_merged(f"It changes {key}, which is outside the language model")
        if name not in slots:
            raise _only_merged(f"It changes {name}, which is an expert's") if ".experts." in name else not_in_base(name)
        return name

    changes = {name: change for name, (_, change) in renamed(adapter.changes, own_name).items()}
    for name, change in changes.items():
        _check_change(name, change, slots[name])
    for name, (key, tensor) in renamed(adapter.whole, own_name).items():
        slot = slots[name]
        if tensor.shape != slot.shape:
            raise other_shape(name, tensor.shape, str(list(slot.shape)))
        if slot.layout and key not in adapter.wrapped:
            raise _only_merged(f"It holds {key}, {_MORE}")
        if (compares_matrices or not slot.layout) and not _is_copy(tensor, slot, weights):
            raise _only_merged(f"It holds a trained {key}, {_MORE}")
    if not changes:
        raise _only_merged("It changes no linear layer that this model runs")
    return changes


def _check_change(name: str, change: LowRank, slot: Slot) -> None:
    module = name.removesuffix(".weight")
    parts = {"embedding_A": change.of_embedding, "magnitude_vector": change.magnitude, "B.bias": change.bias}
    if more := [part for part, value in parts.items() if value]:
        raise _only_merged(f"It holds {module}.lora_{more[0]}, {_MORE}")
    if not slot.layout or len(slot.shape) != 2:
        raise _only_merged(f"It changes {name}, which is not one of the matrices of the layers or the head")
    if (shape := (change.up.shape[0], *change.down.shape[1:])) != (slot.layout.outputs, slot.layout.inputs):
        raise other_shape(name, shape, str([slot.layout.outputs, slot.layout.inputs]))
    if change.rank > MAX_RANK:
        raise _only_merged(f"Its rank is {change.rank}, and the limit is {MAX_RANK}")


def _is_copy(tensor: Tensor, slot: Slot, weights: Weights) -> bool:
    """Either may have been rounded to 16 bits. A quantized matrix shows only whether a row was replaced."""
    weight = slot.weight
    if slot.layout and slot.layout.flipped and weight.quantization:  # it is held transposed
        whole = tensor.read_floats().T
        tensor = Tensor("F32", whole.shape, lambda start, stop: whole[start:stop])
    for span in tensor.chunks():
        theirs = tensor.read_floats(*span)
        if weight.scales:
            ours = weight.widen(weight.tensor.read(*span), weight.scales.read(*span), theirs.shape[1])
        else:
            ours = weight.tensor.read_floats(*span)
        if weight.scales or (slot.layout and weights.scheme):
            is_same = (np.abs(ours - theirs).mean(1) <= np.abs(theirs).mean(1) / 2 + 1e-4).all()
        else:
            is_same = _is_rounding(theirs, ours) or _is_rounding(ours, theirs)
        if not is_same:
            return False
    return True


def _is_rounding(rounded: np.ndarray, exact: np.ndarray) -> bool:
    in_bfloat16 = (narrowed(exact, "BF16").astype("<u4") << 16).view("<f4")
    return any(np.array_equal(rounded, each) for each in (exact, in_bfloat16, narrowed(exact, "F16")))


def _only_merged(reason: str) -> ModelError:
    return ModelError(f"{reason}. Such an adapter cannot be served beside others; merge it in with --adapter.")
