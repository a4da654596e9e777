"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from tsllm.checkpoints.parameters import Layout
from tsllm.models.blocks import Activation, Experts
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description


def gpt_oss(b: Builder) -> Description:
    c = b.config
    rope, bias, size = b.rope(), c.flag("attention_bias"), c.size("intermediate_size")
    activation = Activation(c.number("swiglu_alpha", 1.702), limit=c.number("swiglu_limit", 7), up_offset=1)
    count_key = c.either("num_local_experts", "num_experts")
    layers = []
    for i, window in enumerate(b.windows(b.window(), lambda i: i % 2 == 0)):
        name = f"layers.{i}.mlp"
        router = b.router(f"{name}.router", count_key, bias=True)
        count = router.projection.outputs
        fused = b.per_expert(f"{name}.experts.gate_up_proj", Layout(count, 2 * size, b.hidden, flipped=True), bias=True)
        down = b.per_expert(f"{name}.experts.down_proj", Layout(count, b.hidden, size, flipped=True), bias=True)
        gate, up = fused.split(1, 1)
        sinks = b.vector(f"layers.{i}.self_attn.sinks", b.heads)
        attention = b.attention(i, rope, bias=bias, out_bias=bias, window=window, sinks=sinks)
        layers.append(b.layer(i, attention, Experts(router, gate, up, down, activation)))
    return b.description(layers)


_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_DEFAULTS = {"max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "attention_bias": True}

FAMILIES = {
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss, _DEFAULTS | {"rope_theta": 1.5e5, "rope_parameters": _YARN})
}
