"""Publishers' names for models that transformers has under other names."""

from collections.abc import Mapping
from typing import Any

_MODEL_TYPES = {"kimi_k2": "deepseek_v3"}
_CLASSES = {"KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration"}


def known_type(config: Mapping[str, Any]) -> str:
    """transformers' name for the model_type."""
    given = str(config.get("model_type"))
    return _MODEL_TYPES.get(given, given)


def known_class(reference: object) -> str:
    """transformers' name for the class that an entry of auto_map names."""
    given = str(reference).rpartition(".")[2]
    return _CLASSES.get(given, given)
