"""Qwen4-Exp."""

from functools import partial

import numpy as np

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures import qwen3_5
from tsllm.checkpoints.formats.gguf.restoring import (
    Config,
    Layer,
    change,
    fuse_experts,
    norms_minus_one,
    restore_shapes,
    split_attention,
)
from tsllm.checkpoints.formats.gguf.source import Json, Source
from tsllm.checkpoints.formats.safetensors import Tensor, tensor_of
from tsllm.checkpoints.quantized.coded import joined

_CONNECTION = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
# The hash's constants are metadata in GGUF, and tensors in transformers.
_HASH = {
    "layer_multipliers": "layer_multipliers",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "head_offsets": "ngram_heads_offsets",
}
_NAMES = qwen3_5.NAMES | {
    **{
        f"hc_{old}_{part}": f"{new}_hyper_connection.{name}"
        for old, new in (("attn", "attn"), ("ffn", "mlp"))
        for part, name in (_CONNECTION | {"inject": "block_inject_weight"}).items()
    },
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"ple_{key}": f"ple.ple_embedding.{name}" for key, name in _HASH.items()},
    "per_layer_token_embd": "ple.ple_embedding.ngram_embedding",
}


def _qwen4exp(s: Source) -> Json:
    own = s.taken(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
        indexer_compress_ratio="attention.compress_ratios",
    )
    if s.has("indexer.q_norm.weight") and not own.get("indexer_compress_ratio"):
        raise s.keys.refusal("attention.compress_ratios", "but its attention has an indexer. Convert the model again")
    # The file has no key for the gate, which llama.cpp always takes to be a sigmoid.
    own |= {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "indexer_kv_heads": 1}
    own |= _ngrams(s) if s.keys.get("ple.layers") else {}
    return qwen3_5.ARCHITECTURES["qwen35moe"].config(s) | own


def _ngrams(s: Source) -> Json:
    layers, (rows, size) = s.keys["ple.layers"], s.tensors["per_layer_token_embd.weight"].shape
    if len(layers) > 1 or not 0 <= layers[0] < s.layers:
        raise s.keys.refusal("ple.layers", "but it has the table of one layer")
    s.keys.require("embedding_length_per_layer_input", size)
    s.keys.get("ple.image_token_id")  # an image's tokens have that id anyway
    config = s.taken(
        ngram_size="ple.ngram_size", heads_per_ngram="ple.heads_per_ngram", ple_conv_kernel_size="ple.conv_kernel"
    )
    sizes = s.keys["ple.head_vocab_sizes"]
    config |= {"ple_layer_ids": [layers[0] + 1], "ple_embed_dim": size * len(sizes)}
    config |= {"ngram_vocab_size_base": sizes[0], "make_ngram_vocab_size_divisible_by": rows}
    config["eos_token_id"] = [s.keys["ple.eos_token_id"]]
    return config | {f"ple_{key}": s.keys[f"ple.{key}"] for key in _HASH}


def _place_ngrams(tensors: Layer, config: Config) -> None:
    """GGUF has the table beside the layers, and transformers within its layer."""

    def integers(values: list[int]) -> Tensor:
        stored = np.array([value % 2**64 for value in values], np.uint64).view(np.int64)
        return Tensor("I64", stored.shape, lambda start, stop: stored[start:stop])

    for number in config.get("ple_layer_ids", ()):
        tensors[f"blk.{number - 1}.per_layer_token_embd.weight"] = tensors.pop("per_layer_token_embd.weight")
        tensors.update({f"blk.{number - 1}.ple_{key}": integers(config[f"ple_{key}"]) for key in _HASH})


def _restore_layer(layer: Layer, config: Config) -> None:
    for name in ("hc_attn", "hc_ffn"):
        if merged := layer.pop(f"{name}_down_inject.weight", None):
            parts = np.split(np.arange(merged.num_rows), [config["hc_lowrank"]])
            layer[f"{name}_down.weight"], layer[f"{name}_inject.weight"] = (joined([merged], rows) for rows in parts)
    if query := layer.pop("indexer.q_proj.weight", None):
        layer["indexer.qk_proj.weight"] = joined([query, layer.pop("indexer.k_proj.weight")])
    change(layer, r"ple_norm_\w+\.weight", lambda tensor: tensor_of(tensor.read_floats() - 1))
    change(layer, r"ple_conv1d\.weight", lambda each: tensor_of(each.read_floats().reshape(each.num_rows, 1, -1)))


ARCHITECTURES = {
    "qwen4exp": Architecture(
        _qwen4exp,
        _NAMES,
        {f"output_hc_{part}": f"model.hyper_connection_mixer.{name}" for part, name in _CONNECTION.items()},
        model_steps=(norms_minus_one, _place_ngrams),
        layer_steps=(
            partial(split_attention, is_gated=True),
            qwen3_5.regroup_value_heads,
            fuse_experts,
            restore_shapes,
            _restore_layer,
        ),
    )
}
