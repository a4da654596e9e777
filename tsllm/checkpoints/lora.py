"""A PEFT LoRA adapter: merged into a model's tensors as their rows are read, or kept beside them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tsllm.checkpoints.folder import Checkpoint, read_tensors
from tsllm.checkpoints.tensors import FLOAT_FORMATS, Tensor, narrowed, tensor_of
from tsllm.errors import ModelError, shown
from tsllm.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# A state dict that was saved directly has the adapter's name in each key, and PEFT's wrappers.
_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.[^.]+)??(?:\.weight|(\.bias))?")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)*(base_model\.model\.)?|(?<=\.)(base_layer|modules_to_save\.[^.]+)\.")
# The keys of config.json that give every matrix of a block a bias.
_BIAS_SWITCHES = {
    "attention_bias": re.compile(r".*\.self_attn\.[qkvo]_proj"),
    "mlp_bias": re.compile(r".*\.mlp\.(gate|up|down)_proj"),
}
# With these, the result is not the base plus a product.
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")
_UNMERGEABLE_VARIANTS = ("use_qalora", "arrow_config", "use_bdlora")
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights
MAX_RANK = 512  # of an adapter that is not merged
_OTHER_BASE = "Give the original model that the adapter was trained on."


@dataclass(frozen=True)
class LowRank:
    """A change to one matrix: scale * up * down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


Changes = Mapping[str, LowRank]  # by the name of a weight


class Adapter:
    """Making one reads its configuration and its header."""

    def __init__(self, folder: Path) -> None:
        files = [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]
        if not files or not (folder / ADAPTER_CONFIG).is_file():
            raise ModelError(f"{folder} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}.")
        self.files = [folder / ADAPTER_CONFIG, files[0]]
        config = self._config = read_json(folder / ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA":
            raise ModelError(f"The adapter is of type {shown(config.get('peft_type'))}, and only LORA is supported.")
        refused = [key for key in (*_UNMERGEABLE, *_UNMERGEABLE_VARIANTS) if config.get(key)]
        if config.get("init_lora_weights", True) not in _KEEPS_THE_BASE:
            refused.append("init_lora_weights")
        if refused:
            raise ModelError(
                f"An adapter with {refused[0]} set to {shown(config[refused[0]])} cannot be merged here, or served. "
                "Merge it with PEFT's merge_and_unload(), and build from the result."
            )
        stored = read_tensors(files[:1]).items()
        self._tensors = {_WRAPPERS.sub("", key): tensor for key, tensor in stored if ".original_module." not in key}
        # PEFT stores the frozen weights of an embedding or a head beside its changes to them.
        self._frozen = {_WRAPPERS.sub("", key) for key, _ in stored if ".base_layer." in key}

    @property
    def base_name(self) -> str:
        """The hub id or the path that its base model was loaded from, if that is recorded."""
        return str(self._config.get("base_model_name_or_path") or "")

    def changes_to(self, matrices: Mapping[str, tuple[int, int]], own_name: Callable[[str], str | None]) -> Changes:
        """What it does to a model whose single matrices have these outputs and inputs. Raises if it does more."""
        factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self._tensors.items():
            name = own_name(key)
            if name is None:
                raise _only_merged(f"It changes {key}, which is outside the language model")
            match = _PART.fullmatch(name)
            if not match and key in self._frozen and matrices.get(name, tensor.shape) == tensor.shape:
                continue
            if not match or match[3] or match[2] not in ("A", "B"):
                raise _only_merged(f"It holds {key}, which is more than a low-rank change to a linear layer")
            if tensor.dtype not in FLOAT_FORMATS:
                raise ModelError(f"The adapter's {key} is {tensor.dtype}, not F32, F16 or BF16.")
            factors[match[1]][match[2]] = tensor
        if not factors:
            raise ModelError(f"{self.files[1]} holds no weights.")
        return {f"{module}.weight": self._low_rank(module, parts, matrices) for module, parts in factors.items()}

    def _low_rank(self, module: str, parts: dict[str, Tensor], matrices: Mapping[str, tuple[int, int]]) -> LowRank:
        (down, up), name = _factors(module, parts.get("A"), parts.get("B")), f"{module}.weight"
        if name not in matrices and ".experts." in name:
            raise _only_merged(f"It changes {name}, which is an expert's")
        if name not in matrices:
            raise _not_in_base(name)
        if matrices[name] != (up.shape[0], down.shape[1]):
            raise _other_shape(name, (up.shape[0], down.shape[1]), str(list(matrices[name])))
        if not 0 < down.shape[0] <= MAX_RANK:
            raise _only_merged(f"Its rank is {down.shape[0]}, and the limit is {MAX_RANK}")
        return LowRank(down, up, self._scale(module, down))

    def add_biases_to(self, checkpoint: Checkpoint) -> None:
        """With lora_bias, give a model the biases that it lacks, as zeros, if its configuration can have them."""
        biased = [match[1] for key in self._tensors if (match := _PART.fullmatch(key)) and match[3]]
        for switch, pattern in _BIAS_SWITCHES.items():
            if checkpoint.config.get(switch) is False and any(map(pattern.fullmatch, biased)):
                checkpoint.config[switch] = True
                for name, weight in list(checkpoint.tensors.items()):
                    if pattern.fullmatch(module := name.removesuffix(".weight")):
                        checkpoint.tensors.setdefault(f"{module}.bias", tensor_of(np.zeros(weight.shape[0])))

    def merged_into(
        self, base: Mapping[str, Tensor], own_name: Callable[[str], str | None] = str, flipped: Container[str] = ()
    ) -> dict[str, Tensor]:
        """The base with the adapter merged in. `own_name` gives a tensor's name there, or None if it will not run."""
        merged = dict(base)
        factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self._tensors.items():
            name = own_name(key)
            if name is None:
                continue
            if tensor.dtype not in FLOAT_FORMATS:
                raise ModelError(f"The adapter's {key} is {tensor.dtype}, not F32, F16 or BF16.")
            if match := _PART.fullmatch(name):
                factors[match[1]]["bias" if match[3] else match[2]] = tensor
            else:  # a module that was trained whole
                _target(base, name, tensor.shape)
                merged[name] = tensor
        for module, parts in factors.items():
            merged[f"{module}.weight"] = self._merge(module, merged, parts, f"{module}.weight" in flipped)
            if "bias" in parts:
                merged[f"{module}.bias"] = self._merge_bias(module, merged, parts)
        return merged

    def _merge_bias(self, module: str, base: Mapping[str, Tensor], parts: dict[str, Tensor]) -> Tensor:
        if f"{module}.bias" not in base:
            raise ModelError(f"The adapter has lora_bias, and this model can have no bias in {module} to take it.")
        bias = _target(base, f"{module}.bias", parts["bias"].shape)
        change = self._scale(module, parts["A"]) * parts["bias"].read_floats()
        return tensor_of(bias.read_floats() + change, bias.dtype)

    def _merge(self, module: str, base: Mapping[str, Tensor], parts: dict[str, Tensor], flipped: bool) -> Tensor:
        prefix = "embedding_" if "embedding_A" in parts else ""
        a, b = _factors(module, parts.get(f"{prefix}A"), parts.get(f"{prefix}B"))
        magnitude = parts.get("magnitude_vector")
        # Embeddings and GPT-2's Conv1D have a row for each input. The config's flag is for all modules at
        # once, so it decides only where the shape cannot.
        shape, name = (b.shape[0], a.shape[1]), f"{module}.weight"
        flipped = bool(flipped or prefix or self._config.get("fan_in_fan_out"))
        if shape[0] != shape[1] and name in base:
            flipped = base[name].shape == shape[::-1]
        weight = _target(base, name, shape[::-1] if flipped else shape)
        if magnitude and (flipped or magnitude.shape != shape[:1]):
            raise ModelError(f"DoRA on {module} cannot be merged here. Use PEFT's merge_and_unload().")
        scale = self._scale(module, a)

        def read(start: int, stop: int) -> np.ndarray:
            if flipped:
                change = a.read_floats().T[start:stop] @ b.read_floats().T
            else:
                change = b.read_floats(start, stop) @ a.read_floats()
            rows = weight.read_floats(start, stop) + scale * change
            if magnitude:
                rows *= (magnitude.read_floats(start, stop) / np.linalg.norm(rows, axis=1))[:, None]
            return narrowed(rows, weight.dtype)

        return Tensor(weight.dtype, weight.shape, read)

    def _scale(self, module: str, a: Tensor) -> float:
        rank = a.shape[0]
        return self._alpha(module) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _alpha(self, module: str) -> float:
        try:
            patterns = self._config.get("alpha_pattern") or {}
            own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            return float(next(own, self._config.get("lora_alpha", 8)))
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise ModelError(f"{ADAPTER_CONFIG} has a lora_alpha or alpha_pattern that is unusable: {error}.") from None


def _factors(module: str, a: Tensor | None, b: Tensor | None) -> tuple[Tensor, Tensor]:
    if not a or not b or len(a.shape) != 2 or b.shape[1:] != a.shape[:1]:
        raise ModelError(f"The adapter has no matching lora_A and lora_B for {module}.")
    return a, b


def _target(base: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in base:
        raise _not_in_base(name)
    if base[name].shape != shape or base[name].dtype not in FLOAT_FORMATS:
        raise _other_shape(name, shape, f"{base[name].dtype} {list(base[name].shape)}")
    return base[name]


def _not_in_base(name: str) -> ModelError:
    return ModelError(f"The adapter changes {name}, which this model does not have. {_OTHER_BASE}")


def _other_shape(name: str, shape: tuple[int, ...], found: str) -> ModelError:
    return ModelError(f"The adapter is for a {name} of shape {list(shape)}, and this model's is {found}. {_OTHER_BASE}")


def _only_merged(reason: str) -> ModelError:
    return ModelError(f"{reason}. Such an adapter cannot be served beside others; merge it in with --adapter.")
