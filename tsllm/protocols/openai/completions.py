"""OpenAI's v1/completions."""

from collections.abc import Iterable, Iterator
from typing import Any

from tsllm.engine.generation import Generation
from tsllm.engine.input_processor import Prompt
from tsllm.engine.outputs import Update
from tsllm.errors import RequestError, item_name, naming_item, shown
from tsllm.protocols.chat.output_format import output_format
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.json_list import JsonList
from tsllm.protocols.http.limits import LOGPROB_BYTES, check_count, check_prompt_tokens, check_reply_bytes
from tsllm.protocols.http.reply import Choice, Reply
from tsllm.protocols.openai.schemas import CompletionRequest
from tsllm.protocols.openai.writer import openai_reply, token_text
from tsllm.protocols.served import Served
from tsllm.sampling.logprobs import Logprob
from tsllm.text.tokenizer.detokenizer import Detokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer

OPENAI_MAX_TOKENS = 16
_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def complete(served: Served, body: Json, default_max_tokens: int = OPENAI_MAX_TOKENS) -> Reply:
    request = parse(CompletionRequest, body)
    writers = completion_writers(served, request, default_max_tokens)
    return openai_reply(request, served.name, writers)


def completion_writers(served: Served, request: CompletionRequest, default_max_tokens: int) -> list["CompletionWriter"]:
    prompts = _prompts(request.prompt)
    check_count(len(prompts) * request.n, "prompt")
    scoring = {"logprobs": request.logprobs, "prompt_logprobs": request.logprobs if request.echo else None}
    params = served.sampling_params(request, **scoring)
    grammar = output_format(served.grammars, request)
    writers: list[CompletionWriter] = []
    prompt_tokens = echoed_bytes = 0
    served.check_options(params, ends_by_format=grammar is not None)
    max_tokens = default_max_tokens if params.max_tokens is None else params.max_tokens
    for index, prompt in enumerate(prompts):
        with naming_item(item := item_name("prompt", index, len(prompts))):
            whole = served.encode_prompt(prompt, add_special_tokens=request.add_special_tokens)
            ids = served.truncated(whole, request, max_tokens)
        prompt_tokens += len(ids) * request.n
        check_prompt_tokens(prompt_tokens, "prompt")
        with naming_item(item):
            constraint = grammar.copy if grammar else None
            choices = served.choices(ids, params, request, default_max_tokens=default_max_tokens, constraint=constraint)
        for choice in choices:
            choice.generation.item = item
        echo = None
        if request.echo:
            is_as_sent = isinstance(prompt, str) and len(ids) == len(whole)
            text = str(prompt) if is_as_sent else served.tokenizer.decode(ids)
            echo = Echo(text, choices[0].generation, served.tokenizer)
            echoed_bytes += request.n * echo.estimated_bytes
            check_reply_bytes(echoed_bytes)
        writers += [CompletionWriter(choice, served.tokenizer, echo) for choice in choices]
    return writers


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    for index, item in enumerate(prompt):
        if not isinstance(item, str | list):
            raise RequestError(f"prompt[{index}] must be a string or a list of token ids, not {shown(item)}.", "prompt")
    return prompt


def _offsets_in(prompt: str, ids: Iterable[int], tokenizer: Tokenizer) -> Iterator[int]:
    """Where each token starts. The tokenizer may have added a special token or a space that the text does not have."""
    pieces, at = Detokenizer(tokenizer, skip_special_tokens=False), 0
    for token_id in ids:
        yield min(at, len(prompt))
        piece = pieces.push(token_id)
        if not prompt.startswith(piece, at):
            piece = "" if token_id in tokenizer.special_ids else piece.removeprefix(" ")
        at += len(piece)


def _logprob_row(tokenizer: Tokenizer, token_id: int, scored: Logprob | None, offset: int) -> tuple[Any, ...]:
    """A token's item in each of _LOGPROB_LISTS."""

    def spell(token_id: int) -> str:
        return token_text(tokenizer.token_bytes(token_id))

    top = scored and {spell(i): logprob for i, logprob in (scored.top | {token_id: scored.logprob}).items()}
    return spell(token_id), scored and scored.logprob, top, offset


class Echo:
    """The echoed prompt that its choices share. `scorer` is the one generation that computes its log-probabilities."""

    def __init__(self, text: str, scorer: Generation, tokenizer: Tokenizer) -> None:
        self.text = text
        self.lists = {key: JsonList() for key in _LOGPROB_LISTS}
        self._scorer, self._tokenizer = scorer, tokenizer
        self._offsets = _offsets_in(text, scorer.tokens[: scorer.num_prompt_tokens], tokenizer)
        self._num_unscored = 0
        self.estimated_bytes = len(text.encode(errors="replace"))
        if (alternatives := scorer.params.prompt_logprobs) is not None:
            self.estimated_bytes += scorer.num_prompt_tokens * (alternatives + 2) * LOGPROB_BYTES
            self._num_unscored = scorer.num_prompt_tokens
            self._add([(scorer.tokens[0], None)])  # nothing predicts the first token

    def catch_up(self) -> bool:
        """Encode the prompt log-probabilities that have arrived, and return whether they are complete."""
        if new := self._scorer.prompt_logprobs[:]:
            del self._scorer.prompt_logprobs[: len(new)]  # the engine only appends
            self._add([(scored.token_id, scored) for scored in new])
        return self._num_unscored == 0

    def _add(self, tokens: list[tuple[int, Logprob | None]]) -> None:
        rows = [_logprob_row(self._tokenizer, *token, next(self._offsets)) for token in tokens]
        for encoded, items in zip(self.lists.values(), zip(*rows, strict=True), strict=True):
            encoded.extend(list(items))
        self._num_unscored -= len(tokens)


class CompletionWriter:
    def __init__(self, choice: Choice, tokenizer: Tokenizer, echo: Echo | None) -> None:
        self.choice = choice
        self._tokenizer = tokenizer
        self._unsent_text = echo.text if echo else ""
        self._unsent_lists = echo.lists if echo else {}
        self._offset = len(self._unsent_text)
        self._pieces = Detokenizer(tokenizer, choice.generation.params.skip_special_tokens)
        if echo:
            choice.is_ready = echo.catch_up

    def deltas(self, update: Update) -> list[Json]:
        text, self._unsent_text = self._unsent_text + update.text, ""
        is_news = text or update.logprob or update.finish_reason
        return [{"text": text, "finish_reason": update.finish_reason}] if is_news else []

    def logprobs(self, update: Update) -> Json:
        own: Json = {key: [] for key in _LOGPROB_LISTS}
        if update.token_id is not None:
            row = _logprob_row(self._tokenizer, update.token_id, update.logprob, self._offset)
            own = {key: [item] for key, item in zip(_LOGPROB_LISTS, row, strict=True)}
            self._offset += len(self._pieces.push(update.token_id))
        for key, echoed in self._unsent_lists.items():
            items, own[key] = own[key], JsonList()
            own[key].extend(echoed)
            own[key].extend(items)
        self._unsent_lists = {}
        return own

    def join(self, deltas: list[Json]) -> Json:
        return {"text": "".join(delta["text"] for delta in deltas), "finish_reason": deltas[-1]["finish_reason"]}
