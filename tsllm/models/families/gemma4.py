"""Gemma 4: Gemma 3's layers with wider global heads, and by size with experts, shared KV or inputs for each layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tsllm.checkpoints.parameters import Precision
from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import Attention, Branch, Layer, LayerInput, Norm, Residual, Rows, Vector
from tsllm.models.builder import FULL, MAX_HEAD_SIZE, SLIDING, Builder, Family
from tsllm.models.config import checked_size
from tsllm.models.description import Description
from tsllm.models.families.gemma3 import DEFAULTS, between_norms
from tsllm.models.rope import read_rope

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4(b: Builder, *, unified: bool) -> Description:
    c = b.config
    c.require("use_bidirectional_attention", "vision", False)
    if unified:
        c.require("enable_moe_block", False)
        c.require("hidden_size_per_layer_input", 0)
    kinds = _kinds(b)
    first_shared = b.num_layers - c.size("num_kv_shared_layers", 0, least=0, most=b.num_layers - 1)
    if set(kinds[:first_shared]) != set(kinds):
        raise ValueError("a layer shares keys and values with a kind of layer that does not come before it")
    wide = 2 if c.flag("use_double_wide_mlp") else 1

    layers: list[Layer] = []
    spare: list[str] = []
    caching: dict[str, Attention] = {}  # the last layer of each kind that has keys of its own
    for i, (kind, shape) in enumerate(zip(kinds, _head_shapes(b, kinds), strict=True)):
        name, attention = f"layers.{i}", _attention(b, i, kind, shape)
        if i < first_shared:
            caching[kind] = attention
        elif shape != (caching[kind].kv_heads, caching[kind].head_dim):
            raise ValueError("layers that share keys and values have heads of different shapes")
        else:
            attention = replace(
                attention, cache=caching[kind].cache, key=None, value=None, key_norm=None, value_norm=None
            )
            spare += [f"{name}.self_attn.{part}." for part in ("k_proj", "v_proj", "k_norm")]
        residuals = [
            between_norms(b, attention, f"{name}.input_layernorm", f"{name}.post_attention_layernorm"),
            _feed_forward(b, name, c.size("intermediate_size") * (wide if i >= first_shared else 1)),
        ]
        if size := c.size("hidden_size_per_layer_input", 0, least=0):
            residuals.append(Residual((Branch(_layer_input(b, i, size)),), b.norm(f"{name}.post_per_layer_input_norm")))
        layers.append(Layer(tuple(residuals), b.vector(f"{name}.layer_scalar", 1)))
    softcap = c.number("final_logit_softcapping", 0)
    return b.description(layers, embedding_scale=b.hidden**0.5, logit_softcap=softcap, spare_tensors=tuple(spare))


def assistant_layers(b: Builder, reading: Callable[[Attention], Attention]) -> tuple[Layer, ...]:
    """The layers of an assistant. `reading` points each one's attention at the keys and values of its model."""
    b.config.require("enable_moe_block", False)
    kinds, layers = _kinds(b), []
    for i, (kind, shape) in enumerate(zip(kinds, _head_shapes(b, kinds), strict=True)):
        name, attention = f"layers.{i}", reading(_attention(b, i, kind, shape))
        mixing = between_norms(b, attention, f"{name}.input_layernorm", f"{name}.post_attention_layernorm")
        feed_forward = _feed_forward(b, name, b.config.size("intermediate_size"))
        layers.append(Layer((mixing, feed_forward), b.vector(f"{name}.layer_scalar", 1)))
    return tuple(layers)


def _kinds(b: Builder) -> list[str]:
    return [*b.layer_types(lambda i: SLIDING if (i + 1) % 6 else FULL)[:-1], FULL]


def _head_shapes(b: Builder, kinds: list[str]) -> list[tuple[int, int]]:
    kv_heads = b.config.size("num_global_key_value_heads", b.kv_heads)
    return head_shapes(b, kinds, kv_heads if b.config.flag("attention_k_eq_v") else b.kv_heads)


def head_shapes(b: Builder, kinds: list[str], global_kv_heads: int) -> list[tuple[int, int]]:
    """The KV heads and the head size of each layer."""
    c = b.config
    full = global_kv_heads, c.size("global_head_dim", 512, most=MAX_HEAD_SIZE)
    if "per_layer_config" not in c.given:
        return [full if kind == FULL else (b.kv_heads, b.head_dim) for kind in kinds]
    shapes = [{"num_key_value_heads": b.kv_heads, "head_dim": b.head_dim} for _ in kinds]
    for index, changes in (c.get("per_layer_config") or {}).items():
        if not 0 <= int(index) < len(kinds) or not changes.keys() <= shapes[0].keys():
            raise UnsuitedError(f"its per_layer_config has {shown(changes)} for layer {shown(index)}")
        shapes[int(index)] |= {key: checked_size(key, value, most=MAX_HEAD_SIZE) for key, value in changes.items()}
    return [(shape["num_key_value_heads"], shape["head_dim"]) for shape in shapes]


def _attention(b: Builder, index: int, kind: str, shape: tuple[int, int]) -> Attention:
    c, head_dim = b.config, shape[1]
    shared = {key: c.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = read_rope(shared | (c.get("rope_parameters") or _ROPES)[kind], head_dim, b.max_positions)
    bias, window = c.flag("attention_bias"), b.window()
    attention = b.attention(index, rope, bias=bias, out_bias=bias, head_norms=True, shape=shape, scale=1.0)
    attention = replace(attention, value_norm=Norm(Vector(head_dim, offset=1), b.eps))
    if kind == SLIDING:
        return replace(attention, window=window)
    return replace(attention, value=None) if c.flag("attention_k_eq_v") else attention


def _feed_forward(b: Builder, name: str, size: int) -> Residual:
    activation = b.activation("hidden_activation")
    mlp = b.mlp(f"{name}.mlp", size, activation=activation)
    before, after = f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm"
    if not b.config.flag("enable_moe_block"):
        return between_norms(b, mlp, before, after)
    router = b.router(
        f"{name}.router.proj",
        "num_experts",
        "top_k_experts",
        norm=Norm(replace(b.vector(f"{name}.router.scale", b.hidden), scale=b.hidden**-0.5), b.eps),
        expert_scale=b.vector(f"{name}.router.per_expert_scale", b.config.size("num_experts")),
    )
    experts = b.experts(f"{name}.experts", router, b.config.size("moe_intermediate_size"), activation)
    dense = Branch(mlp, b.norm(before), b.norm(f"{after}_1"))
    return Residual((dense, Branch(experts, b.norm(f"{before}_2"), b.norm(f"{after}_2"))), b.norm(after))


def _layer_input(b: Builder, index: int, size: int) -> LayerInput:
    rows, width = b.config.size("vocab_size_per_layer_input"), b.num_layers * size
    if rows < b.vocab:
        raise UnsuitedError("its vocab_size_per_layer_input is less than its vocab_size")
    return LayerInput(
        gate=b.linear(f"layers.{index}.per_layer_input_gate", size, b.hidden),
        out=b.linear(f"layers.{index}.per_layer_projection", b.hidden, size),
        activation=b.activation("hidden_activation"),
        context=replace(b.linear("per_layer_model_projection", width, b.hidden), rows=Rows(index * size, size, width)),
        context_scale=b.hidden**-0.5,
        context_norm=b.norm("per_layer_projection_norm", size),
        table=b.linear("embed_tokens_per_layer", rows, width, precision=Precision.INT8),
        first_column=index * size,
        table_scale=size**0.5,
        mix_scale=2**-0.5,
    )


_GEMMA4 = DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30}
_PER_LAYER = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}

FAMILIES = {
    "gemma4_text": Family(
        "Gemma4ForCausalLM", partial(gemma4, unified=False), _GEMMA4 | _PER_LAYER | {"sliding_window": 512}
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        partial(gemma4, unified=True),
        _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144},
    ),
}
