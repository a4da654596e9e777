"""A loaded model as the protocols see it."""

import copy
import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tsllm.engine.input_processor import ImagePrompt, Prompt
from tsllm.errors import RequestError
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.http.limits import check_prompt_tokens
from tsllm.protocols.http.reply import Choice
from tsllm.protocols.openai.schemas import GeneratingRequest
from tsllm.sampling.params import SamplingParams
from tsllm.sampling.sequence import Constraint
from tsllm.settings import Settings
from tsllm.structured.grammar import GrammarCompiler
from tsllm.work.clients import fair_priority

if TYPE_CHECKING:  # the gateway imports the routes, and loads no model
    from tsllm.loading.loaded_model import LoadedModel

_SAMPLING_FIELDS = GeneratingRequest.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
DEFAULT_MAX_TOKENS = 256  # wherever OpenAI's API does not say otherwise
_SEED_STEP = 0x9E3779B97F4A7C15  # between a request's choices, so that seed 1's second is not seed 2's first


class Served:
    """Safe to share between threads."""

    def __init__(self, model: "LoadedModel", settings: Settings, name: str, version: str, hooks: Hooks) -> None:
        assert model.chat_format, "serving needs a tokenizer"
        self.model = model
        self.input_processor = model.input_processor
        self.tokenizer = model.input_processor.require_tokenizer()
        self.chat_format = model.chat_format
        if not model.embedder:
            inputs = self.input_processor
            self.grammars = GrammarCompiler(self.tokenizer, inputs.vocab_size, inputs.defaults.eos_token_ids)
        self.settings = settings
        self.name = name
        self.adapter = 0  # the number of the one that `name` stands for
        self.version = version
        self.hooks = hooks
        self.created = int(time.time())
        self.added_tokens_in = functools.lru_cache(16)(self._added_tokens_in)

    def with_adapter(self, name: str) -> "Served":
        served = copy.copy(self)
        served.name, served.adapter = name, self.input_processor.adapter_number(name)
        return served

    def encode_prompt(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            return list(prompt)
        text = prompt and self.hooks.prompt(prompt)
        return self.input_processor.encode(text, add_special_tokens=add_special_tokens) if text else []

    def sampling_params(self, request: GeneratingRequest, **more: Any) -> SamplingParams:
        if request.best_of not in (None, request.n):
            raise RequestError("best_of is not supported, unless it equals n.", "best_of")
        if request.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or above 0.", "truncate_prompt_tokens")
        options = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
        options["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        if request.max_completion_tokens is not None:
            options["max_tokens"] = request.max_completion_tokens
        if request.do_sample is False:
            options["temperature"] = 0
        elif request.do_sample and request.temperature is None:
            options["temperature"] = self.input_processor.defaults.sampling.get("temperature") or 1
        return SamplingParams(**options | more)

    def check_options(self, params: SamplingParams, *, ends_by_format: bool) -> None:
        """What `choices` would refuse whatever the prompt, so that no prompt of a list is blamed for it."""
        _check_ending(params, ends_by_format)
        self.input_processor.check_params(params)

    def truncated(self, prompt: Sequence[int], request: GeneratingRequest, max_tokens: int | None) -> Sequence[int]:
        """The prompt's last truncate_prompt_tokens. -1 keeps as many as leave room for the reply."""
        count = request.truncate_prompt_tokens
        if count == -1:
            count = max(1, self.input_processor.max_model_len - (1 if max_tokens is None else max_tokens))
        if not count or count >= len(prompt):
            return prompt
        if isinstance(prompt, ImagePrompt):
            raise RequestError("truncate_prompt_tokens would cut a prompt with images.", "truncate_prompt_tokens")
        return prompt[-count:]

    def choices(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        request: GeneratingRequest,
        *,
        default_max_tokens: int | None,
        constraint: Callable[[], Constraint] | None = None,
        ends_by_format: bool = False,
    ) -> list[Choice]:
        _check_ending(params, ends_by_format)
        check_prompt_tokens(len(prompt) * request.n, "n")
        salt = hashlib.sha256(request.cache_salt.encode()).digest() if request.cache_salt else b""
        choices = []
        for index in range(request.n):
            own = replace(params, prompt_logprobs=None) if index else params  # the first scores it for all
            if index and params.seed is not None:
                own = replace(own, seed=(params.seed + index * _SEED_STEP) % 2**64)
            generation = self.input_processor.prepare(
                prompt, own, default_max_tokens=default_max_tokens, constraint=constraint() if constraint else None
            )
            generation.counts_prompt = index == 0
            generation.priority = fair_priority(request.priority)
            generation.cache_salt, generation.adapter = salt, self.adapter
            choices.append(Choice(generation, self.hooks.reply))
        return choices

    def _added_tokens_in(self, markup: str) -> tuple[str, ...]:
        return tuple(token for token in self.tokenizer.added_ids if token in markup)


def _check_ending(params: SamplingParams, ends_by_format: bool) -> None:
    if ends_by_format and params.ignore_eos:
        raise RequestError("ignore_eos cannot be kept to when a format decides where the text ends.", "ignore_eos")
