"""Granite with sliding windows, dense and with experts."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures.granite import NAMES, granite
from tsllm.checkpoints.formats.gguf.restoring import LLAMA_STEPS
from tsllm.checkpoints.formats.gguf.source import Json, Source

# The shared MLP's gate and up projection are one tensor.
_NAMES = NAMES | {"attn_sinks.weight": "self_attn.sinks", "ffn_up_shexp": "shared_mlp.input_linear"}


def _granite_swa(s: Source) -> Json:
    """As in llama.cpp, the layers that have RoPE share one."""
    s.keys.require("rope.scaling.finetuned", True)
    rotates = s.each("attention.rope_pattern") if "attention.rope_pattern" in s.keys else [True] * s.layers
    config, shared = granite(s), s.tensors.get("blk.0.ffn_down_shexp.weight")
    if s.keys.get("expert_count"):
        config["shared_intermediate_size"] = shared.shape[1] if shared else 0
    return config | {
        "model_type": "granitemoe_swa" if s.keys.get("expert_count") else "granite_swa",
        "layer_types": s.layer_types(4),
        "sliding_window": s.keys["attention.sliding_window"],
        "layer_rope_theta": [config["rope_parameters"]["rope_theta"] * bool(each) for each in rotates],
    }


ARCHITECTURES = {"granite_swa": Architecture(_granite_swa, _NAMES, layer_steps=LLAMA_STEPS)}
