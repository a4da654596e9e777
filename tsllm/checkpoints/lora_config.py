"""PEFT's adapter_config.json. Each key is read, or listed as harmless, or refused if it is set."""

import math
import re
from pathlib import Path
from typing import Any

from tsllm.errors import ModelError, shown
from tsllm.utils.files import read_json

ADAPTER_CONFIG = "adapter_config.json"

READ_KEYS = frozenset(
    {"peft_type", "base_model_name_or_path", "init_lora_weights", "use_dora", "lora_bias", "use_rslora"}
    | {"r", "rank_pattern", "lora_alpha", "alpha_pattern"}
)
HARMLESS_KEYS = frozenset(
    # Records of where it came from.
    {"task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config"}
    # These choose what is trained, which the tensors show. The model shows how its matrices are stored.
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"}
    | {"ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out"}
    # These matter only in training.
    | {"lora_dropout", "megatron_config", "megatron_core", "velora_config", "monteclora_config", "merge_weights"}
    # These are options of an init_lora_weights or a variant, which decides.
    | {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"}
)
# With these, the result is not the base plus a product.
REFUSED_KEYS = frozenset(
    {"alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices"}
    | {"use_qalora", "arrow_config", "use_bdlora", "kasa_config"}
)
_KEEPS_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # of init_lora_weights


class LoraConfig:
    """Its patterns match the names that modules have in the adapter's own file."""

    def __init__(self, folder: Path) -> None:
        values = self._values = read_json(folder / ADAPTER_CONFIG)
        if values.get("peft_type") != "LORA":
            raise ModelError(f"The adapter is of type {shown(values.get('peft_type'))}, and only LORA is supported.")
        refused = sorted(key for key in values.keys() - READ_KEYS - HARMLESS_KEYS if _is_set(values[key]))
        if values.get("init_lora_weights") not in _KEEPS_THE_BASE:
            refused.append("init_lora_weights")
        if refused:
            key = refused[0]
            unknown = "" if key in READ_KEYS | REFUSED_KEYS else ", a key that tsllm does not know,"
            raise ModelError(
                f"An adapter with {key[:80]}{unknown} set to {shown(values[key])} cannot be merged here, or served. "
                "Merge it with PEFT's merge_and_unload(), and build from the result."
            )
        self.base_name = str(values.get("base_model_name_or_path") or "")  # a hub id or a path
        self.use_dora, self.lora_bias = bool(values.get("use_dora")), bool(values.get("lora_bias"))

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the product of a module's factors, which have this rank."""
        if (stated := self._number(module, "r", "rank_pattern", rank)) != rank:
            raise ModelError(f"The adapter's {module} has rank {rank}, and its {ADAPTER_CONFIG} calls for {stated:g}.")
        alpha = self._number(module, "lora_alpha", "alpha_pattern", 8)
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def _number(self, module: str, key: str, pattern_key: str, default: float) -> float:
        try:
            patterns = self._values.get(pattern_key) or {}
            own = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(next(own, self._values.get(key, default)))
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise ModelError(f"{ADAPTER_CONFIG} has a {key} or {pattern_key} that is unusable: {error}.") from None


def _is_set(value: Any) -> bool:
    """PEFT's options are off when they are null, false or empty."""
    return value is not None and value is not False and value not in ([], {}, "")
