"""Gemma 4's assistants: prediction heads in checkpoints of their own, which attend to the model's keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tsllm.checkpoints.parameters import Layout, Parameter, Precision
from tsllm.errors import ModelError, UnsuitedError
from tsllm.models.blocks import Attention, Matrix, Vector
from tsllm.models.builder import Builder
from tsllm.models.config import Config
from tsllm.models.description import Description
from tsllm.models.families.gemma4 import FAMILIES, assistant_layers
from tsllm.models.prediction_head import Clusters, PredictionHead

_DECODERS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_DEFAULTS = {"backbone_hidden_size": 1536, "num_centroids": 2048, "centroid_intermediate_top_k": 32}
_DEFAULTS |= {"tie_word_embeddings": True}


def is_assistant(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _DECODERS


def describe_assistant(config: Mapping[str, Any], model: Description) -> Description:
    """An LM head and a prediction head, with no layers of its own. Raises ModelError unless it suits `model`."""
    try:
        return _describe(config, model)
    except (UnsuitedError, KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        reason = f"its config.json has no {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"This assistant cannot draft for the model: {reason}. Take the model's own one.") from None


def _describe(config: Mapping[str, Any], model: Description) -> Description:
    own, defaults = Config(config, _DEFAULTS), FAMILIES[_DECODERS[config["model_type"]]].defaults
    b = Builder(Config(config["text_config"], defaults), "model.")
    if (wanted := (own.size("backbone_hidden_size"), b.vocab)) != (model.hidden, model.vocab):
        raise ValueError(f"it is for a width and a vocabulary of {wanted}, not {model.hidden, model.vocab}")
    outer = b.under("")
    head = PredictionHead(
        projection=outer.linear("pre_projection", b.hidden, 2 * model.hidden),
        layers=assistant_layers(b, lambda block: _reading(block, model)),
        final_norm=b.norm("norm"),
        back_projection=outer.linear("post_projection", model.hidden, b.hidden),
        clusters=_clusters(outer, own) if own.flag("use_ordered_embeddings") else None,
    )
    count = head.clusters.centroids.outputs if head.clusters else 1
    layout = Layout(count, b.vocab // count, b.hidden)
    table = Parameter("lm_head.weight", (b.vocab, b.hidden), layout, Precision.INT8)
    tied = own.flag("tie_word_embeddings")
    embedding = replace(table, name="model.embed_tokens.weight") if tied else table
    made = Description(Matrix(embedding), (), None, Matrix(table), True, model.max_positions, prediction_head=head)
    return replace(made, name=config["model_type"], spare_tensors=("embed_tokens.",))


def _reading(block: Attention, model: Description) -> Attention:
    """It reads the model's last layer of its kind."""
    sources = [each for each in model.attentions if each.key and bool(each.window) == bool(block.window)]
    if not sources or sources[-1].head_dim != block.head_dim or block.heads % sources[-1].kv_heads:
        raise ValueError("its attention does not fit the model's keys and values")
    source = sources[-1]
    shared = replace(block, cache=source.cache, kv_heads=source.kv_heads, window=min(block.window, source.window))
    return replace(shared, key=None, value=None, key_norm=None, value_norm=None)


def _clusters(b: Builder, config: Config) -> Clusters:
    count = config.size("num_centroids")
    if b.vocab % count:
        raise ValueError(f"{b.vocab} tokens do not form {count} clusters")
    return Clusters(
        b.linear("masked_embedding.centroids", count, b.hidden, precision=Precision.EXACT),
        config.size("centroid_intermediate_top_k", most=count),
        Vector(b.vocab, Parameter("masked_embedding.token_ordering", (b.vocab,), floats_only=False)),
    )
