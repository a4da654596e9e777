"""Gives GGUF's tensors their transformers names and forms, as their architecture says."""

import re
from collections.abc import Mapping

from tsllm.checkpoints.formats.gguf.architecture import LAYER_NAMES, MODEL_NAMES, Architecture
from tsllm.checkpoints.formats.gguf.restoring import Config, Layer
from tsllm.checkpoints.formats.safetensors import Tensor, no_place_for
from tsllm.errors import ModelError, shown

_IN_THE_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_NEXTN = ("eh_proj", "enorm", "hnorm", "shared_head_norm")


def renamed(architecture: Architecture, tensors: Layer, config: Config, block_count: int) -> dict[str, Tensor]:
    """`block_count` includes the layers that predict further tokens, of which the first is the prediction head."""
    layers: list[Layer] = [{} for _ in range(config["num_hidden_layers"] + 1)]
    result: dict[str, Tensor] = {}
    tensors, table = dict(tensors), {**MODEL_NAMES, **architecture.model_names}
    for step in architecture.model_steps:
        step(tensors, config)
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"blk\.([0-9]+)\.(.*)", name)):
            result |= {} if name.startswith(_IN_THE_CONFIG) else {translated(name, table): tensor}
        elif int(match[1]) >= block_count:
            raise no_place_for(name)
        elif int(match[1]) < len(layers):
            layers[int(match[1])][match[2]] = tensor
    for index, layer in enumerate(layers[:-1]):
        result |= _renamed_layer(architecture, layer, architecture.layer_prefix.format(index), config)
    return result | _prediction_head(architecture, layers[-1], config)


def _renamed_layer(architecture: Architecture, layer: Layer, prefix: str, config: Config) -> dict[str, Tensor]:
    for step in architecture.layer_steps:
        step(layer, config)
    table = {**LAYER_NAMES, **architecture.layer_names}
    return {prefix + translated(name, table): tensor for name, tensor in layer.items()}


def _prediction_head(architecture: Architecture, layer: Layer, config: Config) -> dict[str, Tensor]:
    """The model runs without it, so one that is not whole is left out."""
    if not (head := architecture.prediction_head):
        return {}
    prefix, names = head.prefix.format(config["num_hidden_layers"]), head.names
    try:
        own = {f"{prefix}{new}.weight": layer[f"nextn.{old}.weight"] for old, new in zip(_NEXTN, names, strict=True)}
        rest = {name: tensor for name, tensor in layer.items() if not name.startswith("nextn.")}
        return own | _renamed_layer(architecture, rest, prefix + head.layer_prefix, config)
    except (KeyError, ValueError, ModelError):
        return {}


def translated(name: str, table: Mapping[str, str]) -> str:
    module, _, ending = name.rpartition(".")
    if name not in table and module not in table:
        raise ModelError(f"The GGUF file has a tensor {shown(name)}, for which its architecture has no place here.")
    return table.get(name) or f"{table[module]}.{ending}"
