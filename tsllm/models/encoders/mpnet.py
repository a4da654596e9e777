"""MPNet: RoBERTa under other names, whose attention has a learned bias for the distance between two tokens."""

from tsllm.models.blocks import Layer, PositionBias
from tsllm.models.description import Description
from tsllm.models.encoders.builder import DEFAULTS, Encoder, EncoderBuilder

# transformers has these in its code, whatever config.json says.
_PADDING, _BUCKETS = 1, 32
_MOST_POSITIONS = 1 << 16


def mpnet(b: EncoderBuilder) -> Description:
    c = b.config
    length = c.size("max_position_embeddings", least=_PADDING + 2, most=_MOST_POSITIONS) - _PADDING - 1
    rows = c.size("relative_attention_num_buckets", _BUCKETS, least=_BUCKETS)
    table = b.vector("encoder.relative_attention_bias.weight", rows, b.heads)
    bias = PositionBias(table, b.heads, tuple(map(_bucket, range(1 - length, length))))
    return b.encoder(
        (_layer(b, f"encoder.layer.{index}", bias) for index in range(b.num_layers)),
        positions=b.position_table(),
        first_position=_PADDING + 1,
        scorer=b.scorer("classifier.dense", "classifier.out_proj"),
    )


def _bucket(offset: int) -> int:
    """Each side has a bucket for each distance below 8, and then eight that each reach sqrt(2) times as far."""
    distance, side = abs(offset), _BUCKETS // 2
    own = distance if distance < 8 else min(7 + (distance**2 // 64).bit_length(), side - 1)
    return own + side * (offset > 0)


def _layer(b: EncoderBuilder, name: str, bias: PositionBias) -> Layer:
    attention = b.self_attention(b.projections(f"{name}.attention.attn", *"qkvo"), position_bias=bias)
    mlp = b.plain_mlp(f"{name}.intermediate.dense", f"{name}.output.dense")
    return b.post_norm_layer(attention, f"{name}.attention.LayerNorm", mlp, f"{name}.output.LayerNorm")


ENCODERS = {"mpnet": Encoder("mpnet.", mpnet, DEFAULTS, unnumbered_token=lambda config: _PADDING)}
