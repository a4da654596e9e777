"""From config.json to a description, as transformers would read it but without the seconds that its import takes."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tsllm.checkpoints.parameters import Parameter
from tsllm.errors import ModelError, UnsuitedError, shown
from tsllm.models import families
from tsllm.models.blocks import Dense, Vector
from tsllm.models.builder import Builder, Family
from tsllm.models.config import Config
from tsllm.models.description import Description
from tsllm.models.encoders import ENCODERS, describe_encoder
from tsllm.models.multimodal import WRAPPERS


@functools.cache
def all_families() -> dict[str, Family]:
    """The families, by model_type. Every module in families/ has a table of its own."""
    names = [f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__)]
    return {key: family for name in names for key, family in importlib.import_module(name).FAMILIES.items()}


def describe(
    config: Mapping[str, Any],
    *,
    trust_remote_code: bool = False,
    task: str = "generate",
    with_prediction_head: bool = False,
) -> Description:
    """Raises UnsuitedError for a model that only transformers can run, and ModelError for one that nothing can."""
    try:
        if task == "generate":
            description = _describe(config, trust_remote_code)
            return description if with_prediction_head else replace(description, prediction_head=None)
        return _describe_pooling(config, trust_remote_code, scores=task == "rerank")
    except ModelError:
        raise
    except KeyError as error:
        raise ModelError(f"config.json has no {error}.") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise ModelError(f"config.json has a value that cannot be used: {error}.") from None


def _describe_pooling(config: Mapping[str, Any], trust_remote_code: bool, *, scores: bool) -> Description:
    """An encoder, or a decoder without its head."""
    model_type = str(config.get("model_type"))
    name = str((config.get("architectures") or [model_type])[0])
    if any(key != "AutoTokenizer" for key in config.get("auto_map") or ()):
        raise UnsuitedError("it brings code of its own")
    if model_type in ENCODERS:
        return replace(describe_encoder(config, scores=scores), name=name)
    if model_type not in all_families():
        raise UnsuitedError(f"{shown(name)} is not among the described families")
    decoder = _describe({**config, "architectures": None}, trust_remote_code, "model." if scores else "")
    scorer = (Dense(Vector(decoder.hidden, Parameter("score.weight", (1, decoder.hidden)))),) if scores else ()
    return replace(
        decoder, head=None, prediction_head=None, logit_scale=1.0, logit_softcap=0.0, scorer=scorer, name=name
    )


def _describe(config: Mapping[str, Any], trust_remote_code: bool, prefix: str = "model.") -> Description:
    model_type = config.get("model_type")
    wrapper = WRAPPERS.get(model_type) if isinstance(model_type, str) else None
    text = wrapper.text_config(config) if wrapper else config
    family = all_families().get(str(text.get("model_type")))
    classes = config.get("architectures") or []
    architecture = wrapper.architecture if wrapper else family.architecture if family else None
    if not family or not architecture or any(name != architecture for name in classes):
        raise UnsuitedError(f"{shown(classes[0] if classes else model_type)} is not among the described families")
    # Many models still carry the code that they needed before transformers had a class of the same name.
    code = (config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code and (trust_remote_code or str(code).rpartition(".")[2] != architecture):
        raise UnsuitedError("it brings code of its own")

    defaults = {**wrapper.text_defaults(text), **family.defaults} if wrapper else family.defaults
    reader = Config(text, defaults)
    reader.require("is_causal", True)
    for key in ("is_encoder_decoder", "add_cross_attention"):
        reader.require(key, False)
    description = family.describe(Builder(reader, wrapper.prefix if wrapper else prefix))
    if wrapper:
        description = wrapper.around(description, config)
    return replace(description, name=architecture, unknown_keys=reader.unknown_keys())
