"""OpenAI's v1/completions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tsllm.engine.input_processor import FimPrompt, Prompt
from tsllm.engine.outputs import Update
from tsllm.errors import RequestError, item_name, naming_item, shown
from tsllm.protocols.chat.output_format import output_format
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.json_list import JsonList
from tsllm.protocols.http.limits import check_count, check_prompt_tokens, check_reply_bytes
from tsllm.protocols.http.reply import Choice, Reply
from tsllm.protocols.openai.logprobs import LOGPROB_LISTS, logprob_row
from tsllm.protocols.openai.prompt_report import PromptReport
from tsllm.protocols.openai.schemas import CompletionRequest
from tsllm.protocols.openai.writer import openai_reply
from tsllm.protocols.served import Served
from tsllm.sampling.sequence import Constraint
from tsllm.structured.further_ends import GrammarWithEnds
from tsllm.structured.grammar import Grammar
from tsllm.text.tokenizer.detokenizer import Detokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer

OPENAI_MAX_TOKENS = 16


def complete(served: Served, body: Json, default_max_tokens: int = OPENAI_MAX_TOKENS) -> Reply:
    request = parse(CompletionRequest, body)
    writers = completion_writers(served, request, default_max_tokens)
    return openai_reply(request, served.name, writers)


def completion_writers(served: Served, request: CompletionRequest, default_max_tokens: int) -> list["CompletionWriter"]:
    prompts = _prompts(request.prompt)
    check_count(len(prompts) * request.n, "prompt")
    encode = _encoder(served, request)
    params = served.sampling_params(request, logprobs=request.logprobs)
    request = _with_echo_as_ids(request)
    echo_logprobs = request.logprobs if request.echo else None
    counts = [count for count in (request.prompt_logprobs, echo_logprobs) if count is not None]
    if counts:
        params = replace(params, prompt_logprobs=max(counts))
    grammar = output_format(served.grammars, request)
    writers: list[CompletionWriter] = []
    prompt_tokens = reported_bytes = 0
    served.check_options(params, ends_by_format=grammar is not None)
    max_tokens = default_max_tokens if params.max_tokens is None else params.max_tokens
    for index, prompt in enumerate(prompts):
        with naming_item(item := item_name("prompt", index, len(prompts))):
            whole = encode(prompt)
            ids = served.truncated(whole, request, max_tokens)
        prompt_tokens += len(ids) * request.n
        check_prompt_tokens(prompt_tokens, "prompt")
        with naming_item(item):
            constraint = _constraint(grammar, ids) if grammar else None
            choices = served.choices(ids, params, request, default_max_tokens=default_max_tokens, constraint=constraint)
        for choice in choices:
            choice.generation.item = item
        report, echo = None, ""
        if request.echo:
            is_as_sent = isinstance(prompt, str) and len(ids) == len(whole)
            echo = str(prompt) if is_as_sent else served.tokenizer.decode(ids)
        if echo or counts or request.return_token_ids:
            report = PromptReport(
                choices[0].generation,
                served.tokenizer,
                token_ids=request.return_token_ids,
                prompt_logprobs=request.prompt_logprobs,
                echo=echo,
                echo_logprobs=echo_logprobs,
            )
            reported_bytes += request.n * report.estimated_bytes
            check_reply_bytes(reported_bytes)
        writers += [CompletionWriter(each, served.tokenizer, report, request.return_token_ids) for each in choices]
    return writers


def encoded_prompts(served: Served, request: CompletionRequest, max_tokens: int) -> Iterator[Sequence[int]]:
    """The ids that the model would read for each of the request's prompts."""
    prompts, encode = _prompts(request.prompt), _encoder(served, request)
    check_count(len(prompts), "prompt")
    for index, prompt in enumerate(prompts):
        with naming_item(item_name("prompt", index, len(prompts))):
            served.input_processor.check_token_ids("prompt", ids := encode(prompt))
            ids_kept = served.truncated(ids, request, max_tokens)
        yield ids_kept


def _encoder(served: Served, request: CompletionRequest) -> Callable[[Any], list[int]]:
    """Gives the ids of each of the request's prompts, with its suffix."""
    if not request.suffix:
        return functools.partial(served.encode_prompt, add_special_tokens=request.add_special_tokens)
    if request.echo:
        raise RequestError("echo cannot be used with suffix, since the prompt is then not one text.", "echo")
    if request.truncate_prompt_tokens is not None:
        message = "truncate_prompt_tokens cannot be used with suffix, since it would cut the tokens that mark the gap."
        raise RequestError(message, "truncate_prompt_tokens")
    encode = served.input_processor.fim_encoder(request.suffix, add_special_tokens=request.add_special_tokens)
    return lambda prompt: encode(served.hooks.prompt(prompt) if prompt and isinstance(prompt, str) else prompt)


def _with_echo_as_ids(request: CompletionRequest) -> CompletionRequest:
    """As in vLLM, return_token_ids turns an echo into prompt_token_ids, and its scores into prompt_logprobs."""
    if not (request.echo and request.return_token_ids):
        return request
    count = request.logprobs if request.prompt_logprobs is None else request.prompt_logprobs
    return request.model_copy(update={"echo": False, "prompt_logprobs": count})


def _constraint(grammar: Grammar, prompt: Sequence[int]) -> Callable[[], Constraint]:
    return (
        functools.partial(GrammarWithEnds, grammar, prompt.end_ids) if isinstance(prompt, FimPrompt) else grammar.copy
    )


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    for index, item in enumerate(prompt):
        if not isinstance(item, str | list):
            raise RequestError(f"prompt[{index}] must be a string or a list of token ids, not {shown(item)}.", "prompt")
    return prompt


class CompletionWriter:
    def __init__(self, choice: Choice, tokenizer: Tokenizer, report: PromptReport | None, has_token_ids: bool) -> None:
        self.choice = choice
        self.report = report
        self._tokenizer, self._has_token_ids = tokenizer, has_token_ids
        self._unsent_text = report.echo if report else ""
        self._unsent_lists = report.echo_lists if report else {}
        self._offset = len(self._unsent_text)
        self._pieces = Detokenizer(tokenizer, choice.generation.params.skip_special_tokens)
        if report:
            choice.is_ready = report.catch_up

    def deltas(self, update: Update) -> list[Json]:
        text, self._unsent_text = self._unsent_text + update.text, ""
        is_news = text or update.logprob or update.finish_reason or self._has_token_ids
        return [{"text": text, "finish_reason": update.finish_reason}] if is_news else []

    def logprobs(self, update: Update) -> Json:
        own: Json = {key: [] for key in LOGPROB_LISTS}
        if update.token_id is not None:
            row = logprob_row(self._tokenizer, update.token_id, update.logprob, self._offset)
            own = {key: [item] for key, item in zip(LOGPROB_LISTS, row, strict=True)}
            self._offset += len(self._pieces.push(update.token_id))
        for key, echoed in self._unsent_lists.items():
            items, own[key] = own[key], JsonList()
            own[key].extend(echoed)
            own[key].extend(items)
        self._unsent_lists = {}
        return own

    def join(self, deltas: list[Json]) -> Json:
        return {"text": "".join(delta["text"] for delta in deltas), "finish_reason": deltas[-1]["finish_reason"]}
