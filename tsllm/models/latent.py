"""The layers of DeepSeek-V2 and of the families that follow it: latent attention, and routed experts beside shared."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tsllm.checkpoints.parameters import Precision
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Block, HeadMatrices, LatentAttention, Layer, Router, Vector
from tsllm.models.builder import Builder
from tsllm.models.description import Description
from tsllm.models.rope import read_rope

_MOST_RANK, _MOST_HEAD = 1024, 512
_INNER_EPS = 1e-6  # of the norms within attention, whatever rms_norm_eps says


def latent_attention(b: Builder, index: int, rope_options: Mapping[str, Any], **changes: Any) -> LatentAttention:
    """`changes` replace any fields."""
    c, name, heads = b.config, f"layers.{index}.self_attn", b.heads
    c.ignore("qk_head_dim")
    rank, nope, rotary, value = map(c.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    if rank > _MOST_RANK or max(nope, rotary, value) > _MOST_HEAD:
        raise UnsuitedError(f"its kv_lora_rank is over {_MOST_RANK}, or a part of a head is over {_MOST_HEAD}")
    lowered, bias = c.size("q_lora_rank", 0, least=0), c.flag("attention_bias")
    # Its error reaches every key and value, and it is small.
    up = b.linear(f"{name}.kv_b_proj", heads * (nope + value), rank, precision=Precision.INT8)
    keys, values = up.split(nope, value)
    block = LatentAttention(
        cache=index,
        heads=heads,
        rank=rank,
        rope_dim=rotary,
        nope_dim=nope,
        value_dim=value,
        query_down=b.linear(f"{name}.q_a_proj", lowered, b.hidden, bias=bias) if lowered else None,
        query_norm=replace(b.norm(f"{name}.q_a_layernorm", lowered), eps=_INNER_EPS) if lowered else None,
        latent=b.linear(f"{name}.kv_a_proj_with_mqa", rank + rotary, b.hidden, bias=bias),
        latent_norm=replace(b.norm(f"{name}.kv_a_layernorm", rank), eps=_INNER_EPS),
        query=b.linear(
            f"{name}.q_b_proj" if lowered else f"{name}.q_proj", heads * (nope + rotary), lowered or b.hidden
        ),
        key_up=HeadMatrices(up.weight, rows=keys.rows, heads=heads, transposed=True),
        value_up=HeadMatrices(up.weight, rows=values.rows, heads=heads),
        out=b.linear(f"{name}.o_proj", b.hidden, heads * value, bias=bias),
        scale=(nope + rotary) ** -0.5 * _yarn_growth(rope_options) ** 2,
        rope=read_rope(rope_options, rotary, b.max_positions),
    )
    return replace(block, **changes)


def _yarn_growth(options: Mapping[str, Any]) -> float:
    """These families sharpen all of a query for a longer context, not only the part that turns."""
    if options["rope_type"] == "default" or not options.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * float(options["mscale_all_dim"]) * math.log(max(options["factor"], 1))


def grouped_router(b: Builder, name: str, count_key: str, *, has_groups: bool = True, **changes: Any) -> Router:
    c, count = b.config, b.config.size(count_key)
    c.ignore("n_group", "topk_group")
    groups = c.size("n_group", 1) if has_groups else 1
    top_groups = c.size("topk_group", 1, most=groups) if has_groups else 1
    scale = Vector(count, offset=c.number("routed_scaling_factor", 1))
    router = b.router(name, count_key, expert_scale=scale, groups=groups, top_groups=top_groups, **changes)
    if count % groups or count < router.group_best * groups:
        raise ValueError(f"{count} experts do not form {groups} groups of {router.group_best} or more")
    if router.top_k > count // groups * top_groups:
        raise UnsuitedError("its tokens use more experts than their groups have")
    return router


def feed_forward(b: Builder, index: int, router: Callable[[str], Router] | None, *, bias: bool = False) -> list[Block]:
    """`router` makes one from its name, and is None in a dense layer. `bias` is for all but the routed experts."""
    c, name = b.config, f"layers.{index}.mlp"
    if not router:
        return [b.mlp(name, bias=bias)]
    size = c.size("moe_intermediate_size")
    shared = b.mlp(f"{name}.shared_experts", size * c.size("n_shared_experts"), bias=bias)
    return [b.experts(f"{name}.experts", router(f"{name}.gate"), size), shared]


def with_nextn_head(b: Builder, layer: Callable[[int], Layer], further_key: str) -> Description:
    """Layers that predict further tokens follow the last one. The first of them drafts them all."""
    further = range(b.num_layers, b.num_layers + max(1, b.config.size(further_key, 0, least=0, most=64)))
    head, spare = b.nextn_head(layer(b.num_layers)), tuple(f"layers.{i}." for i in further)
    return b.description(map(layer, range(b.num_layers)), prediction_head=head, spare_tensors=spare)
