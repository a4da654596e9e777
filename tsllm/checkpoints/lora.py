"""A PEFT LoRA adapter: merged into a model's tensors as their rows are read, or kept beside them."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from tsllm.checkpoints.folder import Checkpoint, read_tensors
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, narrowed, tensor_of
from tsllm.checkpoints.lora_config import ADAPTER_CONFIG, LoraConfig
from tsllm.errors import ModelError

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# A state dict that was saved directly has the adapter's name in each key, and PEFT's wrappers.
_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.[^.]+)??(?:\.weight|(\.bias))?")
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)*(base_model\.model\.)?|(?<=\.)(base_layer|modules_to_save(\.[^.]+)?)\."
)
# What PEFT saves and does not run: a module that a trained copy replaces, and the state of two ways to train.
_NEVER_RUN = re.compile(r"\.original_module\.|\.lora_(velora_embed|monteclora_sampler)\b")
# The keys of config.json that give every matrix of a block a bias.
_BIAS_SWITCHES = {
    "attention_bias": re.compile(r".*\.self_attn\.[qkvo]_proj"),
    "mlp_bias": re.compile(r".*\.mlp\.(gate|up|down)_proj"),
}
_OTHER_BASE = "Give the original model that the adapter was trained on."


@dataclass(frozen=True)
class LowRank:
    """A change to one matrix: scale * up * down."""

    down: Tensor  # [rank, inputs], and then a convolution's kernel
    up: Tensor  # [outputs, rank]
    scale: float
    of_embedding: bool = False
    bias: Tensor | None = None  # lora_bias's, which is scaled too
    magnitude: Tensor | None = None  # DoRA's

    @property
    def rank(self) -> int:
        return self.down.shape[0]


Changes = Mapping[str, LowRank]  # by the name of a weight
Item = TypeVar("Item", Tensor, LowRank)


class Adapter:
    """Making one reads its configuration and its header. Its names are those of the model that it was trained on."""

    def __init__(self, folder: Path) -> None:
        files = [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]
        if not files or not (folder / ADAPTER_CONFIG).is_file():
            raise ModelError(f"{folder} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}.")
        self.folder, self.files, self.config = folder, [folder / ADAPTER_CONFIG, files[0]], LoraConfig(folder)
        self.whole: dict[str, Tensor] = {}  # which replace the model's: trained biases and modules, and frozen copies
        self.wrapped: set[str] = set()  # those of them that are of a module with a low-rank change
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in read_tensors(files[:1]).items():
            if _NEVER_RUN.search(key):
                continue
            if tensor.dtype not in FLOAT_FORMATS:
                raise ModelError(f"The adapter's {key} is {tensor.dtype}, not F32, F16 or BF16.")
            match = _PART.fullmatch(name := _WRAPPERS.sub("", key))
            place, part = (modules[match[1]], match[2] + (match[3] or "")) if match else (self.whole, name)
            if part in place and not tensor.equals(place[part]):
                raise ModelError(f"{files[0]} holds {key} and another tensor for its place. Save one adapter alone.")
            place[part] = tensor
            if ".base_layer." in key:
                self.wrapped.add(name)
        self.changes = {f"{module}.weight": self._low_rank(module, parts) for module, parts in modules.items()}
        if not self.names:
            raise ModelError(f"{files[0]} holds no weights.")

    @property
    def names(self) -> list[str]:
        """Of the model's tensors that it changes."""
        return [*self.changes, *self.whole]

    def _low_rank(self, module: str, parts: dict[str, Tensor]) -> LowRank:
        prefix = "embedding_" * ("embedding_A" in parts)
        down, up = parts.get(f"{prefix}A"), parts.get(f"{prefix}B")
        rank = down.shape[0] if down and len(down.shape) > 1 else 0
        if not (down and up and rank) or up.shape[1:] != (rank, *[1] * len(down.shape[2:])):
            raise ModelError(f"The adapter has no matching lora_A and lora_B for {module}.")
        optional = {"B.bias": self.config.lora_bias, "magnitude_vector": self.config.use_dora}
        expected = {f"{prefix}A", f"{prefix}B", *(part for part, is_on in optional.items() if is_on)}
        if odd := sorted(expected ^ parts.keys()):
            has, wants = ("has", "has no place for") if odd[0] in parts else ("lacks", "calls for")
            raise ModelError(f"The adapter {has} {module}.lora_{odd[0]}, which its {ADAPTER_CONFIG} {wants}.")
        scale = self.config.scale(module, rank)
        return LowRank(down, up, scale, bool(prefix), parts.get("B.bias"), parts.get("magnitude_vector"))

    def add_biases_to(self, checkpoint: Checkpoint) -> None:
        """With lora_bias, give a model the biases that it lacks, as zeros, if its configuration can have them."""
        biased = [name.removesuffix(".weight") for name, change in self.changes.items() if change.bias]
        for switch, pattern in _BIAS_SWITCHES.items():
            if checkpoint.config.get(switch) is False and any(map(pattern.fullmatch, biased)):
                checkpoint.config[switch] = True
                for name, weight in list(checkpoint.tensors.items()):
                    if pattern.fullmatch(module := name.removesuffix(".weight")):
                        checkpoint.tensors.setdefault(f"{module}.bias", tensor_of(np.zeros(weight.shape[0])))

    def merged_into(
        self, base: Mapping[str, Tensor], own_name: Callable[[str], str | None] = str, flipped: Container[str] = ()
    ) -> dict[str, Tensor]:
        """The base with the adapter merged in.

        `own_name` gives a tensor's name there, or None if it is of another part of the model, for which the caller
        must account. `flipped` has the matrices with a row for each input, as GPT-2's Conv1D has.
        """
        merged = dict(base)
        for name, (key, tensor) in renamed(self.whole, own_name).items():
            replaced = _target(base, name, tensor.shape)
            # PEFT loads a wrapped module's weight in place, so that what is tied to it changes too.
            tied = [other for other in base if base[other] is replaced] if key in self.wrapped else [name]
            merged |= dict.fromkeys(tied, tensor)
        for name, (_, change) in renamed(self.changes, own_name).items():
            merged[name] = _merged_weight(merged, name, change, change.of_embedding or name in flipped)
            if change.bias:
                bias = f"{name.removesuffix('.weight')}.bias"
                merged[bias] = _merged_bias(merged, bias, change.bias, change.scale)
        return merged


def renamed(items: Mapping[str, Item], own_name: Callable[[str], str | None]) -> dict[str, tuple[str, Item]]:
    """Each item that has a name in the model, under that name, with its name in the adapter."""
    found: dict[str, tuple[str, Item]] = {}
    for key, item in items.items():
        if (name := own_name(key)) in found:
            raise ModelError(f"The adapter changes {name} twice: as {found[name][0]}, and as {key}.")
        if name is not None:
            found[name] = key, item
    return found


def _merged_weight(base: Mapping[str, Tensor], name: str, change: LowRank, is_flipped: bool) -> Tensor:
    down, up, magnitude = change.down, change.up, change.magnitude
    shape = (up.shape[0], *down.shape[1:])
    weight = _target(base, name, shape[::-1] if is_flipped else shape)
    if magnitude and (is_flipped or len(shape) > 2 or magnitude.shape != shape[:1]):
        raise ModelError(f"DoRA on {name} cannot be merged here. Use PEFT's merge_and_unload().")

    def read(start: int, stop: int) -> np.ndarray:
        rows = weight.read_floats(start, stop)
        if is_flipped:
            product = down.read_floats().T[start:stop] @ up.read_floats().T
        else:
            product = up.read_floats(start, stop).reshape(-1, change.rank) @ down.read_floats().reshape(change.rank, -1)
        rows = rows + change.scale * product.reshape(rows.shape)
        if magnitude:
            rows *= (magnitude.read_floats(start, stop) / np.linalg.norm(rows, axis=1))[:, None]
        return narrowed(rows, weight.dtype)

    return Tensor(weight.dtype, weight.shape, read)


def _merged_bias(base: Mapping[str, Tensor], name: str, change: Tensor, scale: float) -> Tensor:
    if name not in base:
        raise ModelError(f"The adapter has lora_bias, and this model can have no {name} to take it.")
    bias = _target(base, name, change.shape)
    return tensor_of(bias.read_floats() + scale * change.read_floats(), bias.dtype)


def _target(base: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in base:
        raise not_in_base(name)
    if base[name].shape != shape or base[name].dtype not in FLOAT_FORMATS:
        raise other_shape(name, shape, f"{base[name].dtype} {list(base[name].shape)}")
    return base[name]


def not_in_base(name: str) -> ModelError:
    return ModelError(f"The adapter changes {name}, which this model does not have. {_OTHER_BASE}")


def other_shape(name: str, shape: tuple[int, ...], found: str) -> ModelError:
    return ModelError(f"The adapter is for a {name} of shape {list(shape)}, and this model's is {found}. {_OTHER_BASE}")
