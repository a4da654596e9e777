"""The files of sentence-transformers, which say how a model's hidden states become one vector for a text."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import WEIGHT_FILES, Checkpoint, read_tensors
from tsllm.checkpoints.tensors import Tensor
from tsllm.errors import ModelError, shown
from tsllm.files import read_json, read_json_value

Activation = Callable[[np.ndarray], np.ndarray]

# Each mode, with the flag that older files have for it, in the order in which those are joined.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray
    bias: np.ndarray | None = None
    activation: Activation | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = np.einsum("oi,i->o", self.weight, x)  # not BLAS, whose threads would spin on the engine's cores
        y = y if self.bias is None else y + self.bias
        return np.asarray(self.activation(y) if self.activation else y)


def normalize(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / max(math.sqrt(np.square(x).sum()), 1e-12))


@dataclass(frozen=True)
class SentenceModel:
    """All that lies around the transformer. The defaults are those of a model without these files."""

    modes: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    layers: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()  # that follow the pooling
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name
    lowers_case: bool = False
    dimensions: int | None = None  # that are kept, unless a request says otherwise


def length_limit(checkpoint: Checkpoint) -> int | None:
    """The most tokens of a text that the model is meant for, if its files say."""
    given = _transformer_options(checkpoint.folder).get("max_seq_length")
    given = given or read_json(checkpoint.folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return given if type(given) is int and given > 1 else None


def read_sentence_model(checkpoint: Checkpoint, hidden: int) -> SentenceModel:
    """`hidden` is the size of the transformer's hidden states."""
    folder = checkpoint.folder
    shared = read_json(folder / "config_sentence_transformers.json", optional=True)
    prompts, default, dimensions = (
        shared.get("prompts") or {},
        shared.get("default_prompt_name"),
        shared.get("truncate_dim"),
    )
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise ModelError(f"In config_sentence_transformers.json, prompts is {shown(prompts)}, not texts by name.")
    if default not in (None, *prompts):
        raise ModelError(f"In config_sentence_transformers.json, no prompt has the default name {shown(default)}.")
    is_decoder = str((checkpoint.config.get("architectures") or [""])[0]).endswith("ForCausalLM")
    pools_prompt, size = True, hidden
    layers: list[Callable[[np.ndarray], np.ndarray]] = []
    pooled: tuple[str, ...] = ("lasttoken" if is_decoder else "mean",)
    for kind, place in _modules(folder):
        if kind == "Pooling" and not layers:
            options = read_json(place / "config.json")
            pooled, pools_prompt = _pooling_modes(options), bool(options.get("include_prompt", True))
            size = hidden * len(pooled)
        elif kind == "Dense":
            layers.append(dense := _dense(place, size))
            size = len(dense.weight)
        elif kind == "Normalize":
            layers.append(normalize)
        elif kind != "Dropout" and (kind, place) != ("Transformer", folder):
            raise ModelError(
                f"modules.json has a {shown(kind)} in {shown(place.name)}. tsllm runs a Transformer in the model's own "
                "folder, then Pooling, and then Dense and Normalize."
            )
    lowers_case = bool(_transformer_options(folder).get("do_lower_case"))
    texts = {name: prompt or "" for name, prompt in prompts.items()}
    kept = dimensions if type(dimensions) is int and 0 < dimensions < size else None
    return SentenceModel(pooled, pools_prompt, tuple(layers), texts, default, lowers_case, kept)


def _transformer_options(folder: Path) -> dict[str, Any]:
    return next(map(read_json, sorted(folder.glob("sentence_*_config.json"))), {})


def _modules(folder: Path) -> Iterator[tuple[str, Path]]:
    """The name of each one's class, and its folder."""
    listed = read_json_value(folder / "modules.json") if (folder / "modules.json").exists() else []
    for module in listed if isinstance(listed, list) else [listed]:
        kind, place = (module.get(key) if isinstance(module, dict) else None for key in ("type", "path"))
        if not isinstance(kind, str) or not isinstance(place, str) or "/" in place or place == "..":
            raise ModelError(f"modules.json has {shown(module)}, not a module with a type and a folder beside it.")
        yield kind.rpartition(".")[2], folder / place


def _pooling_modes(options: dict[str, Any]) -> tuple[str, ...]:
    given = options.get("pooling_mode") or [mode for mode, flag in _MODES.items() if options.get(flag)] or "mean"
    modes = tuple(map(str, given if isinstance(given, list) else [given]))
    if unknown := set(modes) - _MODES.keys():
        raise ModelError(f"The pooling mode {shown(min(unknown))} is not one of {', '.join(_MODES)}.")
    return modes


def _dense(place: Path, inputs: int) -> Linear:
    options = read_json(place / "config.json")
    activation = str(options.get("activation_function", "Tanh")).rpartition(".")[2]
    is_of_tokens = options.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if activation not in _ACTIVATIONS or options.get("use_residual") or is_of_tokens:
        raise ModelError(
            f"{place.name} is not a plain layer on the pooled vector, followed by one of {', '.join(_ACTIVATIONS)}."
        )
    files = [place / name for name in WEIGHT_FILES[::2] if (place / name).is_file()]
    tensors: Mapping[str, Tensor] = read_tensors(files[:1]) if files else {}
    weight, bias = tensors.get("linear.weight"), tensors.get("linear.bias")
    if not weight or weight.shape[1:] != (inputs,) or (bias and bias.shape != weight.shape[:1]):
        raise ModelError(f"{place.name} has no weights for a linear layer with {inputs} inputs.")
    return Linear(weight.read_floats(), bias.read_floats() if bias else None, _ACTIVATIONS[activation])
