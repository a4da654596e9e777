"""How one request is sampled, and when it ends."""

import functools
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from tsllm.errors import RequestError, shown

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # in stop_token_ids, logit_bias and logprob_token_ids
MAX_BAD_WORDS = 8192
MAX_BAD_WORD_CHARACTERS = 1 << 17  # of them all
MAX_LOGPROBS = 20
_ALL_TOKENS = 1 << 31  # a top_k beyond any vocabulary

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, math.inf),
    "min_p": (Real, 0, 1),
    "typical_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs_from": (Integral, 1, math.inf),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """An option left at None comes from the model's generation config, or else has no effect.

    Penalties apply first, then temperature, top_k, top_p, min_p and typical_p, as in transformers.
    """

    max_tokens: int | None = None  # None: until the context is full
    min_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None  # on tokens of the prompt and the output
    presence_penalty: float | None = None  # on tokens of the output
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    kept_special_tokens: Sequence[str] = ()  # shown even so
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()  # the token that would complete one, with or without a space before it, is banned
    allowed_token_ids: Sequence[int] | None = None  # all others are banned
    # Log-probabilities are the model's own, before any of the above. The number is of alternatives.
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] = ()  # report these as the alternatives, however unlikely
    prompt_logprobs: int | None = None
    prompt_logprobs_from: int = 1  # the first prompt token to score; those before it may come from the cache

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_number(name, value, *limits)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).", "min_tokens")

        stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if len(stop) > MAX_STOP_STRINGS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stop):
            raise RequestError(
                f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters.", "stop"
            )
        object.__setattr__(self, "stop", tuple(filter(None, stop)))
        for name in ("stop_token_ids", "logit_bias", "logprob_token_ids"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, {} if name == "logit_bias" else ())
            if len(getattr(self, name)) > MAX_LISTED_TOKENS:
                raise RequestError(f"{name} takes up to {MAX_LISTED_TOKENS} tokens.", name)
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, Real, -100, 100)
        object.__setattr__(self, "bad_words", _checked_bad_words(self.bad_words))
        if self.allowed_token_ids is not None:
            object.__setattr__(self, "allowed_token_ids", tuple(self.allowed_token_ids))
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids is empty, so no token could be chosen.", "allowed_token_ids")

    @property
    def is_greedy(self) -> bool:
        return not self.filters[0]

    @functools.cached_property
    def has_penalties(self) -> bool:
        return self.penalties.tolist() != [1, 0, 0]

    @functools.cached_property
    def penalties(self) -> "array[float]":
        """repetition, presence and frequency, with no effect where they are unset."""
        return array("d", (self.repetition_penalty or 1, self.presence_penalty or 0, self.frequency_penalty or 0))

    @functools.cached_property
    def filters(self) -> "array[float]":
        """temperature (0 for a greedy choice), top_k, top_p and min_p, with no effect where they are unset."""
        if (self.temperature is not None and self.temperature < 1e-5) or self.top_k == 1 or self.top_p == 0:
            return array("d", (0, _ALL_TOKENS, 1, 0))
        top_k = min(self.top_k, _ALL_TOKENS) if self.top_k and self.top_k > 0 else _ALL_TOKENS
        return array("d", (self.temperature or 1, top_k, self.top_p or 1, self.min_p or 0))


class _BadWords(tuple[str, ...]):
    """Words that have been checked, which each of a request's choices need not do again."""


def _checked_bad_words(given: str | Sequence[str] | None) -> tuple[str, ...]:
    if not given or isinstance(given, _BadWords):
        return given if isinstance(given, _BadWords) else ()
    words = _BadWords([given] if isinstance(given, str) else given)
    for index, word in enumerate(words[:MAX_BAD_WORDS]):
        if not isinstance(word, str) or not word:
            raise RequestError(f"bad_words[{index}] must be a text that is not empty, not {shown(word)}.", "bad_words")
    if len(words) > MAX_BAD_WORDS or sum(map(len, words)) > MAX_BAD_WORD_CHARACTERS:
        message = f"bad_words takes up to {MAX_BAD_WORDS} texts, of {MAX_BAD_WORD_CHARACTERS} characters in all."
        raise RequestError(message, "bad_words")
    return words


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= number <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        noun = "a whole number" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {noun} {limits}, not {shown(value)}.", name)
