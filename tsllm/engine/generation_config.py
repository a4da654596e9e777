"""Reads generation_config.json. Each key of transformers' GenerationConfig is applied, harmless or refused."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError, SettingsError, shown
from tsllm.settings import FLAG_WORDS

Config = dict[str, Any]
_LARGEST_BIAS = 1e30  # sums of these still fit in float32


def _number(value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Like any setting, a value of the override may be given as text."""
    if isinstance(value, bool) or not low <= float(value) <= high:
        raise ValueError(value)
    return float(value)


def _whole(value: Any, low: float = 0) -> int:
    if not (number := _number(value, low)).is_integer():
        raise ValueError(value)
    return int(number)


def _count(value: Any) -> int:
    """Some files have -1 for none."""
    return max(0, _whole(value, -math.inf))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _ids(value: Any) -> list[int]:
    return [_whole(item, -math.inf) for item in _listed(value)]


def _phrase(value: Any) -> tuple[int, ...]:
    """save_pretrained writes a mapping's tuple as text, such as "(5, 6)"."""
    items = value.strip("(), ").split(",") if isinstance(value, str) else value
    if not (tokens := tuple(map(_whole, items))):
        raise ValueError(value)
    return tokens


def _sequence_bias(value: Any) -> dict[tuple[int, ...], float]:
    pairs = value.items() if isinstance(value, dict) else value
    return {_phrase(tokens): min(_number(bias), _LARGEST_BIAS) for tokens, bias in pairs}


def _texts(value: Any) -> list[str]:
    if not all(isinstance(text, str) for text in _listed(value)):
        raise ValueError(value)
    return list(filter(None, _listed(value)))


def _decay(value: Any) -> tuple[int, float]:
    start, factor = value
    return _whole(start), _number(factor, 1e-6, 1e6)


# SamplingParams checks the ranges of these. transformers lacks the last two, which vLLM reads.
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty"),
)
_TOKEN_LISTS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")
# How each is read, and what it must be.
APPLIED: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(SAMPLING, (_number, "a number")),
    "top_k": (partial(_whole, low=-1), "a whole number"),
    "do_sample": (lambda value: FLAG_WORDS[str(value).strip().lower()], "true or false"),
    **dict.fromkeys((*_TOKEN_LISTS, *_FORCED), (_ids, "token ids")),
    **dict.fromkeys(("max_new_tokens", "max_length", "min_new_tokens", "min_length"), (_count, "a whole number")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (_count, "a whole number")),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff"), (partial(_number, low=0, high=1), "from 0 to 1")),
    "encoder_repetition_penalty": (partial(_number, low=0.01, high=100), "from 0.01 to 100"),
    "exponential_decay_length_penalty": (_decay, "a number of tokens and a positive factor, such as [16, 1.05]"),
    "bad_words_ids": (lambda value: [_phrase(tokens) for tokens in value], "lists of token ids, such as [[5, 6]]"),
    "sequence_bias": (_sequence_bias, "pairs of token ids and a bias, such as [[[5, 6], -2.0]]"),
    "stop_strings": (_texts, "a text or a list of texts"),
}
# What each asks for, and the value at which it does nothing.
REFUSED: dict[str, tuple[str, Any]] = {
    "num_beams": ("beam search", 1),
    **dict.fromkeys(("force_words_ids", "constraints"), ("constrained beam search", None)),
    "penalty_alpha": ("contrastive search", 0),
    "dola_layers": ("DoLa decoding", None),
    "guidance_scale": ("classifier-free guidance", 1),
    "watermarking_config": ("a watermark", None),
    "token_healing": ("token healing", False),
    "max_time": ("replies that end by the clock", None),
    # These come from a GGUF file.
    "general.sampling.mirostat": ("Mirostat", 0),
    "general.sampling.xtc_probability": ("XTC sampling", 0),
    "general.sampling.penalty_last_n": ("a penalty on recent tokens only", -1),
    "general.sampling.sequence": ("another order of samplers", None),
}
HARMLESS = frozenset(
    # Only beam search reads these.
    {"early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"}
    # These choose how the same tokens are computed.
    | {"use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"}
    | {"disable_compile", "continuous_batching_config", "use_mtp", "speculation_type", "prompt_lookup_num_tokens"}
    | {"max_matching_ngram_size", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"}
    | {"assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"}
    | {"assistant_ensemble_weight"}
    # These choose what generate returns, which here is up to the request.
    | {"num_return_sequences", "output_attentions", "output_hidden_states", "output_scores", "output_logits"}
    | {"return_dict_in_generate"}
    # These change no odds among finite logits.
    | {"renormalize_logits", "remove_invalid_values"}
    # These are for padding, for an empty prompt and for encoder-decoders.
    | {"pad_token_id", "bos_token_id", "decoder_start_token_id"}
    | {"_from_model_config", "transformers_version"}
)
# Old releases of transformers wrote these into every config.json, whatever its author chose.
_BOILERPLATE = {"max_length": 20, "do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1}


def read_generation_config(checkpoint: Checkpoint, override: Mapping[str, Any], vocab_size: int) -> Config:
    """The applied keys that are set, with checked values. Like transformers, it passes over keys of other programs."""
    if unknown := [key for key in override if key not in APPLIED and key not in REFUSED and key not in HARMLESS]:
        raise SettingsError(
            f"override_generation_config takes the keys of transformers' GenerationConfig, not {shown(unknown[0])}."
        )
    file, given = "generation_config.json", checkpoint.generation_config
    if not (checkpoint.folder / file).exists():  # transformers then reads config.json
        file, given = "config.json", {k: v for k, v in checkpoint.config.items() if _BOILERPLATE.get(k) != v}
        if given.get("force_bos_token_to_be_generated"):
            given["forced_bos_token_id"] = given.get("bos_token_id")
    given = given | ({"do_sample": True} if override.get("temperature") is not None else {}) | dict(override)

    config: Config = {}
    for key, (read, wanted) in APPLIED.items():
        if given.get(key) is None:
            continue
        try:
            config[key] = read(given[key])
            # A file may name a token that the model lacks, as long as it need not be written.
            if key in _FORCED or key in override:
                wanted = f"ids below {vocab_size}"
                _check_ids(key, config[key], vocab_size)
        except (ValueError, TypeError, KeyError, OverflowError):
            fault = f"{key} must be {wanted}, not {shown(given[key])}."
            if key in override:
                raise SettingsError(f"In override_generation_config, {fault}") from None
            raise ModelError(f"In {file}, {fault} {_how_to_drop([key], override)}") from None

    if refused := [key for key, (_, neutral) in REFUSED.items() if _asks(key, given.get(key), neutral, config)]:
        asked = ", and ".join(f"{key} to {shown(given[key])}, for {REFUSED[key][0]}" for key in refused)
        error, source = (
            (SettingsError, "override_generation_config") if {*refused} & {*override} else (ModelError, file)
        )
        raise error(f"{source} sets {asked}, which tsllm does not have. {_how_to_drop(refused, override)}")
    return config


def _check_ids(key: str, value: Any, vocab_size: int) -> None:
    phrases = value if key in ("bad_words_ids", "sequence_bias") else [value] * (key in (*_TOKEN_LISTS, *_FORCED))
    if not all(0 <= token < vocab_size for tokens in phrases for token in tokens):
        raise ValueError(value)


def _asks(key: str, value: Any, neutral: Any, config: Config) -> bool:
    if key == "penalty_alpha" and (config.get("do_sample") or config.get("top_k") in (0, 1)):
        return False  # transformers then does not search
    return value not in (None, [], neutral, str(neutral))


def _how_to_drop(keys: list[str], override: Mapping[str, Any]) -> str:
    """A --set replaces the whole mapping, so the advice keeps what it has."""
    others = [f"{key}: {json.dumps(value, default=str)}" for key, value in override.items() if key not in keys]
    mapping = ", ".join([*others, *(f"{key}: null" for key in keys)])
    return f"To generate without, add --set 'override_generation_config={{{mapping}}}'."
