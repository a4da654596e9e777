"""ModernBERT: a layer norm before each block, RoPE, a gated MLP, and a window on both sides in most layers."""

from dataclasses import replace

from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import Branch, Dense, Layer, LayerNorm, Mlp, Residual
from tsllm.models.builder import FULL, SLIDING
from tsllm.models.config import MAX_POSITIONS
from tsllm.models.description import Description
from tsllm.models.encoders.builder import DEFAULTS, Encoder, EncoderBuilder
from tsllm.models.rope import Rope, layered_rope_options, read_rope

_HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU", "swish": "SiLU", "relu": "ReLU", "tanh": "Tanh"}


def modernbert(b: EncoderBuilder) -> Description:
    c = b.config
    c.ignore("deterministic_flash_attn", "initializer_cutoff_factor")
    c.require("classifier_pooling", "cls", "mean")
    every, radius = c.size("global_attn_every_n_layers"), c.size("local_attention", least=2, most=MAX_POSITIONS) // 2
    c.require("sliding_window", radius)
    options = layered_rope_options(c, {FULL: c.number("global_rope_theta"), SLIDING: c.number("local_rope_theta")})
    options[SLIDING] |= c.get("rope_scaling") or {}
    ropes = {kind: read_rope(each, b.head_dim, b.max_positions) for kind, each in options.items()}
    kinds = b.layer_types(lambda index: SLIDING if index % every else FULL)
    return b.encoder(
        (_layer(b, index, ropes[kind], radius * (kind == SLIDING)) for index, kind in enumerate(kinds)),
        table="tok_embeddings",
        max_positions=min(ropes[kind].max_positions for kind in kinds),
        embedding_norm=_norm(b, "embeddings.norm"),
        scorer=_scorer(b) if b.scores else (),
        scorer_pooling=c.get("classifier_pooling"),
    )


def _layer(b: EncoderBuilder, index: int, rope: Rope, radius: int) -> Layer:
    """The first has the embedding's norm before it, and the last has the model's final norm after it."""
    c, name, hidden = b.config, f"layers.{index}", b.hidden
    bias, size = c.flag("attention_bias"), c.size("intermediate_size")
    qkv = b.linear(f"{name}.attn.Wqkv", 3 * hidden, hidden, bias=bias).split(hidden, hidden, hidden)
    attention = b.self_attention([*qkv, *b.projections(f"{name}.attn", "Wo", bias=bias)], rope, radius=radius)
    gate, up = b.linear(f"{name}.mlp.Wi", 2 * size, hidden, bias=c.flag("mlp_bias")).split(size, size)
    down = b.linear(f"{name}.mlp.Wo", hidden, size, bias=c.flag("mlp_bias"))
    mixing = Branch(attention, _norm(b, f"{name}.attn_norm") if index else None)
    feeding = Branch(Mlp(gate, up, down, b.activation("hidden_activation")), _norm(b, f"{name}.mlp_norm"))
    final_norm = _norm(b, "final_norm") if index == b.num_layers - 1 else None
    return Layer((Residual((mixing,)), Residual((feeding,), sum_norm=final_norm)))


def _norm(b: EncoderBuilder, name: str) -> LayerNorm:
    return b.layer_norm(name, bias=b.config.flag("norm_bias"), eps_key="norm_eps")


def _scorer(b: EncoderBuilder) -> tuple[Dense, ...]:
    if (activation := b.config.get("classifier_activation")) not in _HEAD_ACTIVATIONS:
        raise UnsuitedError(f"its classifier_activation is {shown(activation)}")
    inner = b.dense("head.dense", b.hidden, bias=b.config.flag("classifier_bias"))
    inner = replace(inner, activation=_HEAD_ACTIVATIONS[activation], norm=_norm(b.head, "head.norm"))
    return inner, b.dense("classifier")


_DEFAULTS = DEFAULTS | {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22, "norm_eps": 1e-5}
_DEFAULTS |= {"max_position_embeddings": 8192, "hidden_activation": "gelu", "global_attn_every_n_layers": 3}
_DEFAULTS |= {"local_attention": 128, "global_rope_theta": 16e4, "local_rope_theta": 1e4}
_DEFAULTS |= {"classifier_pooling": "cls", "classifier_activation": "gelu"}
ENCODERS = {"modernbert": Encoder("model.", modernbert, _DEFAULTS)}
