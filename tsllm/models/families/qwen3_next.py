"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with the delta rule's projections fused for each key head."""

from dataclasses import replace

from tsllm.checkpoints.parameters import Precision
from tsllm.models.blocks import DeltaRule, Rows
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.families.qwen2_moe import feed_forward
from tsllm.models.families.qwen3_5 import ASSUMES, ROUTED, delta_rule, hybrid


def qwen3_next(b: Builder) -> Description:
    return hybrid(b, _delta_rule, feed_forward)


def _delta_rule(b: Builder, name: str) -> DeltaRule:
    block = delta_rule(b, name)
    group = block.value_heads // block.key_heads
    values = group * block.value_dim
    pieces = block.key_dim, block.key_dim, values  # a key head's query, key and values, which its gates follow
    period = sum(pieces) + values
    fused = b.linear(f"{name}.in_proj_qkvz", block.key_heads * period, b.hidden)
    qkv = replace(fused, rows=Rows(0, sum(pieces), period, pieces))
    rates = b.linear(f"{name}.in_proj_ba", 2 * block.value_heads, b.hidden, precision=Precision.INT8)
    strength, decay = rates.split(group, group)
    return replace(block, qkv=qkv, gate=fused.split(sum(pieces), values)[1], strength=strength, decay=decay)


_DEFAULTS = ROUTED | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True, "intermediate_size": 5632}
FAMILIES = {"qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next, _DEFAULTS, ASSUMES)}
