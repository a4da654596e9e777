"""Qwen3.5, dense and with experts: layers of the gated delta rule, and some of gated attention."""

from collections.abc import Callable
from dataclasses import replace

from tsllm.checkpoints.parameters import Precision
from tsllm.models.blocks import Attention, Block, DeltaRule, Norm
from tsllm.models.builder import FULL, Builder, Family
from tsllm.models.description import Description
from tsllm.models.prediction_head import PredictionHead
from tsllm.models.rope import Rope

_LINEAR = "linear_attention"

FeedForward = Callable[[Builder, int], list[Block]]  # from a layer's index


def qwen3_5(b: Builder) -> Description:
    return hybrid(b, delta_rule, lambda b, i: [b.mlp(f"layers.{i}.mlp")])


def qwen3_5_moe(b: Builder) -> Description:
    return hybrid(b, delta_rule, lambda b, i: routed_and_shared(b, f"layers.{i}.mlp"))


def hybrid(b: Builder, linear: Callable[[Builder, str], DeltaRule], feed_forward: FeedForward) -> Description:
    c = b.config
    c.require("attn_output_gate", True)
    c.require("hidden_act", "silu", "swish")  # it is the filter's activation too
    b.norm_offset = 1
    interval = c.size("full_attention_interval", 4)
    kinds = b.layer_types(lambda i: _LINEAR if (i + 1) % interval else FULL, (FULL, _LINEAR))
    rope = b.rope(partial=True)
    layers = []
    for i, kind in enumerate(kinds):
        mixer = gated_attention(b, i, rope) if kind == FULL else linear(b, f"layers.{i}.linear_attn")
        layers.append(b.layer(i, mixer, *feed_forward(b, i)))
    head = None if c.flag("mtp_use_dedicated_embeddings") else _prediction_head(b.under("mtp."), rope, feed_forward)
    return b.description(layers, prediction_head=head, spare_tensors=("mtp.",))


def _prediction_head(b: Builder, rope: Rope, feed_forward: FeedForward) -> PredictionHead:
    layer = b.layer(0, replace(gated_attention(b, 0, rope), cache=b.num_layers), *feed_forward(b, 0))
    norms = {"embedding_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden"}
    return b.prediction_head(layer, projection="fc", final_norm="norm", **norms)


def gated_attention(b: Builder, index: int, rope: Rope) -> Attention:
    bias = b.config.flag("attention_bias")
    fused = b.linear(f"layers.{index}.self_attn.q_proj", 2 * b.heads * b.head_dim, b.hidden, bias=bias)
    query, gate = fused.split(b.head_dim, b.head_dim)
    return b.attention(index, rope, bias=bias, out_bias=bias, head_norms=True, query=query, gate=gate)


def delta_rule(b: Builder, name: str) -> DeltaRule:
    keys = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    key_heads, value_heads, key_dim, value_dim = (b.config.size(key, most=2048) for key in keys)
    if value_heads % key_heads:
        raise ValueError(f"{value_heads} value heads cannot share {key_heads} key heads")
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    return DeltaRule(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        qkv=b.linear(f"{name}.in_proj_qkv", channels, b.hidden),
        filter=b.filter(f"{name}.conv1d", channels, "linear_conv_kernel_dim"),
        decay=b.linear(f"{name}.in_proj_a", value_heads, b.hidden, precision=Precision.INT8),
        log_rate=b.vector(f"{name}.A_log", value_heads),
        decay_bias=b.vector(f"{name}.dt_bias", value_heads),
        strength=b.linear(f"{name}.in_proj_b", value_heads, b.hidden, precision=Precision.INT8),
        gate=b.linear(f"{name}.in_proj_z", values, b.hidden),
        out_norm=Norm(b.vector(f"{name}.norm.weight", value_dim), b.eps),  # the one norm with no offset
        out=b.linear(f"{name}.out_proj", b.hidden, values),
    )


def routed_and_shared(b: Builder, name: str, *, normalize: bool = True) -> list[Block]:
    router = b.router(f"{name}.gate", "num_experts", normalize=normalize)
    shared = b.mlp(f"{name}.shared_expert", b.config.size("shared_expert_intermediate_size"))
    gate = b.linear(f"{name}.shared_expert_gate", 1, b.hidden, precision=Precision.INT8)
    routed = b.experts(f"{name}.experts", router, b.config.size("moe_intermediate_size"))
    return [routed, replace(shared, output_gate=gate)]


_DENSE = {"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25}
_DENSE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_DENSE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
ROUTED = _DENSE | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
ROUTED |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
ASSUMES = {"output_gate_type": ("silu", "swish")}

FAMILIES = {
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5, _DENSE, ASSUMES),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5_moe, ROUTED, ASSUMES),
}
