"""Checkpoints that wrap a decoder together with towers for images or sound. Only the decoder is described."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tsllm.errors import UnsuitedError
from tsllm.models.description import Description

# A nested configuration may leave out whatever equals its class's default, as LLaVA's does.
_LLAMA_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_NESTED_DEFAULTS = {
    "llama": _LLAMA_7B | {"intermediate_size": 11008},
    "mistral": _LLAMA_7B | {"intermediate_size": 14336},
}
_ABOUT_TOWERS = re.compile(r".*(vision|image|video|perceiver|pixel_shuffle|resampler).*")


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model_type."""

    architecture: str
    text_type: str  # the decoder's model_type
    any_decoder: bool = False  # text_config may name another
    prefix: str = "model.language_model."
    tied: bool = False  # the head, where config.json is silent
    tied_by_text: bool = False  # text_config can tie it too
    flat: bool = False  # the decoder's keys may stand at the top

    def text_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        given = config.get("text_config") or (config if self.flat else None)
        if not isinstance(given, Mapping):
            raise UnsuitedError("it has no text_config")
        text = {key: value for key, value in given.items() if not _ABOUT_TOWERS.fullmatch(key)}
        if not self.any_decoder or not text.get("model_type"):
            text["model_type"] = self.text_type
        if "is_causal" in config:
            text["is_causal"] = config["is_causal"]
        return text

    def text_defaults(self, text: Mapping[str, Any]) -> Mapping[str, Any]:
        return _NESTED_DEFAULTS.get(text["model_type"], {})

    def around(self, decoder: Description, config: Mapping[str, Any]) -> Description:
        """The decoder's description, as it is within this wrapper."""
        if decoder.logit_scale != 1 or (decoder.logit_softcap and not self.text_type.startswith("gemma4")):
            raise UnsuitedError("its decoder scales or caps its logits, which the model around it does not")
        tied = bool(config.get("tie_word_embeddings", self.tied))
        tied = tied or (self.tied_by_text and decoder.tied)
        return replace(decoder, tied=tied)


WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", tied=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", tied=True),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", tied=True),
    "glm4v_moe": Wrapper("Glm4vMoeForConditionalGeneration", "glm4v_moe_text", tied_by_text=True),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama", any_decoder=True, prefix="model.text_model."),
    "lfm2_vl": Wrapper("Lfm2VlForConditionalGeneration", "lfm2", any_decoder=True, tied=True),
    "llava": Wrapper("LlavaForConditionalGeneration", "llama", any_decoder=True, tied_by_text=True),
    "llava_next": Wrapper("LlavaNextForConditionalGeneration", "llama", any_decoder=True),
    "llava_onevision": Wrapper("LlavaOnevisionForConditionalGeneration", "qwen2", any_decoder=True, tied_by_text=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", any_decoder=True, tied=True),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", tied_by_text=True, flat=True),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration", "qwen2_vl_text", tied_by_text=True, flat=True),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", tied_by_text=True),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", tied_by_text=True),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama", any_decoder=True, prefix="model.text_model."),
}
