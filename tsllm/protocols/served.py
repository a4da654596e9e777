"""A loaded model as the protocols see it."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tsllm.engine.input_processor import Prompt
from tsllm.errors import RequestError
from tsllm.loading.loader import LoadedModel
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.reply import Choice
from tsllm.protocols.schemas import MAX_SEQUENCES, GeneratingRequest
from tsllm.sampling.grammar import Grammar, GrammarCompiler
from tsllm.sampling.params import SamplingParams
from tsllm.settings import Settings

DEFAULT_MAX_TOKENS = 256  # wherever OpenAI's API does not say otherwise
_SEED_STEP = 0x9E3779B97F4A7C15  # between a request's choices, so that seed 1's second is not seed 2's first


class Served:
    """Safe to share between threads."""

    def __init__(self, model: LoadedModel, settings: Settings, name: str, version: str, hooks: Hooks) -> None:
        assert model.chat_template, "serving needs a tokenizer"
        self.input_processor = model.input_processor
        self.tokenizer = model.input_processor.require_tokenizer()
        self.chat_template = model.chat_template
        self.grammars = GrammarCompiler(model.input_processor)
        self.settings = settings
        self.name = name
        self.version = version
        self.hooks = hooks
        self.created = int(time.time())
        # The first chat compiles its template, which is better done now than among streams.
        with contextlib.suppress(RequestError):
            self.chat_template.render([{"role": "user", "content": "Hello"}])

    def encode_prompt(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            return list(prompt)
        text = prompt and self.hooks.prompt(prompt)
        return self.input_processor.encode(text, add_special_tokens=add_special_tokens) if text else []

    def choices(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        n: int = 1,
        default_max_tokens: int | None,
        grammar: Grammar | None = None,
    ) -> list[Choice]:
        if grammar and (params.ignore_eos or params.min_tokens):
            raise RequestError("ignore_eos and min_tokens cannot be kept to when a format decides where the text ends.")
        choices = []
        for index in range(n):
            own = params
            if index and params.seed is not None:
                own = replace(params, seed=(params.seed + index * _SEED_STEP) % 2**64)
            generation = self.input_processor.prepare(
                prompt, own, default_max_tokens=default_max_tokens, constraint=grammar and grammar.copy()
            )
            generation.counts_prompt = index == 0
            choices.append(Choice(generation, self.hooks.reply))
        return choices

    def grammar_for(self, request: GeneratingRequest) -> Grammar | None:
        compile_json, compile_regex, compile_choice = (
            self.grammars.json_schema,
            self.grammars.regex,
            self.grammars.choice,
        )
        asked: list[tuple[Any, Any, str]] = [
            (compile_json, request.guided_json, "guided_json"),
            (compile_regex, request.guided_regex, "guided_regex"),
            (compile_choice, request.guided_choice, "guided_choice"),
        ]
        if outputs := request.structured_outputs:
            asked += [
                (compile_json, outputs.json_schema, "structured_outputs.json"),
                (compile_regex, outputs.regex, "structured_outputs.regex"),
                (compile_choice, outputs.choice, "structured_outputs.choice"),
            ]
        if (form := request.response_format) and form.type != "text":
            if form.type == "json_schema" and form.json_schema is None:
                raise RequestError("response_format.json_schema is required.", "response_format.json_schema")
            schema = form.json_schema.definition if form.json_schema else {"type": "object"}
            asked.append((compile_json, schema, "response_format"))
        asked = [entry for entry in asked if entry[1] is not None]
        if len(asked) > 1:
            raise RequestError(f"Give one output format, not both {asked[0][2]} and {asked[1][2]}.", asked[1][2])
        return next((compile_one(source, param) for compile_one, source, param in asked), None)


def check_count(sequences: int, param: str) -> None:
    if not 0 < sequences <= MAX_SEQUENCES:
        raise RequestError(f"{param} makes {sequences} sequences, and a request may have 1 to {MAX_SEQUENCES}.", param)
