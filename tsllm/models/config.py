"""Reads config.json, and tracks which keys have been read.

Families differ in small ways that raise no error when they are missed. So a family must use or refuse every key that
transformers' classes read, which tests/models/test_keys.py checks against transformers itself. Any other key is
harmless. Where no such test stands behind a reader, as for a vision tower, it asks for its `unknown_keys`.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from tsllm.checkpoints.folder import MAX_SIZE
from tsllm.errors import UnsuitedError, shown

MAX_POSITIONS = 1 << 30

# Keys that say where a model came from, how it was trained or how to sample from it.
_HARMLESS = re.compile(
    r"""
    _.* | .*_version | .*_token_(id|ids|index) | .*(dropout|dropout_prob|pdrop) | .*init(ializer)?_(range|scale|std)
    | architectures | model_type | auto_map | (torch_)?dtype | transformers\.js_config | name_or_path | model_name
    | quantization(_config)? | tsllm_.* | unsloth_.* | is_llama_config | organization | task_specific_params
    | pretraining_tp | gradient_checkpointing | neftune_noise_alpha | router_aux_loss_coef | router_jitter_noise
    | use_cache | cache_implementation | attn_implementation | use_flash_(attn|attention)(_2)? | chunk_size_feed_forward
    | output_(attentions|hidden_states|router_logits|scores|past) | return_dict(_in_generate)? | torchscript
    | use_bfloat16 | tf_legacy_loss | id2label | label2id | num_labels | problem_type | finetuning_task | pruned_heads
    | is_decoder | tie_encoder_decoder | tokenizer_(class|padding_side|model_max_length) | prefix | vocab_size_padded
    | (max|min)_length | max_new_tokens | max_sequence_length | seq_length | do_sample | early_stopping | temperature
    | top_[kp] | typical_p | num_(beams|beam_groups|return_sequences) | (diversity|repetition|length)_penalty
    | (encoder_)?no_repeat_ngram_size | bad_words_ids | remove_invalid_values | (begin_)?suppress_tokens
    """,
    re.VERBOSE,
)


class Config:
    """The keys of a decoder. `defaults` are what transformers assumes where the file is silent."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.given = given
        self.defaults = defaults
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.given.get(key, self.defaults.get(key, default))

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def size(self, key: str, fallback: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        """A whole number. `fallback` stands for one that is missing or null."""
        value = self.get(key)
        value = fallback if value is None else value
        if value is None:
            raise UnsuitedError(f"config.json has no {key!r}")
        return checked_size(key, value, least, most)

    def number(self, key: str, fallback: float | None = None) -> float:
        value = self.get(key)
        value = fallback if value is None else value
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"{key} is {shown(value)}, not a number")
        return float(value)

    def either(self, key: str, alias: str) -> str:
        """The spelling that the file uses of a key that has two."""
        self.ignore(key, alias)
        return alias if self.given.get(alias) is not None else key

    def require(self, key: str, *allowed: Any) -> None:
        """Accept a key only with a value that the blocks implement, or null."""
        value = self.get(key)
        if value is not None and value not in allowed:
            raise UnsuitedError(f"its {key} is {shown(value)}")

    def ignore(self, *keys: str) -> None:
        """Accept keys that do not change the result. A family needs this only for those that transformers reads."""
        self.read.update(keys)

    def unknown_keys(self) -> tuple[str, ...]:
        unread = (key for key, value in self.given.items() if key not in self.read and value is not None)
        return tuple(key for key in unread if not _HARMLESS.fullmatch(key))


def checked_size(key: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} is {shown(value)}, not a whole number from {least} to {most}")
    return value
