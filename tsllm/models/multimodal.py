"""Checkpoints that wrap a decoder together with towers for images or sound. Only the decoder is described."""

import bisect
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Attention
from tsllm.models.config import Config, checked_size
from tsllm.models.description import Description

# A nested configuration may leave out whatever equals its class's default, as LLaVA's does.
_LLAMA_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_NESTED_DEFAULTS = {
    "llama": _LLAMA_7B | {"intermediate_size": 11008},
    "mistral": _LLAMA_7B | {"intermediate_size": 14336},
}
_ABOUT_TOWERS = re.compile(r".*(vision|image|video|perceiver|pixel_shuffle|resampler).*")


@dataclass(frozen=True)
class VisionConfig:
    """What a vision-language model's decoder does with an image, besides replacing its tokens' embeddings."""

    # Bidirectional attention within an image; "if_asked" applies only to sliding-window layers.
    looks_ahead: Literal["never", "always", "if_asked"] = "never"
    longest_run: int = 0  # the most tokens in such an image, if config.json does not say
    sections: tuple[int, ...] = ()  # the default mrope_section: how many frequencies follow time, rows and columns
    interleaved: bool = False  # the three axes alternate, instead of each having a contiguous range of frequencies
    deep: bool = False  # features from the tower are also added in the decoder's first layers (DeepStack)
    pads: bool = False  # an image's tokens count as padding in tables other than the embedding

    @property
    def is_plain(self) -> bool:
        return self == VisionConfig()

    def added_to(self, decoder: Description, config: Mapping[str, Any], text: Mapping[str, Any]) -> Description:
        is_asked = self.looks_ahead == "if_asked" and text.get("use_bidirectional_attention") == "vision"
        options = text.get("rope_scaling") or text.get("rope_parameters") or {}

        def change(block: Attention) -> Attention:
            block = replace(block, looks_ahead=self.looks_ahead == "always" or (is_asked and block.window > 0))
            if not (self.sections and block.rope):
                return block
            axes = self._axes(options.get("mrope_section") or self.sections, len(block.rope.frequencies))
            return replace(block, rope=replace(block.rope, axes=axes))

        deep = (config.get("vision_config") or {}).get("deepstack_visual_indexes", range(3)) if self.deep else ()
        run = checked_size("mm_tokens_per_image", config.get("mm_tokens_per_image", self.longest_run), 0, 1 << 16)
        return replace(
            decoder.with_attention(change),
            image_layers=min(len(deep), len(decoder.layers)),
            longest_run=run * (is_asked or self.looks_ahead == "always"),
        )

    def _axes(self, sections: Sequence[int], pairs: int) -> tuple[int, ...]:
        if self.interleaved:
            return tuple(i % 3 if i % 3 and i < 3 * sections[i % 3] else 0 for i in range(pairs))
        ends = list(itertools.accumulate(sections))
        return tuple(bisect.bisect_right(ends, i) % 3 for i in range(pairs))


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
    tie_alias: str = "tie_word_embeddings"  # an older spelling, which wins
    scales_logits: bool = False  # by the decoder's logits_scaling, as Granite Vision needs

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
        text = self.text_config(config)
        scale = 1 / Config(text, {}).number("logits_scaling", 1) if self.scales_logits else 1
        if decoder.logit_scale != scale or (decoder.logit_softcap and not self.text_type.startswith("gemma4")):
            raise UnsuitedError("its decoder scales or caps its logits, which the model around it does not")
        tied = bool(config.get(self.tie_alias, config.get("tie_word_embeddings", self.tied)))
        tied = tied or (self.tied_by_text and decoder.tied)
        vision_config = VISION_CONFIGS.get(config["model_type"], VisionConfig())
        return vision_config.added_to(replace(decoder, tied=tied), config, text)


WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", tied=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", tied=True),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", tied=True),
    "glm4v_moe": Wrapper("Glm4vMoeForConditionalGeneration", "glm4v_moe_text", tied_by_text=True),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama", any_decoder=True, prefix="model.text_model."),
    "kimi_k25": Wrapper("Kimi_K25ForConditionalGeneration", "deepseek_v3", tied=True),
    "lfm2_vl": Wrapper(
        "Lfm2VlForConditionalGeneration", "lfm2", any_decoder=True, tied=True, tie_alias="tie_embedding"
    ),
    "lfm3_vl": Wrapper("Lfm3VlForConditionalGeneration", "lfm3", any_decoder=True, tied=True),
    "llava": Wrapper("LlavaForConditionalGeneration", "llama", any_decoder=True, tied_by_text=True),
    "llava_next": Wrapper("LlavaNextForConditionalGeneration", "llama", any_decoder=True, scales_logits=True),
    "llava_onevision": Wrapper("LlavaOnevisionForConditionalGeneration", "qwen2", any_decoder=True, tied_by_text=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", any_decoder=True, tied=True),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", tied_by_text=True, flat=True),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration", "qwen2_vl_text", tied_by_text=True, flat=True),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", tied_by_text=True),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", tied_by_text=True),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen4": Wrapper("Qwen4ForConditionalGeneration", "qwen4_text", tied_by_text=True),
    "qwen4_exp": Wrapper("Qwen4ExpForConditionalGeneration", "qwen4_exp_text", tied_by_text=True),
    "qwen4_moe": Wrapper("Qwen4MoeForConditionalGeneration", "qwen4_moe_text", tied_by_text=True),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama", any_decoder=True, prefix="model.text_model."),
}

# The wrappers whose images are supported.
VISION_CONFIGS = {
    **dict.fromkeys(("idefics3", "smolvlm", "llava"), VisionConfig()),
    "gemma3": VisionConfig(looks_ahead="always", longest_run=256),
    "gemma4": VisionConfig(looks_ahead="if_asked", longest_run=1120, pads=True),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), VisionConfig(sections=(16, 24, 24))),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), VisionConfig(sections=(24, 20, 20), interleaved=True, deep=True)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), VisionConfig(sections=(11, 11, 10), interleaved=True)),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), VisionConfig(sections=(11, 11, 10), interleaved=True)),
}
