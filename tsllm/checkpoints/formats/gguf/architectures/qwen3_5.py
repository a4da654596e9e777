"""Qwen3.5, dense and with experts."""

from functools import partial

import numpy as np

from tsllm.checkpoints.formats.gguf.architecture import SIDES, Architecture, PredictionHead
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import (
    Config,
    Layer,
    fuse_experts,
    norms_minus_one,
    restore_shapes,
    split_attention,
    transposed,
)
from tsllm.checkpoints.formats.gguf.source import Json, Source, kinds
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.quantized.coded import joined, with_columns

NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{side}_shexp": f"mlp.shared_expert.{side}_proj" for side in SIDES},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
HEAD = PredictionHead("mtp.", "layers.0.", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"))


def _qwen35(s: Source) -> Json:
    config = s.taken(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    config["linear_value_head_dim"] = s.keys["ssm.inner_size"] // s.keys["ssm.time_step_rank"]
    config["layer_types"] = kinds([f"blk.{i}.ssm_a" in s.tensors for i in range(s.layers)], "linear_attention")
    config["rope_parameters"] = {"partial_rotary_factor": 1.0} | s.rope()
    if not s.keys.get("expert_count"):
        return decoder(s, config | {"model_type": "qwen3_5_text"}, rotates_a_part=True)
    shared = s.taken(shared_expert_intermediate_size="expert_shared_feed_forward_length")
    return decoder(s, config | {"model_type": "qwen3_5_moe_text"} | s.routed() | shared, rotates_a_part=True)


def regroup_value_heads(layer: Layer, config: Config) -> None:
    """GGUF has every key head's first value head, then every second; transformers has each one's together."""
    if "ssm_a" not in layer:
        return
    keys, values, size = (config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "value_head_dim"))
    before = 2 * keys * config["linear_key_head_dim"]
    for name, (first, second, cut) in {
        "attn_qkv_gate.weight": ("attn_qkv", "attn_gate", before + values * size),
        "ssm_beta_alpha.weight": ("ssm_beta", "ssm_alpha", values),
    }.items():
        if merged := layer.pop(name, None):
            layer[f"{first}.weight"] = joined([merged], np.arange(cut))
            layer[f"{second}.weight"] = joined([merged], np.arange(cut, merged.num_rows))
    heads, channels = transposed(1, values // keys, keys), transposed(1, values // keys, keys, size)
    orders = dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"), heads)
    orders |= dict.fromkeys(
        ("attn_qkv.weight", "ssm_conv1d.weight"), np.concatenate([np.arange(before), before + channels])
    )
    for name, order in (orders | {"attn_gate.weight": channels}).items():
        layer[name] = joined([layer[name]], order)
    layer["ssm_out.weight"] = with_columns(layer["ssm_out.weight"], channels)
    layer["ssm_a"] = tensor_of(np.log(-layer["ssm_a"].read_floats()))


_QWEN3_5 = Architecture(
    _qwen35,
    NAMES,
    model_steps=(norms_minus_one,),
    layer_steps=(partial(split_attention, is_gated=True), regroup_value_heads, fuse_experts, restore_shapes),
    prediction_head=HEAD,
)
ARCHITECTURES = dict.fromkeys(("qwen35", "qwen35moe"), _QWEN3_5)
