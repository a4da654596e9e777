"""Phi-3 and Phi-4: the Llama architecture with fused QKV and gate-up matrices."""

from tsllm.models.blocks import Mlp
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.rope import read_rope, rope_options


def phi3(b: Builder) -> Description:
    c = b.config
    options = rope_options(c)
    options["original_max_position_embeddings"] = c.size("original_max_position_embeddings", most=1 << 30)
    if options["rope_type"] in ("su", "yarn"):  # earlier names
        options["rope_type"] = "longrope"
    rope = read_rope(options, b.head_dim, b.max_positions, partial=True)

    size, widths = c.size("intermediate_size"), [count * b.head_dim for count in (b.heads, b.kv_heads, b.kv_heads)]
    layers = []
    for i in range(b.num_layers):
        query, key, value = b.linear(f"layers.{i}.self_attn.qkv_proj", sum(widths), b.hidden).split(*widths)
        gate, up = b.linear(f"layers.{i}.mlp.gate_up_proj", 2 * size, b.hidden).split(size, size)
        mlp = Mlp(gate, up, b.linear(f"layers.{i}.mlp.down_proj", b.hidden, size), b.activation())
        layers.append(b.layer(i, b.attention(i, rope, query=query, key=key, value=value, window=b.window()), mlp))
    return b.description(layers)


_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
FAMILIES = {"phi3": Family("Phi3ForCausalLM", phi3, _DEFAULTS, {"full_attn_mod": (1,), "interpolate_factor": (1,)})}
