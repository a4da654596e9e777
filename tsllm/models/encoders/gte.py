"""Alibaba's GTE: BERT with RoPE and a gated MLP. It is published as the model_type "new", with code of its own."""

from dataclasses import replace

from tsllm.models.blocks import Layer
from tsllm.models.description import Description
from tsllm.models.encoders.builder import DEFAULTS, QKV, Encoder, EncoderBuilder
from tsllm.models.rope import Rope, read_rope, rope_options

_RENAMES = (
    ("encoder.layer.", "layers."),
    (".attention.", ".self_attn."),
    (".attn_ln.", ".post_attention_layernorm."),
    (".mlp_ln.", ".post_mlp_layernorm."),
)


def gte(b: EncoderBuilder) -> Description:
    c, rope = b.config, _rope(b)
    c.require("position_embedding_type", "rope")
    c.require("layer_norm_type", "layer_norm")
    c.require("logn_attention_scale", False)
    return b.encoder(
        (_layer(b, f"layers.{index}", rope) for index in range(b.num_layers)),
        max_positions=rope.max_positions,
        segments=b.segment_table(),
        scorer=b.scorer("gte.pooler.dense", "classifier"),
        renames=_RENAMES,
        splits=(("qkv_proj", QKV), ("up_gate_proj", ("up_proj", "gate_proj"))),
    )


def _rope(b: EncoderBuilder) -> Rope:
    """Its own code's "ntk" multiplies the base by the factor, and slows all frequencies a little more."""
    options = rope_options(b.config)
    if options["rope_type"] == "ntk":
        factor = max(float(options["factor"]), 1)
        options |= {"rope_type": "linear", "rope_theta": options["rope_theta"] * factor}
        options["factor"] = factor ** (2 / b.head_dim)
    return read_rope(options, b.head_dim, b.max_positions)


def _layer(b: EncoderBuilder, name: str, rope: Rope) -> Layer:
    attention = b.self_attention(b.projections(f"{name}.self_attn", *QKV, "o_proj"), rope)
    mlp = replace(b.mlp(f"{name}.mlp"), down=b.mlp(f"{name}.mlp", bias=True).down)
    return b.post_norm_layer(attention, f"{name}.post_attention_layernorm", mlp, f"{name}.post_mlp_layernorm")


_GTE = DEFAULTS | {"vocab_size": 250048, "max_position_embeddings": 8192, "type_vocab_size": 1, "rope_theta": 16e4}
_NEW = _GTE | {"vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 1e4}
ENCODERS = {
    "gte": Encoder("gte.", gte, _GTE, own_classes=("Gte", "New")),
    "new": Encoder("gte.", gte, _NEW, own_classes=("New",)),
}
