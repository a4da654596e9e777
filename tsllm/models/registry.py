"""From config.json to a description, as transformers would read it but without the seconds that its import takes."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tsllm.errors import ModelError, UnsuitedError, shown
from tsllm.models import families
from tsllm.models.aliases import known_class, known_type
from tsllm.models.builder import FULL, SLIDING, Builder, Family
from tsllm.models.config import Config
from tsllm.models.description import Description
from tsllm.models.encoders import describe_encoder, is_encoder
from tsllm.models.multimodal import WRAPPERS, Wrapper
from tsllm.models.scorers import classification_head, with_token_head

# transformers picks a class by model_type. Trainers leave other names in `architectures`, such as FSDPLlamaForCausalLM.
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "ForMultimodalLM", "Model")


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
        if task == "tokens":
            return with_token_head(_describe(config, trust_remote_code), config)
        return _describe_pooling(config, trust_remote_code, scores=task != "embed")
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
    if is_encoder(config):
        return replace(describe_encoder(config, scores=scores, trust_remote_code=trust_remote_code), name=name)
    if any(key != "AutoTokenizer" for key in config.get("auto_map") or ()):
        raise UnsuitedError("it brings code of its own")
    if model_type not in all_families():
        raise UnsuitedError(f"{shown(name)} is not among the described families")
    decoder = _describe({**config, "architectures": None}, trust_remote_code, "model." if scores else "")
    scorer = classification_head(decoder, config) if scores else ()
    return replace(
        decoder, head=None, prediction_head=None, logit_scale=1.0, logit_softcap=0.0, scorer=scorer, name=name
    )


def unimplemented_option(config: Mapping[str, Any]) -> str | None:
    """A key whose value changes the model for its publisher or in vLLM, and which every runner here would ignore."""
    try:
        _, text, family = _find_family(config)
    except UnsuitedError:
        return None
    for key, values in family.assumes.items() if family else ():
        if text.get(key) is not None and text[key] not in values:
            return f"{key}: {shown(text[key])}"
    return None


def _find_family(config: Mapping[str, Any]) -> tuple[Wrapper | None, Mapping[str, Any], Family | None]:
    """The wrapper if there is one, the decoder's keys, and its family."""
    wrapper = WRAPPERS.get(str(config.get("model_type")))
    text = wrapper.text_config(config) if wrapper else config
    return wrapper, text, all_families().get(known_type(text))


def _describe(config: Mapping[str, Any], trust_remote_code: bool, prefix: str = "model.") -> Description:
    model_type = config.get("model_type")
    wrapper, text, family = _find_family(config)
    classes = config.get("architectures") or []
    architecture = wrapper.architecture if wrapper else family.architecture if family else None
    if not family or not architecture or not all(str(name).endswith(_GENERATORS) for name in classes):
        raise UnsuitedError(f"{shown(classes[0] if classes else model_type)} is not among the described families")
    # Many models still carry the code that they needed before transformers had a class of the same name.
    code = (config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code and (trust_remote_code or known_class(code) != architecture):
        raise UnsuitedError("it brings code of its own")

    defaults = {**wrapper.text_defaults(text), **family.defaults} if wrapper else family.defaults
    reader = Config(text, defaults)
    reader.require("is_causal", True)
    for key in ("is_encoder_decoder", "add_cross_attention"):
        reader.require(key, False)
    description = family.describe(Builder(reader, wrapper.prefix if wrapper else prefix))
    _check_cache_keys(reader, description)
    if wrapper:
        description = wrapper.around(description, config)
    return replace(description, name=architecture)


def _check_cache_keys(c: Config, description: Description) -> None:
    """transformers' KV cache reads these for any model, also where the family's own classes do not."""
    if "layer_types" not in c.read:
        kinds = c.get("layer_types") or []
        if any(kind != (SLIDING if description.window else FULL) for kind in kinds):
            raise UnsuitedError(f"its layer_types are {shown(kinds)}")
        if "sliding_window" not in c.read:
            window = c.size("sliding_window", 0, least=0, most=1 << 62)
            if 0 < window < description.max_positions and not kinds and c.get("use_sliding_window", True):
                raise UnsuitedError(f"it has a sliding_window of {window}, which its family does not")
    for key in ("attention_chunk_size", "kv_sharing_modes", "per_layer_config"):
        if key not in c.read:
            c.require(key, {}, [])
    c.ignore("number_of_conv_states")  # of the cache's own bookkeeping
