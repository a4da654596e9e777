"""Nemotron-H, dense and with experts."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.mamba2 import mamba_names, restore_mamba
from tsllm.checkpoints.formats.gguf.restoring import (
    Config,
    Layer,
    change,
    restore_shapes,
    rotate_halves,
    split_attention,
)
from tsllm.checkpoints.formats.gguf.source import Json, Source
from tsllm.checkpoints.quantized.coded import as_matrices
from tsllm.errors import ModelError

_SIGMOID = 2  # as an expert_gating_func
# A tensor that only one kind of layer has, and that kind's letter in hybrid_override_pattern.
_LETTERS = {"ssm_a": "M", "attn_output.weight": "*", "ffn_up.weight": "-", "ffn_gate_inp.weight": "E"}
_NAMES = mamba_names("mixer") | {
    "attn_norm": "norm",
    **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{f"ffn_{side}": f"mixer.{side}_proj" for side in ("up", "down")},
    **{f"ffn_{side}_shexp": f"mixer.shared_experts.{side}_proj" for side in ("up", "down")},
    **{f"ffn_{side}_exps.weight": f"mixer.experts.{side}_proj" for side in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}


def _nemotron_h(s: Source) -> Json:
    """The converter writes keys for RoPE, which the model does not have."""
    s.keys.require("attention.scale", 0)
    s.rope()
    eps = s.keys.get("attention.layer_norm_epsilon")
    pattern = "".join(_letter(s, index) for index in range(s.layers))
    config = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": s.keys.get("attention.layer_norm_rms_epsilon", eps),
        "intermediate_size": s.tensors[f"blk.{pattern.index('-')}.ffn_up.weight"].num_rows if "-" in pattern else ...,
        "mlp_bias": s.has("ffn_up.bias") or s.has("ffn_up_shexp.bias"),
        "mamba_num_heads": s.keys["ssm.time_step_rank"],
        "mamba_head_dim": s.keys["ssm.inner_size"] // s.keys["ssm.time_step_rank"],
        "n_groups": s.keys["ssm.group_count"],
        "ssm_state_size": s.keys["ssm.state_size"],
        "conv_kernel": s.keys["ssm.conv_kernel"],
        "use_conv_bias": s.has("ssm_conv1d.bias"),
        "use_bias": s.has("ssm_in.bias"),
        "rms_norm_eps": ...,
        "rope_parameters": ...,
    }
    experts = _experts(s)  # the converter can write their keys for a model that has none
    return decoder(s, config | (experts if "E" in pattern else {}), rotates_a_part=True)


def _letter(s: Source, index: int) -> str:
    letters = [letter for name, letter in _LETTERS.items() if f"blk.{index}.{name}" in s.tensors]
    if len(letters) != 1:
        raise ModelError(f"The GGUF file's layer {index} is not one of Mamba-2, attention, an MLP and experts.")
    return letters[0]


def _experts(s: Source) -> Json:
    s.keys.require("expert_gating_func", 0, _SIGMOID)
    groups = s.keys.get("expert_group_count") or 1
    return s.routed("n_routed_experts") | {
        "moe_shared_expert_intermediate_size": s.keys.get("expert_shared_feed_forward_length"),
        "moe_latent_size": s.keys.get("moe_latent_size") or None,
        "routed_scaling_factor": s.keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": s.keys.get("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": s.keys.get("expert_group_used_count") or groups,
    }


def _stack_experts(layer: Layer, config: Config) -> None:
    change(layer, r"ffn_(up|down)_exps\.weight", lambda tensor: as_matrices(tensor, config["n_routed_experts"]))


_NEMOTRON_H = Architecture(
    _nemotron_h,
    _NAMES,
    {"token_embd": "model.embeddings", "output_norm": "model.norm_f"},
    layer_steps=(split_attention, rotate_halves, restore_shapes, restore_mamba, _stack_experts),
)
ARCHITECTURES = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_H)
