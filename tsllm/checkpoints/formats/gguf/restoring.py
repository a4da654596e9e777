"""Steps that undo the changes that llama.cpp's converter makes to the tensors of many architectures."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor, tensor_of
from tsllm.checkpoints.quantized.coded import as_matrices, joined

Layer = dict[str, Tensor]  # by GGUF's names, without the layer's number
Config = Mapping[str, Any]
Step = Callable[[Layer, Config], None]  # changes the layer in place, and is also called on layers of other kinds


def change(layer: Layer, names: str, how: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor whose whole name matches the regular expression."""
    layer.update({name: how(tensor) for name, tensor in layer.items() if re.fullmatch(names, name)})


def transposed(outer: int, first: int, second: int, inner: int = 1) -> np.ndarray:
    """The order that swaps the middle two of four dimensions."""
    return np.arange(outer * first * second * inner).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()


def split_attention(layer: Layer, config: Config, *, is_gated: bool = False) -> None:
    """The converter can put the queries, the keys and the values in one matrix."""
    if "attn_output.weight" not in layer:
        return
    queries = layer["attn_output.weight"].shape[1] * (2 if is_gated else 1)
    for ending in ("weight", "bias"):
        if fused := layer.pop(f"attn_qkv.{ending}", None):
            parts = np.split(np.arange(fused.num_rows), [queries, (queries + fused.num_rows) // 2])
            layer |= {f"attn_{name}.{ending}": joined([fused], rows) for name, rows in zip("qkv", parts, strict=True)}


def rotate_halves(layer: Layer, config: Config) -> None:
    """GGUF's Llama rotates neighbouring dimensions, where transformers rotates a head's two halves."""
    pairs = config["head_dim"] // 2
    change(layer, r"attn_[qk]\.\w+", lambda each: joined([each], transposed(each.num_rows // 2 // pairs, pairs, 2)))


def fuse_experts(layer: Layer, config: Config, *, is_gpt_oss: bool = False) -> None:
    """gpt-oss has its gate's and its up projection's rows in turn, and its matrices transposed."""
    if "ffn_gate_inp.weight" not in layer:
        return
    count = layer["ffn_gate_inp.weight"].num_rows
    if gate := layer.pop("ffn_gate_exps.weight", None):
        runs = gate.num_rows if is_gpt_oss else count
        order = transposed(1, 2, runs, gate.num_rows // runs)
        layer["ffn_gate_up_exps.weight"] = joined([gate, layer.pop("ffn_up_exps.weight")], order)
    if gate := layer.pop("ffn_gate_exps.bias", None):
        both = np.stack([gate.read_floats(), layer.pop("ffn_up_exps.bias").read_floats()], axis=-1)
        layer["ffn_gate_up_exps.bias"] = tensor_of(both.reshape(count, -1))
    for name in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
        layer[name] = as_matrices(layer[name], count, flipped=is_gpt_oss)


def restore_shapes(layer: Layer, config: Config) -> None:
    """The converter drops dimensions of size 1."""
    change(layer, r"(ssm_conv1d|shortconv\.conv)\.weight", lambda tensor: tensor_of(tensor.read_floats()[:, None]))
    change(layer, r"ffn_gate_inp_shexp\.weight", _as_one_row)


def norms_minus_one(tensors: Layer, config: Config) -> None:
    """For a family whose norms scale by 1 + weight. The converter adds the 1."""
    change(tensors, r"(?!.*ssm_norm).*norm\.weight", lambda tensor: tensor_of(tensor.read_floats() - 1))


def _as_one_row(vector: Tensor) -> Tensor:
    return replace(tensor_of(vector.read_floats().reshape(1, -1)), origin=vector.origin)


USUAL_STEPS: tuple[Step, ...] = (split_attention, fuse_experts, restore_shapes)
LLAMA_STEPS: tuple[Step, ...] = (*USUAL_STEPS, rotate_halves)
