"""Granite with sliding windows, dense and with experts: attention has sinks, and each layer its own RoPE or none."""

from dataclasses import replace
from functools import partial

from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.families.granite import FeedForward, dense_feed_forward, granite_description, shared_feed_forward
from tsllm.models.rope import read_rope, rope_options


def granite_swa(b: Builder, feed_forward: FeedForward) -> Description:
    c = b.config
    options, bias = rope_options(c), c.flag("attention_bias")
    thetas = c.get("layer_rope_theta") or [options.get("rope_theta", 1e4)] * b.num_layers
    if len(thetas) < b.num_layers:
        raise ValueError("layer_rope_theta is shorter than num_hidden_layers")
    mixers = []
    for i, window in enumerate(b.windows(b.window(), lambda i: i % 4 != 0)):
        rope = read_rope(options | {"rope_theta": thetas[i]}, b.head_dim, b.max_positions) if thetas[i] else None
        attention = b.attention(i, rope, bias=bias, out_bias=bias, scale=c.number("attention_multiplier", 1))
        mixers.append(replace(attention, window=window, sinks=b.vector(f"layers.{i}.self_attn.sinks", b.heads)))
    return granite_description(b, mixers, feed_forward)


_DENSE = {"max_position_embeddings": 8192, "num_key_value_heads": 4, "rms_norm_eps": 1e-5, "sliding_window": 128}
_DENSE |= {"tie_word_embeddings": True}
_ROUTED = {"max_position_embeddings": 2048, "sliding_window": 128, "shared_intermediate_size": 0}
_ROUTED |= {"num_local_experts": 8, "num_experts_per_tok": 2}

FAMILIES = {
    "granite_swa": Family("GraniteSWAForCausalLM", partial(granite_swa, feed_forward=dense_feed_forward), _DENSE),
    "granitemoe_swa": Family(
        "GraniteMoeSWAForCausalLM", partial(granite_swa, feed_forward=shared_feed_forward), _ROUTED
    ),
}
