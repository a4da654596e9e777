"""MiniMax-M2: QK norms that span all heads, and experts chosen by biased sigmoids."""

from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.families.mistral import MIXTRAL_RENAMES
from tsllm.models.rope import read_rope, rope_options


def minimax_m2(b: Builder) -> Description:
    c = b.config
    rotated = {"partial_rotary_factor": c.size("rotary_dim", b.head_dim) / b.head_dim}
    rope = read_rope(rotated | rope_options(c), b.head_dim, b.max_positions, partial=True)
    count_key = c.either("num_local_experts", "num_experts")
    layers = []
    for i in range(b.num_layers):
        name = f"layers.{i}"
        query_norm = b.norm(f"{name}.self_attn.q_norm", b.heads * b.head_dim)
        key_norm = b.norm(f"{name}.self_attn.k_norm", b.kv_heads * b.head_dim)
        bias = b.vector(f"{name}.mlp.e_score_correction_bias", c.size(count_key))
        router = b.router(f"{name}.mlp.gate", count_key, sigmoid=True, choice_bias=bias)
        experts = b.experts(f"{name}.mlp.experts", router, c.size("intermediate_size"))
        layers.append(b.layer(i, b.attention(i, rope, query_norm=query_norm, key_norm=key_norm), experts))
    # The published files count modules that predict further tokens. transformers does not define them.
    further = range(b.num_layers, b.num_layers + c.size("num_mtp_modules", 0, least=0, most=64))
    return b.description(layers, renames=MIXTRAL_RENAMES, spare_tensors=tuple(f"layers.{i}." for i in further))


_DEFAULTS = {"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
_DEFAULTS |= {"num_local_experts": 256, "num_experts_per_tok": 8}
_ASSUMES = {"scoring_func": ("sigmoid",), "use_routing_bias": (True,), "qk_norm_type": ("per_layer",)}
FAMILIES = {"minimax_m2": Family("MiniMaxM2ForCausalLM", minimax_m2, _DEFAULTS, _ASSUMES)}
