"""Gemma 3 and Gemma 4."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import norms_minus_one
from tsllm.checkpoints.formats.gguf.rope import rope_parameters
from tsllm.checkpoints.formats.gguf.source import FULL, SLIDING, Json, Source

NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = NAMES | {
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
}
_PER_LAYER_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def attention_options(s: Source, full: Json) -> Json:
    sliding = {"rope_type": "default", "rope_theta": s.keys.get("rope.freq_base_swa", 10_000.0)}
    return {
        "layer_types": s.layer_types(6),
        "sliding_window": s.keys.get("attention.sliding_window") or ...,
        "final_logit_softcapping": s.keys.get("final_logit_softcapping") or ...,
        "rope_parameters": {FULL: full, SLIDING: sliding},
    }


def _gemma3(s: Source) -> Json:
    """The file does not say how queries are scaled. Only the largest model, of 62 layers, differs from the rest."""
    scalar = s.keys["embedding_length"] // s.one("attention.head_count") if s.layers == 62 else s.head_dim
    return decoder(s, attention_options(s, s.rope()) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar})


def _gemma4(s: Source) -> Json:
    share = float((s.tensors["rope_freqs.weight"].read_floats() == 1).mean())  # the others are all but infinite
    s.keys.require("rope.scaling.type", "none", "linear")
    config = attention_options(
        s, rope_parameters(s.keys, {}) | {"rope_type": "proportional", "partial_rotary_factor": share}
    )
    sizes, kv_heads = s.each("feed_forward_length"), s.each("attention.head_count_kv")
    full, sliding = (config["layer_types"].index(kind) for kind in (FULL, SLIDING))
    config |= {
        "model_type": "gemma4_text",
        "head_dim": s.keys["attention.key_length_swa"],
        "global_head_dim": s.head_dim,
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not any(f"blk.{full}.attn_{part}.weight" in s.tensors for part in ("v", "qkv")),
        "num_kv_shared_layers": s.keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": s.keys.get("embedding_length_per_layer_input", 0),
    }
    if table := s.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    if s.keys.get("expert_count"):
        config |= {"enable_moe_block": True} | s.routed()
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return decoder(s, config)


ARCHITECTURES = {
    "gemma3": Architecture(_gemma3, NAMES, model_steps=(norms_minus_one,)),
    "gemma4": Architecture(_gemma4, _GEMMA4_NAMES, _PER_LAYER_NAMES),
}
