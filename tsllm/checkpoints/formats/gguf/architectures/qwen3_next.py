"""Qwen3-Next.

The converter takes its fused projection apart, and the parts often get different types. So a file is read as Qwen3.5
with experts, which computes the same from matrices that are apart, and each keeps its own bits.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from tsllm.checkpoints.formats.gguf.architectures import qwen3_5
from tsllm.checkpoints.formats.gguf.restoring import Config, Layer, fuse_experts, restore_shapes, split_attention
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.quantized.coded import joined


def _unfuse(layer: Layer, config: Config) -> None:
    """A fused matrix has the rows of one key head after another. Only the first converter left ssm_in fused."""
    if "ssm_a" not in layer:
        return
    heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    group = config["linear_num_value_heads"] // heads

    def pieces(count: int, *sizes: int) -> list[np.ndarray]:
        rows = np.arange(count).reshape(heads, sum(sizes))
        return [piece.ravel() for piece in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]

    if fused := layer.pop("ssm_in.weight", None):
        *qkv, gate = pieces(fused.num_rows, key_dim, key_dim, *[group * config["linear_value_head_dim"]] * 2)
        layer |= {"attn_qkv.weight": joined([fused], np.concatenate(qkv)), "attn_gate.weight": joined([fused], gate)}
    rates = layer.pop("ssm_ba.weight")
    beta, alpha = (joined([rates], rows) for rows in pieces(rates.num_rows, group, group))
    layer |= {"ssm_beta.weight": beta, "ssm_alpha.weight": alpha}
    layer["ssm_a"] = tensor_of(np.log(-layer["ssm_a"].read_floats()))


_STEPS = (partial(split_attention, is_gated=True), _unfuse, fuse_experts, restore_shapes)
ARCHITECTURES = {"qwen3next": replace(qwen3_5.ARCHITECTURES["qwen35moe"], layer_steps=_STEPS)}
