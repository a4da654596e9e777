"""Qwen2, Qwen3 and Qwen3-MoE, and the decoders of Qwen-VL, whose three position axes are equal for text."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tsllm.models.blocks import Block, Layer
from tsllm.models.builder import Builder, Family
from tsllm.models.config import Config
from tsllm.models.description import Description


def _windows(b: Builder) -> list[int]:
    window, first = b.window(), b.config.size("max_window_layers", least=0)
    return b.windows(window if b.config.flag("use_sliding_window") else 0, lambda i: i >= first)


def has_experts(b: Builder, index: int, count_key: str) -> bool:
    c = b.config
    dense, step = c.get("mlp_only_layers") or (), c.size("decoder_sparse_step", 1)
    return c.size(count_key, least=0) > 0 and index not in dense and (index + 1) % step == 0


def _description(b: Builder, layers: Iterable[Layer]) -> Description:
    """The models for a million tokens need dual chunk attention past their trained length, so they stop there."""
    made, chunks = b.description(layers), Config(b.config.get("dual_chunk_attention_config") or {}, {})
    trained = chunks.size("original_max_position_embeddings", made.max_positions, most=1 << 62)
    return replace(made, max_positions=min(made.max_positions, trained))


def qwen2(b: Builder) -> Description:
    rope = b.rope()
    layers = (
        b.layer(i, b.attention(i, rope, bias=True, window=window), b.mlp(f"layers.{i}.mlp"))
        for i, window in enumerate(_windows(b))
    )
    return _description(b, layers)


def qwen3(b: Builder, *, slides: bool = True) -> Description:
    rope, bias = b.rope(), b.config.flag("attention_bias")
    layers = (
        b.layer(
            i, b.attention(i, rope, bias=bias, out_bias=bias, head_norms=True, window=window), b.mlp(f"layers.{i}.mlp")
        )
        for i, window in enumerate(_windows(b) if slides else [0] * b.num_layers)
    )
    return _description(b, layers)


def qwen3_moe(b: Builder, *, vision: bool = False) -> Description:
    c = b.config
    window = 0 if vision else b.window() * c.flag("use_sliding_window")
    rope, bias = b.rope(), c.flag("attention_bias")
    count_key = c.either("num_experts", "num_local_experts")
    normalize = c.flag("norm_topk_prob") or vision
    size = c.size("moe_intermediate_size")

    def feed_forward(i: int) -> Block:
        if not has_experts(b, i, count_key):
            return b.mlp(f"layers.{i}.mlp")
        router = b.router(f"layers.{i}.mlp.gate", count_key, normalize=normalize)
        return b.experts(f"layers.{i}.mlp.experts", router, size)

    layers = (
        b.layer(i, b.attention(i, rope, bias=bias, out_bias=bias, head_norms=True, window=window), feed_forward(i))
        for i in range(b.num_layers)
    )
    return _description(b, layers)


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MOE = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_VL2 = _QWEN | {"num_key_value_heads": 8, "max_window_layers": 80, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_VL3 = {"max_position_embeddings": 128000, "rope_theta": 5e5}

FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", qwen2, _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3_moe, _QWEN | _MOE),
    "qwen2_vl_text": Family(None, qwen2, _VL2),
    "qwen2_5_vl_text": Family(None, qwen2, _VL2),
    "qwen3_vl_text": Family(None, partial(qwen3, slides=False), _VL3 | {"head_dim": 128, "num_key_value_heads": 32}),
    "qwen3_vl_moe_text": Family(
        None, partial(qwen3_moe, vision=True), _VL3 | {"num_key_value_heads": 16, "num_experts_per_tok": 4}
    ),
}
