"""What a model's generation config says about requests that leave an option out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import RequestError, SettingsError, shown
from tsllm.findings import Finding
from tsllm.sampling.params import SamplingParams
from tsllm.settings import FLAG_WORDS
from tsllm.text.tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_OVERRIDABLE = (*_SAMPLING, "do_sample", "eos_token_id", "suppress_tokens")
# The keys that change transformers' output and not ours, each with the value at which it does nothing.
_NOT_HONOURED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "dola_layers")),
    **dict.fromkeys(("watermarking_config", "max_new_tokens", "max_time")),
}


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    samples: bool  # whether the config asks for sampling; transformers is greedy where it does not
    suppressed_ids: list[int] = field(default_factory=list)
    ignored_keys: tuple[str, ...] = ()

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        override: Mapping[str, Any] | None,
        vocab_size: int,
        task: str = "generate",
    ) -> "Defaults":
        if task != "generate":
            return cls({}, frozenset(), False)
        override = override or {}
        if unknown := [key for key in override if key not in _OVERRIDABLE]:
            raise SettingsError(f"override_generation_config takes {', '.join(_OVERRIDABLE)}, not {shown(unknown[0])}.")
        override = {key: _typed(key, value, vocab_size) for key, value in override.items()}
        config: dict[str, Any] = checkpoint.generation_config | (
            {"do_sample": True} if "temperature" in override else {}
        )
        config |= override
        sampling: dict[str, Any] = {key: config[key] for key in _SAMPLING if config.get(key) is not None}
        if config.get("do_sample") is False:
            sampling["temperature"] = 0
        try:
            SamplingParams(**sampling)
        except RequestError as error:
            raise SettingsError(f"In the generation config, {error} Set it in override_generation_config.") from None

        model = (checkpoint.config.get("text_config") or {}) | {
            k: v for k, v in checkpoint.config.items() if v is not None
        }
        eos = config.get("eos_token_id", model.get("eos_token_id"))
        ids = list(eos) if isinstance(eos, list) else [eos]
        # Chat models' turns often end on the tokenizer's token, which their configs may leave out.
        if tokenizer and "eos_token_id" not in override:
            ids.append(tokenizer.named_id("eos_token"))
        eos_token_ids = frozenset(i for i in ids if isinstance(i, int) and 0 <= i < vocab_size)
        suppressed = [i for i in config.get("suppress_tokens") or () if isinstance(i, int) and 0 <= i < vocab_size]
        ignored = tuple(key for key, neutral in _NOT_HONOURED.items() if config.get(key) not in (None, [], neutral))
        samples = bool(config.get("do_sample") or sampling.get("temperature"))
        return cls(sampling, eos_token_ids, samples, suppressed, ignored)

    def findings(self) -> Iterator[Finding]:
        if self.ignored_keys:
            message = f"The generation config sets {', '.join(self.ignored_keys)}, which tsllm does not apply."
            yield Finding("generation", "warning", message, "Replies may differ from those of transformers' generate.")

    def fill(self, params: SamplingParams) -> SamplingParams:
        missing = {key: value for key, value in self.sampling.items() if getattr(params, key) is None}
        return replace(params, **missing) if missing else params


def _typed(key: str, value: Any, vocab_size: int) -> Any:
    """A value of override_generation_config, which like any setting may be given as text."""
    try:
        if value is None or (key in _SAMPLING and not isinstance(value, str)):
            return value
        if key in _SAMPLING:
            return int(value) if key == "top_k" else float(value)
        if key == "do_sample":
            return FLAG_WORDS[str(value).strip().lower()]
        ids = [int(str(item)) for item in (value if isinstance(value, list) else [value])]
        if all(0 <= token_id < vocab_size for token_id in ids):
            return ids
    except (ValueError, KeyError):
        pass
    wanted = "a number" if key in _SAMPLING else "true or false" if key == "do_sample" else f"ids below {vocab_size}"
    raise SettingsError(f"In override_generation_config, {key} must be {wanted}, not {shown(value)}.")
