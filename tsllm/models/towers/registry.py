"""From config.json to the description of a vision tower."""

from collections.abc import Callable, Mapping
from typing import Any

from tsllm.errors import UnsuitedError, shown
from tsllm.models.config import Config
from tsllm.models.towers import clip, qwen
from tsllm.models.towers.description import TowerDescription

# By the wrapper's model_type. Each takes config.json, its vision_config, and the decoder's hidden size.
TOWERS: dict[str, Callable[[Config, Config, int], TowerDescription]] = {
    "gemma3": clip.gemma3,
    "idefics3": clip.idefics3,
    "llava": clip.llava,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    "qwen2_vl": qwen.qwen2_vl,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), qwen.qwen3_5),
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
    "smolvlm": clip.idefics3,
}


def describe_tower(config: Mapping[str, Any], outputs: int) -> TowerDescription:
    """`outputs` is the decoder's hidden size. Raises UnsuitedError for a tower that only transformers may run."""
    model_type = str(config.get("model_type"))
    if model_type not in TOWERS:
        raise UnsuitedError(f"that of {shown(model_type)} is not among the described towers")
    try:
        vision = Config(config["vision_config"], {})
        for key in ("is_encoder_decoder", "add_cross_attention", "is_causal"):
            vision.require(key, False)
        vision.ignore("tie_word_embeddings")
        description = TOWERS[model_type](Config(config, {}), vision, outputs)
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise UnsuitedError(str(error)) from None
    if unknown := vision.unknown_keys():
        raise UnsuitedError(f"its vision_config has keys that tsllm does not know: {shown(unknown)}")
    return description
