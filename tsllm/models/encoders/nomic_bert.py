"""Nomic's BERT: RoPE, SwiGLU and no biases. It is published with GPT-2's keys, and with code of its own."""

from tsllm.models.blocks import Layer
from tsllm.models.config import MAX_POSITIONS
from tsllm.models.description import Description
from tsllm.models.encoders.builder import DEFAULTS, QKV, Encoder, EncoderBuilder
from tsllm.models.rope import Rope, rope_options

# What transformers' class assumes of the options that only Nomic's own code reads.
_OFF = ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved", "rotary_head_dim"]
_OFF += ["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "norm_mlp", "rotary_emb_scale_base", "moe_every_n_layers"]
_RENAMES = (
    ("encoder.layers.", "layers."),
    ("emb_ln.", "embeddings.LayerNorm."),
    (".attn.", ".self_attn."),
    (".out_proj.", ".o_proj."),
    (".fc11.", ".up_proj."),
    (".fc12.", ".gate_proj."),
    (".fc2.", ".down_proj."),
    (".norm1.", ".post_attention_layernorm."),
    (".norm2.", ".post_mlp_layernorm."),
)


def nomic_bert(b: EncoderBuilder) -> Description:
    c, rope = b.config, b.rope()
    for key in _OFF:
        c.require(key, False)
    c.require("activation_function", "swiglu")
    c.require("rotary_emb_fraction", 1)
    c.require("num_heads_kv", b.heads)
    return b.encoder(
        (_layer(b, f"layers.{index}", rope) for index in range(b.num_layers)),
        max_positions=_length(b),
        segments=b.segment_table(),
        scorer=b.scorer("nomic_bert.pooler.dense", "classifier"),
        renames=_RENAMES,
        splits=(("Wqkv", QKV),),
    )


def _length(b: EncoderBuilder) -> int:
    """It is used past the length that it was trained for, except where that would change its frequencies."""
    c = b.config
    if c.get("rotary_scaling_factor"):
        return min(b.max_positions, c.size("max_trained_positions", 2048, most=MAX_POSITIONS))
    if rope_options(c)["rope_type"] != "default":
        return b.rope().max_positions
    return max(b.max_positions, c.size("n_positions", 1, most=MAX_POSITIONS))


def _layer(b: EncoderBuilder, name: str, rope: Rope) -> Layer:
    attention = b.self_attention(b.projections(f"{name}.self_attn", *QKV, "o_proj", bias=False), rope)
    first, second = f"{name}.post_attention_layernorm", f"{name}.post_mlp_layernorm"
    return b.post_norm_layer(attention, first, b.mlp(f"{name}.mlp"), second)


_DEFAULTS = DEFAULTS | {"vocab_size": 30528, "hidden_act": "silu", "max_position_embeddings": 2048, "rope_theta": 1e3}
_ALIASES = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
_ALIASES |= {"intermediate_size": "n_inner", "max_position_embeddings": "n_positions"}
_ALIASES |= {"layer_norm_eps": "layer_norm_epsilon", "rope_theta": "rotary_emb_base"}
ENCODERS = {"nomic_bert": Encoder("nomic_bert.", nomic_bert, _DEFAULTS, _ALIASES, own_classes=("NomicBert",))}
