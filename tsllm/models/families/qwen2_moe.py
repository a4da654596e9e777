"""Qwen2-MoE and Qwen1.5-MoE: routed experts beside a shared one that has a gate."""

from tsllm.models.blocks import Block
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.families.qwen import has_experts
from tsllm.models.families.qwen3_5 import routed_and_shared


def qwen2_moe(b: Builder) -> Description:
    c = b.config
    rope, bias, end = b.rope(), c.flag("qkv_bias"), c.size("max_window_layers", least=0)
    windows = b.windows(b.window() * c.flag("use_sliding_window"), lambda i: i % 2 == 0 and i < end)
    return b.description(
        b.layer(i, b.attention(i, rope, bias=bias, window=window), *feed_forward(b, i))
        for i, window in enumerate(windows)
    )


def feed_forward(b: Builder, index: int) -> list[Block]:
    name = f"layers.{index}.mlp"
    if not has_experts(b, index, "num_experts"):
        return [b.mlp(name)]
    return routed_and_shared(b, name, normalize=b.config.flag("norm_topk_prob"))


_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 16, "intermediate_size": 5632, "qkv_bias": True}
_DEFAULTS |= {"sliding_window": 4096, "max_window_layers": 28, "num_experts": 60, "num_experts_per_tok": 4}
_DEFAULTS |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
FAMILIES = {"qwen2_moe": Family("Qwen2MoeForCausalLM", qwen2_moe, _DEFAULTS)}
