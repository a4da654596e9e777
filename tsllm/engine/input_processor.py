"""Turns a prompt and its options into a generation that is sure to be servable, or says why not."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tsllm.engine.adapters import AdapterTable
from tsllm.engine.defaults import Defaults
from tsllm.engine.generation import Generation
from tsllm.errors import RequestError, shown
from tsllm.sampling.params import SamplingParams
from tsllm.sampling.rules import Phrases, TokenRules
from tsllm.sampling.sequence import Constraint
from tsllm.scheduling.sequence import MultimodalEmbedding
from tsllm.text.templates.fim import FimFormat
from tsllm.text.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[int]

# Tokenizing takes about 100 bytes of memory for each byte of a text, and more for each token.
_SHORT_TEXT_CHARACTERS = 1 << 16  # a text up to this long is tokenized without a check
_TEXT_BYTES, _TEXT_BYTES_PER_POSITION = 1 << 20, 8  # the limit is the larger
_TEXT_TOKENS = 1 << 18  # or the context's length


_PURPOSES = {
    "generate": "generates text",
    "embed": "embeds texts",
    "rerank": "reranks documents",
    "classify": "classifies texts",
}


class ImagePrompt(list[int]):
    """Token ids, some of which stand for images. A copy or a slice is plain ids again."""

    mm_embeddings: tuple[MultimodalEmbedding, ...] = ()
    whole_runs: tuple[range, ...] = ()


class FimPrompt(list[int]):
    """Token ids that ask for the middle of a text, which `end_ids` end as end-of-sequence tokens do."""

    end_ids: frozenset[int] = frozenset()


class _Lists(NamedTuple):
    """A request's bad words and allowed tokens, both as it gave them and as the sampler takes them."""

    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int] | None
    phrases: Phrases | None
    allowed: np.ndarray | None


@dataclass(frozen=True)
class InputProcessor:
    """Tokenizes and validates requests. It touches no engine state, so any thread may use it."""

    tokenizer: Tokenizer | None
    defaults: Defaults
    vocab_size: int
    max_model_len: int
    task: str = "generate"
    adapters: AdapterTable = field(default_factory=AdapterTable)
    fim_template: str | None = None
    _recent_lists: deque[_Lists] = field(default_factory=lambda: deque(maxlen=8), init=False, compare=False)

    @property
    def loras(self) -> tuple[str, ...]:
        """The names of the adapters that are loaded now."""
        return tuple(self.adapters.loaded)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        default_max_tokens: int | None = None,
        constraint: Constraint | None = None,
    ) -> Generation:
        """A max_tokens that overflows the context is refused, while a default is cut to fit."""
        self.require_task("generate")
        ids = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        if not ids or prompt == "":
            raise RequestError("The prompt is empty.", "prompt")
        room = self.max_model_len - len(ids)
        least = params.min_tokens or 0
        self.check_length(len(ids), max(least, 1) if params.max_tokens is None else params.max_tokens)
        self.check_token_ids("prompt", ids)
        self.check_params(params)

        defaults, max_tokens = self.defaults, params.max_tokens
        if max_tokens is None:
            max_tokens = min(room, max(min(default_max_tokens or room, defaults.most_tokens(len(ids)) or room), least))
        params = defaults.fill(params)
        ends, rules = defaults.eos_token_ids, self._rules(params)
        if isinstance(prompt, FimPrompt):
            ends |= prompt.end_ids
            rules = rules and replace(rules, eos_token_ids=sorted(ends))
        generation = Generation(
            ids,
            params,
            max_tokens,
            frozenset(params.stop_token_ids).union(() if params.ignore_eos else ends),
            self.tokenizer,
            constraint,
            rules=rules,
            warpers=defaults.warpers_for(params),
            stop_strings=() if params.ignore_eos else defaults.stop_strings,
        )
        if isinstance(prompt, ImagePrompt):
            generation.mm_embeddings, generation.whole_runs = prompt.mm_embeddings, prompt.whole_runs
        return generation

    def check_params(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "logit_bias", "logprob_token_ids"):
            self.check_token_ids(name, getattr(params, name))
        if params.stop:
            self.require_tokenizer()
        self._lists(params)

    def _rules(self, params: SamplingParams) -> TokenRules | None:
        rules = self.defaults.rules_for(params)
        if lists := self._lists(params):
            return replace(rules or TokenRules(), bad_words=lists.phrases, allowed_token_ids=lists.allowed)
        return rules

    def _lists(self, params: SamplingParams) -> _Lists | None:
        """The choices of a request have the very same lists, which may be long, so they are read once."""
        words, ids = params.bad_words, params.allowed_token_ids
        if not words and ids is None:
            return None
        for lists in self._recent_lists.copy():
            if lists.bad_words is words and lists.allowed_token_ids is ids:
                return lists
        self.check_token_ids("allowed_token_ids", ids or ())
        self._recent_lists.append(lists := _Lists(words, ids, self._phrases(words), np.array(ids) if ids else None))
        return lists

    def _phrases(self, words: Sequence[str]) -> Phrases | None:
        """A word has other tokens after a space than at the start of a line."""
        if not words:
            return None
        bare = [word.lstrip() or word for word in words]
        spellings = self.require_tokenizer().encode_all([*bare, *(f" {word}" for word in bare)])
        # A tokenizer may have tokens that the model lacks, and so cannot write.
        return Phrases.banned(ids for ids in spellings if ids and max(ids) < self.vocab_size)

    def require_task(self, *tasks: str) -> None:
        if self.task not in tasks:
            wanted = " or ".join(_PURPOSES[task] for task in tasks)
            message = f"This model {_PURPOSES[self.task]}, and the request is for one that {wanted}."
            raise RequestError(message, "model", code="wrong_kind_of_model")

    def adapter_number(self, name: str | None) -> int:
        """0 for None, which is the base model."""
        return 0 if name is None else self.adapters.find(name)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self.require_tokenizer()
        self._check_text(text, tokenizer)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def fim_encoder(self, suffix: str, *, add_special_tokens: bool = True) -> Callable[[Prompt], FimPrompt]:
        """Gives the prompt for the text between a prefix and this suffix."""
        tokenizer = self.require_tokenizer()
        if (fim := self._fim) is None:
            message = "suffix needs a model with fill-in-the-middle tokens, such as <|fim_prefix|>, and this has none."
            raise RequestError(message, "suffix", code="unsupported_parameter")
        self._check_text(suffix, tokenizer)
        suffix_ids = fim.encode(suffix)
        end_ids = frozenset(token for token in fim.end_ids if token < self.vocab_size)

        def encode(prefix: Prompt) -> FimPrompt:
            if not isinstance(prefix, str):
                raise RequestError("With suffix, a prompt must be a text, not token ids.", "prompt")
            self._check_text(prefix, tokenizer)
            prompt = FimPrompt(fim.prompt(prefix, suffix_ids, add_special_tokens=add_special_tokens))
            prompt.end_ids = end_ids
            return prompt

        return encode

    @functools.cached_property
    def _fim(self) -> FimFormat | None:
        return FimFormat.find(self.require_tokenizer(), self.fim_template)

    def _check_text(self, text: str, tokenizer: Tokenizer) -> None:
        if len(text) <= _SHORT_TEXT_CHARACTERS:
            return
        most_bytes = max(_TEXT_BYTES, _TEXT_BYTES_PER_POSITION * self.max_model_len)
        if (size := len(text.encode(errors="replace"))) > most_bytes:
            estimate = max(size // 4, self.max_model_len + 1)
            raise self._overflow(estimate, f"more: the prompt has {size} bytes, and the limit is {most_bytes}")
        starts = range(0, len(text), _SHORT_TEXT_CHARACTERS)
        pieces = (text[start : start + _SHORT_TEXT_CHARACTERS] for start in starts)
        least = sum(len(tokenizer.encode(piece)) - tokenizer.longest_token for piece in pieces)  # a cut splits a token
        if least > max(_TEXT_TOKENS, self.max_model_len):
            raise self._overflow(least, f"at least {least}")

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("This model has no tokenizer, so it takes token ids and no text.", "prompt")
        return self.tokenizer

    def check_length(self, prompt: int, output: int) -> None:
        if prompt + output > self.max_model_len:
            needed = prompt + output
            raise self._overflow(needed, f"{needed}: {prompt} in the prompt and {output} to generate")

    def check_token_ids(self, name: str, ids: Collection[Any]) -> None:
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocab_size:
            return
        for token in ids:
            whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
            if not whole or not 0 <= token < self.vocab_size:
                raise RequestError(f"{name} has {shown(token)}; token ids are 0 to {self.vocab_size - 1}.", name)

    def _overflow(self, count: int, needed: str) -> RequestError:
        error = RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, and the request needs {needed}. "
            "Shorten the prompt, or lower max_tokens.",
            "prompt",
            code="context_length_exceeded",
        )
        error.overflow = count, self.max_model_len
        return error
