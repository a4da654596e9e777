"""Models whose attention goes both ways: embedders, rerankers and classifiers. Each family has a file of its own."""

from collections.abc import Mapping
from typing import Any

from tsllm.errors import UnsuitedError
from tsllm.models.config import Config
from tsllm.models.description import Description
from tsllm.models.encoders import bert, distilbert, gemma, gte, modernbert, mpnet, nomic_bert
from tsllm.models.encoders.builder import Encoder, EncoderBuilder

_FAMILIES = (bert, distilbert, gemma, gte, modernbert, mpnet, nomic_bert)
_ENCODERS: dict[str, Encoder] = {
    model_type: encoder for family in _FAMILIES for model_type, encoder in family.ENCODERS.items()
}


def is_encoder(config: Mapping[str, Any]) -> bool:
    encoder = _ENCODERS.get(str(config.get("model_type")))
    return encoder is not None and (not encoder.switch or bool(config.get(encoder.switch)))


def unnumbered_token(config: Mapping[str, Any]) -> int | None:
    """The padding token of a family in which transformers gives that token no position."""
    encoder = _ENCODERS.get(str(config.get("model_type")))
    return encoder.unnumbered_token(config) if encoder else None


def describe_encoder(config: Mapping[str, Any], *, scores: bool, trust_remote_code: bool = False) -> Description:
    """With `scores`, it has the head of its sequence classifier."""
    encoder = _ENCODERS[config["model_type"]]
    for auto_class, code in (config.get("auto_map") or {}).items():
        is_described = not trust_remote_code and str(code).rpartition(".")[2].startswith(encoder.own_classes)
        if auto_class != "AutoTokenizer" and not is_described:
            raise UnsuitedError("it brings code of its own")
    given = (config.get(encoder.section) or {}) if encoder.section else config
    aliased = {key: given[alias] for key, alias in encoder.aliases.items() if given.get(alias) is not None}
    reader = Config({**aliased, **given}, encoder.defaults)
    reader.ignore(encoder.switch, *encoder.aliases.values())
    for key in ("is_decoder", "add_cross_attention", "is_encoder_decoder", "is_causal"):
        reader.require(key, False)
    return encoder.describe(EncoderBuilder(reader, encoder.prefix if scores or encoder.section else "", scores=scores))
