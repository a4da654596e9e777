"""Granite: the Llama architecture with four constant multipliers. Granite 4 has Mamba-2 in most layers, or in none."""

from collections.abc import Callable, Sequence
from functools import partial

from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import Block, Mamba2, Mlp
from tsllm.models.builder import FULL, Builder, Family
from tsllm.models.description import Description
from tsllm.models.mamba2 import MAMBA, MAX_MAMBA_SIZE, NEWER_KINDS, MambaKeys, mamba2
from tsllm.models.rope import Rope

_RENAMES = (
    ("_moe.input_linear.weight", "_moe.experts.gate_up_proj"),
    ("_moe.output_linear.weight", "_moe.experts.down_proj"),
    (".router.layer.", ".router."),
)
_MAMBA_KEYS = MambaKeys(
    "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_conv_bias", "mamba_proj_bias"
)

FeedForward = Callable[[Builder, str], list[Block]]  # from a layer's name


def granite(b: Builder, feed_forward: FeedForward) -> Description:
    rope = b.rope()
    return granite_description(b, [granite_attention(b, i, rope) for i in range(b.num_layers)], feed_forward)


def granite_hybrid(b: Builder) -> Description:
    c = b.config
    c.ignore("mamba_chunk_size", "num_experts_per_tok")  # the latter is read where there are experts
    c.require("hidden_act", "silu", "swish")  # it is the filter's activation too
    key = c.either("layer_types", "layers_block_type")
    kinds = [NEWER_KINDS.get(kind, kind) for kind in c.get(key) or [MAMBA] * b.num_layers]
    if len(kinds) != b.num_layers or not set(kinds) <= {MAMBA, FULL}:
        raise UnsuitedError(f"its {key} are {shown(kinds)}")
    rope = b.rope() if c.get("position_embedding_type") == "rope" else None
    mixers = [
        _mamba(b, f"layers.{i}.mamba") if kind == MAMBA else granite_attention(b, i, rope)
        for i, kind in enumerate(kinds)
    ]
    return granite_description(b, mixers, shared_feed_forward)


def granite_description(b: Builder, mixers: Sequence[Block], feed_forward: FeedForward) -> Description:
    c = b.config
    scale = c.number("residual_multiplier", 1)
    return b.description(
        [b.layer(i, mixer, *feed_forward(b, f"layers.{i}"), scale=scale) for i, mixer in enumerate(mixers)],
        embedding_scale=c.number("embedding_multiplier", 1),
        logit_scale=1 / c.number("logits_scaling", 1),
        renames=_RENAMES,
    )


def granite_attention(b: Builder, index: int, rope: Rope | None) -> Block:
    bias = b.config.flag("attention_bias")
    return b.attention(index, rope, bias=bias, out_bias=bias, scale=b.config.number("attention_multiplier", 1))


def _mamba(b: Builder, name: str) -> Mamba2:
    channels, heads = b.config.size("mamba_expand") * b.hidden, b.config.size("mamba_n_heads")
    head_dim = channels // heads
    if channels % heads or head_dim > MAX_MAMBA_SIZE or b.config.get("mamba_d_head") not in ("auto", head_dim):
        raise ValueError(f"{heads} Mamba heads of the size mamba_d_head do not make {channels} channels")
    return mamba2(b, name, _MAMBA_KEYS, head_dim)


def dense_feed_forward(b: Builder, layer: str) -> list[Block]:
    return [b.mlp(f"{layer}.mlp", bias=b.config.flag("mlp_bias"))]


def routed_feed_forward(b: Builder, layer: str) -> list[Block]:
    router = b.router(f"{layer}.block_sparse_moe.router", "num_local_experts")
    return [b.experts(f"{layer}.block_sparse_moe.experts", router, b.config.size("intermediate_size"))]


def shared_feed_forward(b: Builder, layer: str) -> list[Block]:
    """Experts and an MLP beside them, or either alone."""
    blocks = routed_feed_forward(b, layer) if b.config.size("num_local_experts", least=0) else []
    if size := b.config.size("shared_intermediate_size", least=0 if blocks else 1):
        gate, up = b.linear(f"{layer}.shared_mlp.input_linear", 2 * size, b.hidden).split(size, size)
        blocks.append(Mlp(gate, up, b.linear(f"{layer}.shared_mlp.output_linear", b.hidden, size), b.activation()))
    return blocks


_DENSE = {"max_position_embeddings": 2048}
_ROUTED = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto"}
_MAMBA |= {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": True}
_HYBRID = _ROUTED | _MAMBA | {"shared_intermediate_size": 1024}
FAMILIES = {
    "granite": Family("GraniteForCausalLM", partial(granite, feed_forward=dense_feed_forward), _DENSE),
    "granitemoe": Family("GraniteMoeForCausalLM", partial(granite, feed_forward=routed_feed_forward), _ROUTED),
    "granitemoeshared": Family(
        "GraniteMoeSharedForCausalLM",
        partial(granite, feed_forward=shared_feed_forward),
        _ROUTED | {"shared_intermediate_size": 0},
    ),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite_hybrid, _HYBRID),
}
