"""Granite and Granite MoE: the Llama architecture with four constant multipliers."""

from functools import partial

from tsllm.models.blocks import Block
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description

_RENAMES = (
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.", ".router."),
)


def granite(b: Builder, *, routed: bool) -> Description:
    c = b.config
    rope, bias = b.rope(), c.flag("attention_bias")
    scale, residual_scale = c.number("attention_multiplier", 1), c.number("residual_multiplier", 1)

    def feed_forward(i: int) -> Block:
        if not routed:
            return b.mlp(f"layers.{i}.mlp", bias=c.flag("mlp_bias"))
        name = f"layers.{i}.block_sparse_moe"
        return b.experts(
            f"{name}.experts", b.router(f"{name}.router", "num_local_experts"), c.size("intermediate_size")
        )

    layers = [
        b.layer(i, b.attention(i, rope, bias=bias, out_bias=bias, scale=scale), feed_forward(i), scale=residual_scale)
        for i in range(b.num_layers)
    ]
    return b.description(
        layers,
        embedding_scale=c.number("embedding_multiplier", 1),
        logit_scale=1 / c.number("logits_scaling", 1),
        renames=_RENAMES,
    )


_DENSE = {"max_position_embeddings": 2048}
FAMILIES = {
    "granite": Family("GraniteForCausalLM", partial(granite, routed=False), _DENSE),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        partial(granite, routed=True),
        _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
}
