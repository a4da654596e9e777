"""LFM2, dense and with experts: layers of gated short convolutions, and some of attention."""

from collections.abc import Callable
from dataclasses import replace

from tsllm.models.blocks import SILU, Attention, Block, Branch, Layer, Mlp, Residual, ShortConv, Vector
from tsllm.models.builder import FULL, Builder, Family
from tsllm.models.description import Description
from tsllm.models.rope import Rope

CONV = "conv"


def lfm2(b: Builder) -> Description:
    attending, size = b.config.get("full_attn_idxs"), _inner_size(b)
    kinds = b.layer_types(lambda i: FULL if attending is None or i in attending else CONV, (FULL, CONV))
    return _description(b, kinds, lambda i: mlp(b, i, size))


def lfm2_moe(b: Builder) -> Description:
    c = b.config
    dense, count = c.size("num_dense_layers", least=0), c.size("num_experts")

    def feed_forward(i: int) -> Block:
        if i < dense:
            return mlp(b, i, c.size("intermediate_size"))
        name = f"layers.{i}.feed_forward"
        router = b.router(
            f"{name}.gate",
            "num_experts",
            sigmoid=True,
            normalize=c.flag("norm_topk_prob"),
            choice_bias=b.vector(f"{name}.expert_bias", count) if c.flag("use_expert_bias") else None,
            expert_scale=Vector(count, offset=c.number("routed_scaling_factor", 1)),
        )
        return b.experts(f"{name}.experts", router, c.size("moe_intermediate_size"), SILU)

    return _description(b, b.layer_types(lambda i: FULL, (FULL, CONV)), feed_forward)


def _description(b: Builder, kinds: list[str], feed_forward: Callable[[int], Block]) -> Description:
    b.eps, rope = b.config.number("norm_eps", 1e-5), b.rope()
    layers = []
    for i, kind in enumerate(kinds):
        mixer = _attention(b, i, rope) if kind == FULL else short_conv(b, i)
        mixing = Residual((Branch(mixer, b.norm(f"layers.{i}.operator_norm")),))
        layers.append(Layer((mixing, Residual((Branch(feed_forward(i), b.norm(f"layers.{i}.ffn_norm")),)))))
    tied = b.config.flag(b.config.either("tie_word_embeddings", "tie_embedding"))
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


def mlp(b: Builder, index: int, size: int) -> Mlp:
    name = f"layers.{index}.feed_forward"
    gate, up = (b.linear(f"{name}.{part}", size, b.hidden) for part in ("w1", "w3"))
    return Mlp(gate, up, b.linear(f"{name}.w2", b.hidden, size), SILU)


def short_conv(b: Builder, index: int) -> ShortConv:
    name, bias, size = f"layers.{index}.conv", b.config.flag("conv_bias"), b.hidden
    in_gate, out_gate, value = b.linear(f"{name}.in_proj", 3 * size, size, bias=bias).split(size, size, size)
    out = b.linear(f"{name}.out_proj", size, size, bias=bias)
    return ShortConv(in_gate, out_gate, value, out, b.filter(f"{name}.conv", size, "conv_L_cache", bias=bias))


_DENSE = {"max_position_embeddings": 128000, "num_key_value_heads": 8, "intermediate_size": 12288, "rope_theta": 1e6}
_DENSE |= {"conv_L_cache": 3, "tie_word_embeddings": True}
_ROUTED = _DENSE | {"intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2}
_ROUTED |= {"num_experts": 32, "num_experts_per_tok": 4, "use_expert_bias": True, "norm_topk_prob": True}
_ASSUMES = {"block_use_swiglu": (True,), "use_pos_enc": (True,), "theta": (1e6,)}

FAMILIES = {
    "lfm2": Family("Lfm2ForCausalLM", lfm2, _DENSE, _ASSUMES),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", lfm2_moe, _ROUTED),
}
