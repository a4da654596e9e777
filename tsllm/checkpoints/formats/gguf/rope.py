"""From GGUF's RoPE keys and tensors to config.json's rope_parameters."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.errors import ModelError

Json = dict[str, Any]


def rope_parameters(keys: MetadataKeys, tensors: Mapping[str, Tensor]) -> Json:
    """As in llama.cpp, a factor with no type is linear, and one of 0 is none."""
    options: Json = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10_000.0)}
    keys.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind, scale = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.attn_factor", 1.0)
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1.0
    if kind == "yarn":
        options |= _yarn(keys, factor, scale)
    elif kind != "none" and factor != 1:
        options |= {"rope_type": "linear", "factor": factor}

    listed: Json = {}
    if "rope_factors_long.weight" in tensors or "rope_factors_short.weight" in tensors:
        listed = {"rope_type": "longrope", "original_max_position_embeddings": trained_length(keys)}
        listed |= {f"{k}_factor": tensors[f"rope_factors_{k}.weight"].read_floats().tolist() for k in ("short", "long")}
        listed["attention_factor"] = scale
    elif "rope_freqs.weight" in tensors:
        listed = _llama3(tensors["rope_freqs.weight"].read_floats().astype(float), options["rope_theta"])
    if listed and options["rope_type"] != "default":
        raise ModelError(
            f"The GGUF file scales RoPE both by a tensor and by {keys.prefix}rope.scaling.factor, and tsllm does one."
        )
    options |= listed
    if options["rope_type"] not in ("yarn", "longrope"):
        keys.require("rope.scaling.attn_factor", 1)
    return options


def trained_length(keys: MetadataKeys) -> int:
    return int(keys.get("rope.scaling.original_context_length") or keys["context_length"])


def _yarn(keys: MetadataKeys, factor: float, scale: float) -> Json:
    options: Json = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained_length(keys)}
    for name in ("beta_fast", "beta_slow", "truncate"):
        if (value := keys.get(f"rope.scaling.yarn_{name}")) is not None:
            options[name] = value
    growth = 0.1 * math.log(max(factor, 1))
    usual = (1 + growth) / (1 + growth * keys.get("rope.scaling.yarn_log_multiplier", 0))
    # The converter puts two keys of config.json here. attention_factor replaces the usual factor, and is above 1.
    # attn_factor is not, and neither transformers nor llama.cpp applies it.
    stated = keys.get("rope.scaling.yarn_attn_factor", 0)
    return options | {"attention_factor": scale * (stated if stated > 1 else usual)}


def _llama3(divisors: np.ndarray, base: float) -> Json:
    """The file has each frequency's divisor. Between 1 and the factor, their inverses lie on a line."""
    trained = 8192
    turns = trained / (2 * math.pi) * base ** -np.linspace(0, 1, len(divisors), endpoint=False)
    if (divisors == 1).all():
        return {}
    factor, low, high = float(divisors.max()), 1.0, 4.0
    share = (1 / divisors - 1 / factor) / (1 - 1 / factor or 1)
    if (between := (share > 0) & (share < 1)).sum() > 1:
        width, low = map(float, np.polyfit(share[between], turns[between], 1))
        high = low + width
    if not np.allclose(np.clip((turns - low) / (high - low), 0, 1), share, atol=1e-4):
        raise ModelError("The GGUF file's rope_freqs are not those of Llama 3's scaling.")
    scaling = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return scaling | {"rope_type": "llama3", "original_max_position_embeddings": trained}
