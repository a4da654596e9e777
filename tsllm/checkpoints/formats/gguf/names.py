"""Gives GGUF's tensors their transformers names, and undoes the changes that llama.cpp's converter made to them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor, no_place_for, tensor_of
from tsllm.checkpoints.quantized.coded import as_matrices, joined, with_columns
from tsllm.errors import ModelError, shown

Layer = dict[str, Tensor]  # by GGUF's names, without the layer's number

_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_IN_THE_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_SIDES = ("gate", "up", "down")
# A name with its ending stands for one tensor, and one without for a weight and its bias.
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{side}": f"mlp.{side}_proj" for side in _SIDES},
    **{f"ffn_{side}_exps.weight": f"mlp.experts.{side}_proj" for side in ("gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{side}_shexp": f"mlp.shared_expert.{side}_proj" for side in _SIDES},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_BY_FAMILY: dict[str, dict[str, str]] = {
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA
    | {
        **{f"ffn_{side}_exps.weight": f"experts.{side}_proj" for side in ("gate_up", "down")},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in "12"},
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "glm4_moe": {f"ffn_{side}_shexp": f"mlp.shared_experts.{side}_proj" for side in _SIDES}
    | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"},
    "gpt_oss": {f"ffn_{side}_exps.bias": f"mlp.experts.{side}_proj_bias" for side in ("gate_up", "down")}
    | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    "granitemoe": {f"ffn_{side}_exps.weight": f"block_sparse_moe.experts.{side}_proj" for side in ("gate_up", "down")}
    | {"ffn_gate_inp": "block_sparse_moe.router"},
    "lfm2": {
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        "attn_output": "self_attn.out_proj",
        **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
        **{f"ffn_{side}": f"feed_forward.{name}" for side, name in zip(_SIDES, ("w1", "w3", "w2"), strict=True)},
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    },
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
}
_NEXTN = ("eh_proj", "enorm", "hnorm", "shared_head_norm")
# Where a family has its prediction head, where that has its layer, and its names for the tensors in _NEXTN.
_QWEN3_5_HEAD = "mtp.", "layers.0.", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_PREDICTION_HEADS = {
    "glm4_moe": ("model.layers.{}.", "", ("eh_proj", "enorm", "hnorm", "shared_head.norm")),
    "qwen3_5_text": _QWEN3_5_HEAD,
    "qwen3_5_moe_text": _QWEN3_5_HEAD,
}
# These rotate neighbouring dimensions in GGUF, where transformers rotates a head's two halves.
_ROTATES_NEIGHBOURS = ("llama", "mistral", "ministral3", "mixtral", "smollm3", "granite", "granitemoe")
_NORMS_PLUS_ONE = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def renamed(tensors: Mapping[str, Tensor], config: Mapping[str, Any], block_count: int) -> dict[str, Tensor]:
    """`block_count` includes the layers that predict further tokens, of which the first is the prediction head."""
    layers: list[Layer] = [{} for _ in range(config["num_hidden_layers"] + 1)]
    result: dict[str, Tensor] = {}
    family = config["model_type"]
    for name, tensor in tensors.items():
        if family in _NORMS_PLUS_ONE and name.endswith("norm.weight") and "ssm_norm" not in name:
            tensor = tensor_of(tensor.read_floats() - 1)
        if not (match := re.fullmatch(r"blk\.([0-9]+)\.(.*)", name)):
            result |= {} if name.startswith(_IN_THE_CONFIG) else {_translated(name, _MODEL): tensor}
        elif int(match[1]) >= block_count:
            raise no_place_for(name)
        elif int(match[1]) < len(layers):
            layers[int(match[1])][match[2]] = tensor
    for index, layer in enumerate(layers[:-1]):
        result |= _renamed_layer(layer, f"model.layers.{index}.", config)
    return result | _prediction_head(layers[-1], config)


def _renamed_layer(layer: Layer, prefix: str, config: Mapping[str, Any]) -> dict[str, Tensor]:
    _restore(layer, config)
    table = _LAYER | _BY_FAMILY.get(config["model_type"], {})
    return {prefix + _translated(name, table): tensor for name, tensor in layer.items()}


def _prediction_head(layer: Layer, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model runs without it, so one that is not whole is left out."""
    if config["model_type"] not in _PREDICTION_HEADS:
        return {}
    prefix, layer_prefix, names = _PREDICTION_HEADS[config["model_type"]]
    prefix = prefix.format(config["num_hidden_layers"])
    try:
        own = {f"{prefix}{new}.weight": layer[f"nextn.{old}.weight"] for old, new in zip(_NEXTN, names, strict=True)}
        rest = {name: tensor for name, tensor in layer.items() if not name.startswith("nextn.")}
        return own | _renamed_layer(rest, prefix + layer_prefix, config)
    except (KeyError, ValueError, ModelError):
        return {}


def _translated(name: str, table: Mapping[str, str]) -> str:
    module, _, ending = name.rpartition(".")
    if name not in table and module not in table:
        raise ModelError(f"The GGUF file has a tensor {shown(name)}, for which its architecture has no place here.")
    return table.get(name) or f"{table[module]}.{ending}"


def _restore(layer: Layer, config: Mapping[str, Any]) -> None:
    def change(names: str, how: Callable[[Tensor], Tensor]) -> None:
        layer.update({name: how(tensor) for name, tensor in layer.items() if re.fullmatch(names, name)})

    if "attn_output.weight" in layer and config["model_type"] != "phi3":
        _split_attention(layer, is_gated=config["model_type"].startswith("qwen3_5"))
    if config["model_type"] in _ROTATES_NEIGHBOURS:
        pairs = config["head_dim"] // 2
        change(r"attn_[qk]\.\w+", lambda tensor: joined([tensor], _transposed(tensor.num_rows // 2 // pairs, pairs, 2)))
    if "ssm_a" in layer:
        _regroup_value_heads(layer, config)
    if "ffn_gate_inp.weight" in layer:
        _fuse_experts(layer, is_gpt_oss=config["model_type"] == "gpt_oss")
    change(r"(ssm_conv1d|shortconv\.conv)\.weight", lambda tensor: tensor_of(tensor.read_floats()[:, None]))
    change(r"ffn_gate_inp_shexp\.weight", _as_one_row)


def _as_one_row(vector: Tensor) -> Tensor:
    return replace(tensor_of(vector.read_floats().reshape(1, -1)), origin=vector.origin)


def _split_attention(layer: Layer, *, is_gated: bool) -> None:
    """The converter can put the queries, the keys and the values in one matrix."""
    queries = layer["attn_output.weight"].shape[1] * (2 if is_gated else 1)
    for ending in ("weight", "bias"):
        if fused := layer.pop(f"attn_qkv.{ending}", None):
            parts = np.split(np.arange(fused.num_rows), [queries, (queries + fused.num_rows) // 2])
            layer |= {f"attn_{name}.{ending}": joined([fused], rows) for name, rows in zip("qkv", parts, strict=True)}


def _transposed(outer: int, first: int, second: int, inner: int = 1) -> np.ndarray:
    """The order that swaps the middle two of four dimensions."""
    return np.arange(outer * first * second * inner).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()


def _fuse_experts(layer: Layer, *, is_gpt_oss: bool) -> None:
    """gpt-oss has its gate's and its up projection's rows in turn, and its matrices transposed."""
    count = layer["ffn_gate_inp.weight"].num_rows
    if gate := layer.pop("ffn_gate_exps.weight", None):
        runs = gate.num_rows if is_gpt_oss else count
        order = _transposed(1, 2, runs, gate.num_rows // runs)
        layer["ffn_gate_up_exps.weight"] = joined([gate, layer.pop("ffn_up_exps.weight")], order)
    if gate := layer.pop("ffn_gate_exps.bias", None):
        both = np.stack([gate.read_floats(), layer.pop("ffn_up_exps.bias").read_floats()], axis=-1)
        layer["ffn_gate_up_exps.bias"] = tensor_of(both.reshape(count, -1))
    for name in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
        layer[name] = as_matrices(layer[name], count, flipped=is_gpt_oss)


def _regroup_value_heads(layer: Layer, config: Mapping[str, Any]) -> None:
    """GGUF has every key head's first value head, then every second; transformers has each one's together."""
    keys, values, size = (config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "value_head_dim"))
    before = 2 * keys * config["linear_key_head_dim"]
    for name, (first, second, cut) in {
        "attn_qkv_gate.weight": ("attn_qkv", "attn_gate", before + values * size),
        "ssm_beta_alpha.weight": ("ssm_beta", "ssm_alpha", values),
    }.items():
        if merged := layer.pop(name, None):
            layer[f"{first}.weight"] = joined([merged], np.arange(cut))
            layer[f"{second}.weight"] = joined([merged], np.arange(cut, merged.num_rows))
    heads, channels = _transposed(1, values // keys, keys), _transposed(1, values // keys, keys, size)
    orders = dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"), heads)
    orders |= dict.fromkeys(
        ("attn_qkv.weight", "ssm_conv1d.weight"), np.concatenate([np.arange(before), before + channels])
    )
    for name, order in (orders | {"attn_gate.weight": channels}).items():
        layer[name] = joined([layer[name]], order)
    layer["ssm_out.weight"] = with_columns(layer["ssm_out.weight"], channels)
    layer["ssm_a"] = tensor_of(np.log(-layer["ssm_a"].read_floats()))
