"""Gemma 2: a norm on each side of every block, soft caps on attention and logits, and every other layer sliding."""

from tsllm.models.blocks import Layer
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.families.gemma3 import DEFAULTS, between_norms


def gemma2(b: Builder) -> Description:
    c = b.config
    c.require("use_bidirectional_attention", False)
    b.norm_offset = 1
    rope, bias = b.rope(), c.flag("attention_bias")
    scale, softcap = c.number("query_pre_attn_scalar") ** -0.5, c.number("attn_logit_softcapping", 0)
    layers = []
    for i, window in enumerate(b.windows(b.window(), lambda i: i % 2 == 0)):
        name = f"layers.{i}"
        attention = b.attention(i, rope, bias=bias, out_bias=bias, scale=scale, softcap=softcap, window=window)
        mlp = b.mlp(f"{name}.mlp", activation=b.activation("hidden_activation"))
        mixing = between_norms(b, attention, f"{name}.input_layernorm", f"{name}.post_attention_layernorm")
        feeding = between_norms(b, mlp, f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm")
        layers.append(Layer((mixing, feeding)))
    return b.description(layers, embedding_scale=b.hidden**0.5, logit_softcap=c.number("final_logit_softcapping", 0))


_DEFAULTS = DEFAULTS | {"vocab_size": 256000, "max_position_embeddings": 8192, "query_pre_attn_scalar": 256}
_DEFAULTS |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
FAMILIES = {"gemma2": Family("Gemma2ForCausalLM", gemma2, _DEFAULTS)}
