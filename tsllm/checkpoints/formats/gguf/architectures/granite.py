"""Granite: dense, with experts, and with Mamba-2."""

from tsllm.checkpoints.formats.gguf.architecture import SIDES, Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.mamba2 import mamba_names, restore_mamba
from tsllm.checkpoints.formats.gguf.restoring import LLAMA_STEPS, Config, Layer
from tsllm.checkpoints.formats.gguf.source import Json, Source, kinds
from tsllm.checkpoints.quantized.coded import joined

NAMES = {f"ffn_{side}_exps.weight": f"block_sparse_moe.experts.{side}_proj" for side in ("gate_up", "down")}
NAMES |= {"ffn_gate_inp": "block_sparse_moe.router"} | mamba_names("mamba")
NAMES |= {"ffn_gate_up_shexp": "shared_mlp.input_linear", "ffn_down_shexp": "shared_mlp.output_linear"}


def granite(s: Source) -> Json:
    """As in llama.cpp, a scale of 0 is none, and `finetuned` says whether there is RoPE."""
    config = {
        "attention_multiplier": s.keys.get("attention.scale") or s.head_dim**-0.5,
        "embedding_multiplier": s.keys.get("embedding_scale") or 1.0,
        "residual_multiplier": s.keys.get("residual_scale") or 1.0,
        "logits_scaling": s.keys.get("logit_scale") or 1.0,
    }
    routed = s.experts("num_local_experts") if s.keys.get("expert_count") else {}
    if dense := s.tensors.get("blk.0.ffn_up.weight"):  # Granite 4's feed_forward_length is of experts that it lacks
        config["intermediate_size"] = dense.num_rows
    rotates, has_mamba = s.keys.get("rope.scaling.finetuned", True), s.has("ssm_a")
    if rotates and not has_mamba and not s.has("ffn_up_shexp.weight"):
        return decoder(s, config | {"model_type": "granitemoe" if routed else "granite"} | routed)

    shared = s.tensors.get("blk.0.ffn_up_shexp.weight") if routed else dense
    config |= {"shared_intermediate_size": shared.num_rows if shared else 0} | (routed or {"num_local_experts": 0})
    if rotates and not has_mamba:
        return decoder(s, config | {"model_type": "granitemoeshared"})
    config |= {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if rotates else "nope",
        "layer_types": kinds([f"blk.{i}.ssm_a" in s.tensors for i in range(s.layers)], "linear_attention"),
    }
    return decoder(s, config | (_mamba(s) if has_mamba else {"mamba_n_heads": 1, "mamba_expand": 1}))


def _mamba(s: Source) -> Json:
    expand, rest = divmod(s.keys["ssm.inner_size"], s.keys["embedding_length"])
    if rest:
        raise s.keys.refusal("ssm.inner_size", "which for Granite must be a multiple of embedding_length")
    return {
        "mamba_expand": expand,
        "mamba_n_heads": s.keys["ssm.time_step_rank"],
        "mamba_n_groups": s.keys["ssm.group_count"],
        "mamba_d_state": s.keys["ssm.state_size"],
        "mamba_d_conv": s.keys["ssm.conv_kernel"],
        "mamba_conv_bias": s.has("ssm_conv1d.bias"),
        "mamba_proj_bias": s.has("ssm_in.bias"),
    }


def fuse_shared_mlp(layer: Layer, config: Config) -> None:
    """In a file without experts, it has the names of a plain MLP."""
    if config.get("shared_intermediate_size"):
        ending = "_shexp" if config["num_local_experts"] else ""
        gate, up, down = (layer.pop(f"ffn_{side}{ending}.weight") for side in SIDES)
        layer |= {"ffn_gate_up_shexp.weight": joined([gate, up]), "ffn_down_shexp.weight": down}


_GRANITE = Architecture(granite, NAMES, layer_steps=(*LLAMA_STEPS, restore_mamba, fuse_shared_mlp))
ARCHITECTURES = dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE)
