"""LFM3: LFM2's short convolutions among full and sliding attention, which has a gate for each head."""

from dataclasses import replace

from tsllm.checkpoints.parameters import Precision
from tsllm.models.blocks import Attention, Block, Branch, Layer, Residual
from tsllm.models.builder import FULL, SLIDING, Builder, Family
from tsllm.models.description import Description
from tsllm.models.families.lfm2 import CONV, mlp, short_conv
from tsllm.models.rope import read_rope

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def lfm3(b: Builder) -> Description:
    c = b.config
    b.eps = c.number(c.either("norm_eps", "rms_norm_eps"), 1e-5)

    def residual(index: int, block: Block, norm: str) -> Residual:
        after = b.norm(f"layers.{index}.post_{norm}") if c.flag("use_sandwich_norm") else None
        return Residual((Branch(block, b.norm(f"layers.{index}.{norm}")),), after)

    kinds = b.layer_types(lambda i: FULL if i % 4 == 2 else CONV if i % 4 or not i else SLIDING, (FULL, SLIDING, CONV))
    layers = []
    for i, kind in enumerate(kinds):
        mixing = residual(i, short_conv(b, i) if kind == CONV else _attention(b, i, kind), "operator_norm")
        layers.append(Layer((mixing, residual(i, mlp(b, i, c.size("intermediate_size")), "ffn_norm"))))
    return b.description(
        layers, final_norm="embedding_norm", renames=((".self_attn.gate_proj.", ".self_attn.g_proj."),)
    )


def _attention(b: Builder, index: int, kind: str) -> Attention:
    c = b.config
    shared = {key: c.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    options = shared | (c.get("rope_scaling") or c.get("rope_parameters") or _ROPES)[kind]
    if options.get("rope_type", "default") == "default" and "type" not in options:
        # The first release says "default" where its own code, and llama.cpp's converter, apply partial_rotary_factor
        # in this way. transformers would rotate the whole head. Without the factor the two types are the same.
        options |= {"rope_type": "proportional", "factor": 1}
    rope, bias = read_rope(options, b.head_dim, b.max_positions), c.flag("attention_bias")
    gate = b.linear(f"layers.{index}.self_attn.g_proj", b.heads, b.hidden, precision=Precision.INT8)
    attention = b.attention(
        index, rope, bias=bias, out_bias=bias, head_norms=True, window=b.window() * (kind == SLIDING)
    )
    return replace(attention, gate=gate) if c.flag("use_attention_gate") else attention


_DEFAULTS = {"max_position_embeddings": 128000, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 1e6}
_DEFAULTS |= {"conv_L_cache": 7, "sliding_window": 256, "intermediate_size": 7680, "tie_word_embeddings": True}
_DEFAULTS |= {"use_sandwich_norm": True, "use_attention_gate": True}
FAMILIES = {"lfm3": Family("Lfm3ForCausalLM", lfm3, _DEFAULTS)}
