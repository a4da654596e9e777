"""LFM2: layers of gated short convolutions, and some of attention."""

from dataclasses import replace

from tsllm.models.blocks import SILU, Attention, Branch, Layer, Mlp, Residual, ShortConv
from tsllm.models.builder import FULL, Builder, Family
from tsllm.models.description import Description
from tsllm.models.rope import Rope

_CONV = "conv"


def lfm2(b: Builder) -> Description:
    c = b.config
    b.eps = c.number("norm_eps", 1e-5)
    attending = c.get("full_attn_idxs")
    kinds = b.layer_types(lambda i: FULL if attending is None or i in attending else _CONV, (FULL, _CONV))
    rope, size = b.rope(), _inner_size(b)
    layers = []
    for i, kind in enumerate(kinds):
        name = f"layers.{i}"
        attention, conv = _attention(b, i, rope), _conv(b, f"{name}.conv")
        gate, up = (b.linear(f"{name}.feed_forward.{part}", size, b.hidden) for part in ("w1", "w3"))
        mlp = Mlp(gate, up, b.linear(f"{name}.feed_forward.w2", b.hidden, size), SILU)
        mixing = Residual((Branch(attention if kind == FULL else conv, b.norm(f"{name}.operator_norm")),))
        layers.append(Layer((mixing, Residual((Branch(mlp, b.norm(f"{name}.ffn_norm")),)))))
    tied = c.flag(c.either("tie_word_embeddings", "tie_embedding"))
    return replace(b.description(layers, final_norm="embedding_norm"), tied=tied)


def _inner_size(b: Builder) -> int:
    c = b.config
    size, multiple = c.size(c.either("intermediate_size", "block_ff_dim")), c.size("block_multiple_of", 256)
    multiplier = c.get("block_ffn_dim_multiplier", 1.0)
    if not c.get("block_auto_adjust_ff_dim", True):
        return size
    size = int(2 * size / 3)
    return size if multiplier is None else -(-int(multiplier * size) // multiple) * multiple


def _attention(b: Builder, index: int, rope: Rope) -> Attention:
    name = f"layers.{index}.self_attn"
    return b.attention(
        index,
        rope,
        out=b.linear(f"{name}.out_proj", b.hidden, b.heads * b.head_dim),
        query_norm=b.norm(f"{name}.q_layernorm", b.head_dim),
        key_norm=b.norm(f"{name}.k_layernorm", b.head_dim),
    )


def _conv(b: Builder, name: str) -> ShortConv:
    bias, size = b.config.flag("conv_bias"), b.hidden
    in_gate, out_gate, value = b.linear(f"{name}.in_proj", 3 * size, size, bias=bias).split(size, size, size)
    out = b.linear(f"{name}.out_proj", size, size, bias=bias)
    return ShortConv(in_gate, out_gate, value, out, b.filter(f"{name}.conv", size, "conv_L_cache", bias=bias))


_DEFAULTS = {"max_position_embeddings": 128000, "num_key_value_heads": 8, "intermediate_size": 12288, "conv_L_cache": 3}
_DEFAULTS |= {"rope_theta": 1e6, "tie_word_embeddings": True}
_ASSUMES = {"block_use_swiglu": (True,), "use_pos_enc": (True,), "theta": (1e6,)}
FAMILIES = {"lfm2": Family("Lfm2ForCausalLM", lfm2, _DEFAULTS, _ASSUMES)}
