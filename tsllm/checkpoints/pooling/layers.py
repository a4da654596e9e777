"""The modules of sentence-transformers that follow the pooling. Each takes one vector and gives one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tsllm.checkpoints.folder import WEIGHT_FILES, read_tensors
from tsllm.checkpoints.pooling.keys import ConfigKeys
from tsllm.errors import ModelError

Layer = Callable[[np.ndarray], np.ndarray]

ACTIVATIONS: dict[str, Layer | None] = {
    "Identity": None,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray
    bias: np.ndarray | None = None
    activation: Layer | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = np.einsum("oi,i->o", self.weight, x)  # not BLAS, whose threads would spin on the engine's cores
        y = y if self.bias is None else y + self.bias
        return np.asarray(self.activation(y) if self.activation else y)


def followed_by(layers: tuple[Layer, ...], layer: Layer) -> tuple[Layer, ...]:
    """Two matrices with nothing between them become one if that is smaller. EmbeddingGemma's shrink to an eighth."""
    last = layers[-1] if layers else None
    if not (isinstance(last, Linear) and isinstance(layer, Linear)) or last.bias is not None or last.activation:
        return *layers, layer
    if len(layer.weight) * last.weight.shape[1] >= layer.weight.size + last.weight.size:
        return *layers, layer
    return *layers[:-1], Linear(layer.weight @ last.weight, layer.bias, layer.activation)


def normalize(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / max(math.sqrt(np.square(x).sum()), 1e-12))


def layer_norm(weight: np.ndarray, bias: np.ndarray, eps: float) -> Layer:
    return lambda x: (x - x.mean()) / math.sqrt(x.var() + eps) * weight + bias


def softcap(cap: float) -> Layer:
    return lambda logits: np.asarray(np.tanh(logits / cap) * cap)


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Of the first of two answers."""
    return np.asarray(logits[:1] - logits[1:])


def torch_class(path: str) -> str | None:
    """The name of a class of torch's, from the path that a file has for it."""
    return path.rpartition(".")[2] if path.startswith("torch.") else None


def read_dense(place: Path, keys: ConfigKeys, inputs: int) -> tuple[Layer, int]:
    """The layer, and its number of outputs."""
    path = keys.take("activation_function", str) or "torch.nn.Tanh"
    if (activation := torch_class(path)) not in ACTIVATIONS:
        raise keys.error("activation_function", path, f"not one of torch's {', '.join(ACTIVATIONS)}")
    keys.ignore("in_features")
    outputs = keys.take("out_features", int) or 0
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if keys.take("bias", bool) is not False:
        shapes["linear.bias"] = (outputs,)
    if (has_residual := keys.take("use_residual", bool)) and outputs != inputs:
        shapes["residual.weight"] = (outputs, inputs)
    weights = _read_weights(place, shapes, f"a linear layer with {inputs} inputs")
    linear = Linear(weights["linear.weight"], weights.get("linear.bias"), ACTIVATIONS[str(activation)])
    if not has_residual:
        return linear, outputs
    shortcut: Layer = Linear(weights["residual.weight"]) if outputs != inputs else np.asarray
    return lambda x: linear(x) + shortcut(x), outputs


def read_layer_norm(place: Path, keys: ConfigKeys, size: int) -> Layer:
    keys.ignore("dimension")
    weights = _read_weights(place, {"norm.weight": (size,), "norm.bias": (size,)}, f"a norm of {size} inputs")
    return layer_norm(weights["norm.weight"], weights["norm.bias"], 1e-5)


def _read_weights(place: Path, shapes: Mapping[str, tuple[int, ...]], layer: str) -> dict[str, np.ndarray]:
    files = [place / name for name in WEIGHT_FILES[::2] if (place / name).is_file()]
    tensors = read_tensors(files[:1]) if files else {}
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise ModelError(f"{place.name} has no weights for {layer}, as its config.json describes it.")
    return {name: tensor.read_floats() for name, tensor in tensors.items()}
