"""OLMo 2 and 3: each norm follows its block, and the QK norms span all heads."""

from tsllm.models.blocks import Branch, Layer, Residual
from tsllm.models.builder import FULL, SLIDING, Builder, Family
from tsllm.models.description import Description
from tsllm.models.rope import Rope, layered_rope_options, read_rope

_THETA = 5e5


def _layer(b: Builder, index: int, rope: Rope, window: int) -> Layer:
    name, bias = f"layers.{index}", b.config.flag("attention_bias")
    query_norm = b.norm(f"{name}.self_attn.q_norm", b.heads * b.head_dim)
    key_norm = b.norm(f"{name}.self_attn.k_norm", b.kv_heads * b.head_dim)
    attention = b.attention(
        index, rope, bias=bias, out_bias=bias, window=window, query_norm=query_norm, key_norm=key_norm
    )
    mixing = Residual((Branch(attention),), b.norm(f"{name}.post_attention_layernorm"))
    return Layer((mixing, Residual((Branch(b.mlp(f"{name}.mlp")),), b.norm(f"{name}.post_feedforward_layernorm"))))


def olmo2(b: Builder) -> Description:
    rope = b.rope()
    return b.description(_layer(b, i, rope, 0) for i in range(b.num_layers))


def olmo3(b: Builder) -> Description:
    b.config.require("rope_theta", _THETA)  # transformers would give another to the full layers alone
    options = layered_rope_options(b.config, {FULL: _THETA, SLIDING: _THETA})
    ropes = {kind: read_rope(each, b.head_dim, b.max_positions) for kind, each in options.items()}
    kinds, window = b.layer_types(lambda i: SLIDING if (i + 1) % 4 else FULL), b.window()
    return b.description(_layer(b, i, ropes[kind], window if kind == SLIDING else 0) for i, kind in enumerate(kinds))


_OLMO = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
FAMILIES = {
    "olmo2": Family("Olmo2ForCausalLM", olmo2, _OLMO),
    "olmo3": Family("Olmo3ForCausalLM", olmo3, _OLMO | {"sliding_window": 4096}),
}
