"""BERT, and RoBERTa with its multilingual forms, which number their positions from the padding token's id on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tsllm.checkpoints.parameters import Parameter, Precision
from tsllm.models.blocks import GELU, Attention, Block, Branch, Dense, Layer, LayerNorm, Mlp, Residual, Vector
from tsllm.models.builder import Builder
from tsllm.models.config import Config
from tsllm.models.description import Description

# The prefix of each model_type's tensor names.
ENCODERS = {"bert": "bert.", "roberta": "roberta.", "xlm-roberta": "roberta.", "camembert": "roberta."}
_DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
_SCORERS = {"bert.": ("bert.pooler.dense", "classifier"), "roberta.": ("classifier.dense", "classifier.out_proj")}


def describe_encoder(config: Mapping[str, Any], *, scores: bool) -> Description:
    c = Config(config, _DEFAULTS | {"pad_token_id": 1})
    c.require("position_embedding_type", "absolute")
    for key in ("is_decoder", "add_cross_attention", "is_encoder_decoder", "is_causal"):
        c.require(key, False)
    c.ignore("tie_word_embeddings", "directionality", "sentence_transformers", "sbert_ce_default_activation_function")
    c.ignore(*(key for key in config if key.startswith("pooler_")))  # of the first BERT's own code
    b = Builder(c, ENCODERS[config["model_type"]] if scores else "")
    first_position = (
        0 if config["model_type"] == "bert" else c.size("pad_token_id", least=0, most=b.max_positions - 2) + 1
    )
    description = Description(
        embedding=b.linear("embeddings.word_embeddings", b.vocab, b.hidden, precision=Precision.INT8),
        layers=tuple(_layer(b, f"encoder.layer.{index}") for index in range(b.num_layers)),
        final_norm=None,
        head=None,
        tied=False,
        max_positions=b.max_positions - first_position,
        positions=b.vector("embeddings.position_embeddings.weight", b.max_positions, b.hidden),
        first_position=first_position,
        segments=b.vector("embeddings.token_type_embeddings.weight", c.size("type_vocab_size"), b.hidden),
        embedding_norm=_layer_norm(b, "embeddings"),
        is_encoder=True,
        longest_run=b.max_positions,
        scorer=_scorer(b) if scores else (),
        prefix=b.prefix,
        renames=(("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")),
        spare_tensors=("embeddings.position_ids", "embeddings.token_type_ids"),
    )
    return replace(description, unknown_keys=c.unknown_keys())


def _layer(b: Builder, name: str) -> Layer:
    if b.heads * b.head_dim != b.hidden:
        raise ValueError(f"{b.heads} heads do not divide a hidden_size of {b.hidden}")
    size = b.config.size("intermediate_size")
    query, key, out = (
        b.linear(f"{name}.attention.{part}", b.hidden, b.hidden, bias=True)
        for part in ("self.query", "self.key", "output.dense")
    )
    value = b.linear(f"{name}.attention.self.value", b.hidden, b.hidden, bias=True)
    # A step holds whole texts, so no keys or values outlive it, and all layers share one layer of the KV cache.
    attention = Attention(0, b.heads, b.heads, b.head_dim, query, key, value, out, b.head_dim**-0.5, None)
    mlp = Mlp(
        gate=b.linear(f"{name}.intermediate.dense", size, b.hidden, bias=True),
        up=None,
        down=b.linear(f"{name}.output.dense", b.hidden, size, bias=True),
        activation=GELU if b.config.get("hidden_act") == "gelu" else b.activation(),
    )

    def then_norm(block: Block, owner: str) -> Residual:
        return Residual((Branch(block),), sum_norm=_layer_norm(b, f"{name}.{owner}"))

    return Layer((then_norm(replace(attention, looks_ahead=True), "attention.output"), then_norm(mlp, "output")))


def _layer_norm(b: Builder, owner: str) -> LayerNorm:
    weight, bias = (b.vector(f"{owner}.LayerNorm.{part}", b.hidden) for part in ("weight", "bias"))
    return LayerNorm(weight, bias, b.config.number("layer_norm_eps"))


def _scorer(b: Builder) -> tuple[Dense, ...]:
    def dense(name: str, outputs: int, *, tanh: bool) -> Dense:
        weight = Vector(outputs * b.hidden, Parameter(f"{name}.weight", (outputs, b.hidden)))
        return Dense(weight, Vector(outputs, Parameter(f"{name}.bias", (outputs,))), tanh)

    inner, last = _SCORERS[b.prefix]
    return dense(inner, b.hidden, tanh=True), dense(last, 1, tanh=False)
