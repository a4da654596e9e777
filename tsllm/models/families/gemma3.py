"""Gemma 3: a norm on each side of every block, and five sliding layers to a full one."""

from tsllm.models.blocks import Block, Branch, Layer, Residual
from tsllm.models.builder import FULL, SLIDING, Builder, Family
from tsllm.models.description import Description
from tsllm.models.rope import layered_rope_options, read_rope


def between_norms(b: Builder, block: Block, before: str, after: str) -> Residual:
    return Residual((Branch(block, b.norm(before)),), b.norm(after))


def gemma3(b: Builder) -> Description:
    b.config.require("use_bidirectional_attention", False)  # models/encoders has that form, which cannot generate
    return decoder(b)


def decoder(b: Builder) -> Description:
    c = b.config
    c.require("attn_logit_softcapping")  # transformers reads it, and then does not apply it
    b.norm_offset = 1
    options = layered_rope_options(
        c, {FULL: c.number("rope_theta", 1e6), SLIDING: c.number("rope_local_base_freq", 1e4)}
    )
    ropes = {kind: read_rope(each, b.head_dim, b.max_positions) for kind, each in options.items()}
    pattern, window = c.size("sliding_window_pattern", 6), b.window()
    bias, scale = c.flag("attention_bias"), c.number("query_pre_attn_scalar") ** -0.5
    layers = []
    for i, kind in enumerate(b.layer_types(lambda i: SLIDING if (i + 1) % pattern else FULL)):
        name, own_window = f"layers.{i}", window if kind == SLIDING else 0
        attention = b.attention(
            i, ropes[kind], bias=bias, out_bias=bias, head_norms=True, scale=scale, window=own_window
        )
        mlp = b.mlp(f"{name}.mlp", activation=b.activation("hidden_activation"))
        mixing = between_norms(b, attention, f"{name}.input_layernorm", f"{name}.post_attention_layernorm")
        feeding = between_norms(b, mlp, f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm")
        layers.append(Layer((mixing, feeding)))
    return b.description(layers, embedding_scale=b.hidden**0.5, logit_softcap=c.number("final_logit_softcapping", 0))


# Published configurations leave out every size that equals its default.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILIES = {"gemma3_text": Family("Gemma3ForCausalLM", gemma3, DEFAULTS | {"query_pre_attn_scalar": 256})}
