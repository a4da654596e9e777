"""What a model's generation config means for its requests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.generation_config import SAMPLING, Config, read_generation_config
from tsllm.errors import RequestError, SettingsError
from tsllm.sampling.params import SamplingParams
from tsllm.sampling.rules import Phrases, TokenRules
from tsllm.sampling.warpers import Warpers
from tsllm.text.tokenizer.tokenizer import Tokenizer

_NO_WARPERS = Warpers()


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    samples: bool  # whether the config asks for sampling; transformers is greedy where it does not
    rules: TokenRules | None = None
    warpers: Warpers = _NO_WARPERS
    stop_strings: tuple[str, ...] = ()
    max_new_tokens: int | None = None
    max_length: int | None = None

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        override: Mapping[str, Any] | None,
        vocab_size: int,
        task: str = "generate",
    ) -> "Defaults":
        """Raises for a key that cannot be applied."""
        if task != "generate":
            return cls({}, frozenset(), False)
        override = override or {}
        config = read_generation_config(checkpoint, override, vocab_size)
        sampling: dict[str, Any] = {key: config[key] for key in SAMPLING if key in config}
        if config.get("do_sample") is False:
            sampling["temperature"] = 0
        try:
            SamplingParams(**sampling)
        except RequestError as error:
            raise SettingsError(f"In the generation config, {error} Set it in override_generation_config.") from None
        if config.get("stop_strings") and not tokenizer:
            raise SettingsError(
                "The generation config has stop_strings, and the model has no tokenizer to find them with. "
                "Set them to null in override_generation_config."
            )

        ids = list(config.get("eos_token_id", ()))
        if "eos_token_id" not in override:
            ids = ids or _ends_in(checkpoint.config)
            # Chat models' turns often end on the tokenizer's token, which their configs may leave out.
            ids.append(tokenizer and tokenizer.named_id("eos_token"))
        ends = sorted({i for i in ids if isinstance(i, int) and 0 <= i < vocab_size})
        return cls(
            sampling,
            frozenset(ends),
            bool(config.get("do_sample") or sampling.get("temperature")),
            _rules(config, ends, vocab_size),
            _warpers(config, ends),
            tuple(config.get("stop_strings", ())),
            config.get("max_new_tokens"),
            config.get("max_length"),
        )

    def fill(self, params: SamplingParams) -> SamplingParams:
        missing = {key: value for key, value in self.sampling.items() if getattr(params, key) is None}
        return replace(params, **missing) if missing else params

    def most_tokens(self, num_prompt_tokens: int) -> int | None:
        """For a request without a max_tokens. A prompt that is already past max_length is not held to it."""
        return self.max_new_tokens or max(0, (self.max_length or 0) - num_prompt_tokens) or None

    def rules_for(self, params: SamplingParams) -> TokenRules | None:
        """A request's min_tokens replaces the model's least lengths, and its ignore_eos all that is about the end."""
        rules = self.rules
        if rules and params.min_tokens is not None:
            rules = replace(rules, min_new_tokens=0, min_length=0)
        return replace(rules, forced_eos_token_id=None) if rules and params.ignore_eos else rules

    def warpers_for(self, params: SamplingParams) -> Warpers | None:
        """`params` have been filled."""
        warpers = self.warpers
        if params.ignore_eos and warpers.exponential_decay_length_penalty:
            warpers = replace(warpers, exponential_decay_length_penalty=None)
        return warpers if warpers.affect(params) else None


def _ends_in(config: Mapping[str, Any]) -> list[Any]:
    eos = config.get("eos_token_id")
    eos = (config.get("text_config") or {}).get("eos_token_id") if eos is None else eos
    return list(eos) if isinstance(eos, list) else [eos]


def _rules(config: Config, ends: list[int], vocab_size: int) -> TokenRules | None:
    """None for the usual model, whose rows then need no bias."""
    # transformers lets a reply end even if its end is listed as a bad word.
    banned = [tokens for tokens in config.get("bad_words_ids", ()) if len(tokens) > 1 or tokens[0] not in ends]
    banned += [(token,) for token in config.get("suppress_tokens", ())]
    biases = [*config.get("sequence_bias", {}).items(), *((tokens, -math.inf) for tokens in banned)]
    biases = [(tokens, bias) for tokens, bias in biases if 0 <= tokens[-1] < vocab_size]
    options: dict[str, Any] = {
        "phrases": Phrases(biases) if biases else None,
        "begin_suppress_tokens": [i for i in config.get("begin_suppress_tokens", ()) if 0 <= i < vocab_size],
        "min_length": None if "min_new_tokens" in config else config.get("min_length"),
        **{key: config.get(key) for key in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens")},
    }
    options = {key: value for key, value in options.items() if value}
    options |= {key: min(config[key]) for key in ("forced_bos_token_id", "forced_eos_token_id") if config.get(key)}
    return TokenRules(eos_token_ids=ends, **options) if options else None


def _warpers(config: Config, ends: list[int]) -> Warpers:
    neutral = ("encoder_repetition_penalty", "epsilon_cutoff", "eta_cutoff")
    options = {key: config[key] for key in neutral if config.get(key, 1) != 1}
    options |= {key: config.get(key) for key in ("exponential_decay_length_penalty", "top_h")}
    return Warpers(eos_token_ids=ends, **options)
