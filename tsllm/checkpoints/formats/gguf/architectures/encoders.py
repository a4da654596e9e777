"""Encoders: BERT with DistilBERT, Nomic's BERT, ModernBERT and EmbeddingGemma."""

import numpy as np
from gguf import PoolingType

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures import gemma
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import Config, Layer, norms_minus_one
from tsllm.checkpoints.formats.gguf.source import FULL, SLIDING, Json, Source, kinds
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.errors import ModelError

_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_BERT = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_NOMIC = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
_MODERN = {"attn_norm": "attn_norm", "attn_qkv": "attn.Wqkv", "attn_output": "attn.Wo"}
_MODERN |= {"ffn_norm": "mlp_norm", "ffn_up": "mlp.Wi", "ffn_down": "mlp.Wo"}
_MODERN_MODEL = {"token_embd": "model.embeddings.tok_embeddings", "token_embd_norm": "model.embeddings.norm"}
_MODERN_MODEL |= {"output_norm": "model.final_norm", "cls": "head.dense", "cls.norm": "head.norm"}
_MODERN_MODEL |= {"cls.output": "classifier"}
_GEMMA2 = gemma.NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "ple_block.per_layer_input_gate",
    "proj": "ple_block.per_layer_projection",
    "post_norm": "ple_block.post_per_layer_input_norm",
}
_GEMMA2_MODEL = {
    "output": "model.embedding_projection",
    "per_layer_model_proj": "model.ple.per_layer_model_projection",
    "per_layer_proj_norm": "model.ple.per_layer_projection_norm",
}


def _encoder(s: Source, model_type: str, architecture: str) -> Json:
    heads = s.one("attention.head_count")
    s.keys.require("attention.causal", False)
    s.keys.require("attention.head_count_kv", heads)
    s.keys.get("classifier.output_labels")  # an embedder's config.json may name labels too
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        s.keys.require(key, s.keys["embedding_length"] // heads)
    # The converter takes ModernBERT's norm_eps for that of an RMS norm.
    eps = s.keys.get("attention.layer_norm_rms_epsilon") or s.keys["attention.layer_norm_epsilon"]
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "num_hidden_layers": s.layers,
        "hidden_size": s.keys["embedding_length"],
        "intermediate_size": s.one("feed_forward_length"),
        "num_attention_heads": heads,
        "vocab_size": s.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": s.keys["context_length"],
        "norm_eps" if model_type == "modernbert" else "layer_norm_eps": eps,
    }


def _with_segments(s: Source, model_type: str, architecture: str) -> Json:
    if "cls.output.weight" in s.tensors:
        raise ModelError(
            "The GGUF file is of a BERT reranker or classifier, whose head it does not describe in full. "
            "Build that from its original files."
        )
    table = s.tensors.get("token_types.weight")
    count = table.shape[0] if table and len(table.shape) > 1 else 1
    return _encoder(s, model_type, architecture) | {"type_vocab_size": count}


def _restore_segments(tensors: Layer, config: Config) -> None:
    """The converter drops a dimension of size 1. DistilBERT has no segments, and is BERT with one of zeros."""
    table, hidden = tensors.get("token_types.weight"), config["hidden_size"]
    values = table.read_floats() if table else np.zeros(hidden, np.float32)
    tensors["token_types.weight"] = tensor_of(values.reshape(-1, hidden))


def _nomic_bert(s: Source) -> Json:
    return _with_segments(s, "nomic_bert", "NomicBertModel") | {"rope_parameters": s.rope()}


def _modernbert(s: Source) -> Json:
    """The first of every few layers has full attention."""
    window, pattern = s.keys.get("attention.sliding_window"), s.keys.get("attention.sliding_window_pattern", 3)
    slides = pattern if isinstance(pattern, list) else [not pattern or i % pattern for i in range(s.layers)]
    full = s.rope()
    config = _encoder(s, "modernbert", "ModernBertModel") | {
        "local_attention": window or ...,
        "layer_types": kinds([window and each for each in slides], SLIDING),
        "rope_parameters": {FULL: full, SLIDING: full | {"rope_theta": s.keys.get("rope.freq_base_swa", 10_000.0)}},
        "hidden_activation": s.keys.get("hidden_activation", "gelu"),
        "attention_bias": s.has("attn_qkv.bias"),
        "mlp_bias": s.has("ffn_up.bias"),
        "norm_bias": s.has("output_norm.bias"),
    }
    return config | _modernbert_head(s) if "cls.output.weight" in s.tensors else config


def _modernbert_head(s: Source) -> Json:
    """As in llama.cpp, a file that does not say how it pools takes the mean."""
    s.keys.get("pooling_type")  # it is that of the embedder from which it was trained, or says that it is a reranker
    s.keys.require("classifier.pooling_type", PoolingType.MEAN, PoolingType.CLS)
    shape = s.tensors["cls.output.weight"].shape
    labels = s.keys.get("classifier.output_labels") or [f"LABEL_{i}" for i in range(shape[0] if len(shape) > 1 else 1)]
    return {
        "architectures": ["ModernBertForSequenceClassification"],
        "id2label": dict(enumerate(labels)),
        "classifier_pooling": "cls" if s.keys.get("classifier.pooling_type") == PoolingType.CLS else "mean",
        "classifier_activation": s.keys.get("classifier.activation", "gelu"),
        "classifier_bias": "cls.bias" in s.tensors,
    }


def _restore_head(tensors: Layer, config: Config) -> None:
    if last := tensors.get("cls.output.weight"):
        tensors["cls.output.weight"] = tensor_of(last.read_floats().reshape(-1, config["hidden_size"]))


def _gemma(s: Source) -> Json:
    s.keys.require("attention.causal", False)
    own = {"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
    return decoder(s, gemma.attention_options(s, s.rope()) | own | {"query_pre_attn_scalar": s.head_dim})


def _gemma2(s: Source) -> Json:
    s.keys.require("attention.causal", False)
    config, kv_heads = gemma.attention_options(s, s.rope()), s.each("attention.head_count_kv")
    config |= {
        "model_type": "embedding_gemma2_text",
        "architectures": ["EmbeddingGemma2TextModel"],
        "sliding_window": s.keys["attention.sliding_window"] // 2,
        "head_dim": s.keys["attention.key_length_swa"],
        "global_head_dim": s.head_dim,
        "num_key_value_heads": kv_heads[config["layer_types"].index(SLIDING)],
        "num_global_key_value_heads": kv_heads[-1],
        "hidden_size_per_layer_input": s.keys["embedding_length_per_layer_input"],
        "embedding_dim": s.keys["embedding_length_out"],
    }
    return decoder(s, config)


ARCHITECTURES = {
    "bert": Architecture(
        lambda s: _with_segments(s, "bert", "BertModel"), _BERT, _EMBEDDINGS, "encoder.layer.{}.", (_restore_segments,)
    ),
    "nomic-bert": Architecture(_nomic_bert, _NOMIC, _EMBEDDINGS, "layers.{}.", (_restore_segments,)),
    "modern-bert": Architecture(_modernbert, _MODERN, _MODERN_MODEL, model_steps=(_restore_head,), layer_steps=()),
    "gemma-embedding": Architecture(_gemma, gemma.NAMES, model_steps=(norms_minus_one,)),
    "gemma-embedding2": Architecture(_gemma2, _GEMMA2, _GEMMA2_MODEL),
}
