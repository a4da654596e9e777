"""The part of config.json that all decoders make alike from GGUF metadata, and the check that no key is left over."""

import re

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.source import Json, Source
from tsllm.errors import ModelError

# These keys do no harm where a family's function has not read them.
_HARMLESS = re.compile(
    r"""
    # The tensors say the same, and are checked.
      vocab_size | expert_(shared_)?feed_forward_length | expert_shared_count | leading_dense_block_count | ssm\..*
    | full_attention_interval | attention\.recurrent_layers
    # These are about images and sound. A text token has the same position on every axis.
    | n_deepstack_layers | deepstack_mapping | rope\.(dimension_sections|section_order) | (vision|audio|mm)\..*
    # These are for a reranker's head, and for YaRN, where the model has none.
    | classifier\.(pooling_type|activation) | rope\.scaling\.(original_context_length|yarn_.*)
    # Converters write these into files of families for which llama.cpp does not apply them.
    | tensor_data_layout | use_parallel_residual | attn_logit_softcapping | expert_weights_norm
    | attention\.(layer_norm_epsilon|sliding_window(_pattern)?) | rope\.(freq_base_swa|scaling\.(finetuned|alpha))
    """,
    re.VERBOSE,
)
# At 1 these describe a plain router.
_FACTORS = ("expert_group_count", "expert_group_used_count", "expert_weights_scale", "expert_gating_func")


def config_of(architecture: Architecture, source: Source) -> Json:
    if not 1 <= source.layers <= source.keys["block_count"] <= MAX_LAYERS:
        raise ModelError(f"The GGUF file's block_count gives it {source.layers} layers, not 1 to {MAX_LAYERS}.")
    config = architecture.config(source)
    source.keys.check_unread(_HARMLESS)
    return {key: value for key, value in config.items() if value is not ...}


def decoder(source: Source, own: Json, *, rotates_a_part: bool = False) -> Json:
    """The usual keys, with `own` over them. A value of `...` there removes a key.

    A key that the architecture has read by now is its own matter. The others must have their usual values.
    """
    if source.keys.is_unread("attention.causal") and not source.keys["attention.causal"]:
        raise source.keys.refusal(
            "attention.causal",
            "so it is of an embedding model that attends both ways. Build that from its original files",
        )
    if not rotates_a_part:
        source.keys.require("rope.dimension_count", source.head_dim)
    heads = own.get("num_attention_heads") or source.one("attention.head_count")
    config = {
        "num_hidden_layers": source.layers,
        "hidden_size": source.keys["embedding_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": max(source.each("attention.head_count_kv"))
        if "attention.head_count_kv" in source.keys
        else heads,
        "head_dim": source.head_dim,
        "vocab_size": source.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": source.keys["context_length"],
        "rms_norm_eps": own.get("rms_norm_eps") or source.keys["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in source.tensors,
    }
    if "feed_forward_length" in source.keys:
        config["intermediate_size"] = source.each("feed_forward_length")[0]
    if source.has("attn_q.bias") or source.has("attn_qkv.bias"):
        config["attention_bias"] = True
    if source.has("ffn_up.bias"):
        config["mlp_bias"] = True
    config |= own
    if "rope_parameters" not in config:
        config["rope_parameters"] = source.rope()
    _check_the_rest(source, config)
    return config


def _check_the_rest(s: Source, config: Json) -> None:
    usual: Json = {"embedding_length_out": (0, config["hidden_size"]), "attention.value_length": (s.head_dim,)}
    for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
        usual[key] = (config["head_dim"],)
    for key, values in (usual | dict.fromkeys(_FACTORS, (0, 1))).items():
        if s.keys.is_unread(key):
            s.keys.require(key, *values)
