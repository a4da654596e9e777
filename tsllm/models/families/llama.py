"""Llama, and SmolLM3, which leaves RoPE out of some layers."""

from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description


def llama(b: Builder) -> Description:
    c = b.config
    rope, bias, mlp_bias = b.rope(), c.flag("attention_bias"), c.flag("mlp_bias")
    return b.description(
        b.layer(i, b.attention(i, rope, bias=bias, out_bias=bias), b.mlp(f"layers.{i}.mlp", bias=mlp_bias))
        for i in range(b.num_layers)
    )


def smollm3(b: Builder) -> Description:
    c = b.config
    interval = c.size("no_rope_layer_interval", 4)
    rotates = c.get("no_rope_layers") or [(i + 1) % interval for i in range(b.num_layers)]  # despite its name
    if len(rotates) < b.num_layers:
        raise ValueError("no_rope_layers is shorter than num_hidden_layers")
    slides = c.flag("use_sliding_window")
    windows = b.windows(b.window(), lambda i: slides and not rotates[i])
    rope, bias, mlp_bias = b.rope(), c.flag("attention_bias"), c.flag("mlp_bias")
    return b.description(
        b.layer(
            i,
            b.attention(i, rope if rotates[i] else None, bias=bias, out_bias=bias, window=window),
            b.mlp(f"layers.{i}.mlp", bias=mlp_bias),
        )
        for i, window in enumerate(windows)
    )


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama, {"max_position_embeddings": 2048}, {"logit_scale": (1,)}),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        smollm3,
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    ),
}
