"""OpenAI's v1/completions."""

from typing import Any

from tsllm.engine.input_processor import Prompt
from tsllm.engine.outputs import Update
from tsllm.errors import RequestError
from tsllm.protocols.fields import Json, parse
from tsllm.protocols.formats import output_format
from tsllm.protocols.openai_reply import openai_reply, token_text
from tsllm.protocols.reply import Choice, Reply
from tsllm.protocols.schemas import CompletionRequest
from tsllm.protocols.served import Served, check_count
from tsllm.sampling.logprobs import Logprob
from tsllm.text.detokenizer import Detokenizer
from tsllm.text.tokenizer import Tokenizer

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
    writers = []
    for prompt in prompts:
        whole = served.encode_prompt(prompt, add_special_tokens=request.add_special_tokens)
        ids = served.truncated(whole, request, default_max_tokens if params.max_tokens is None else params.max_tokens)
        choices = served.choices(
            ids,
            params,
            request,
            default_max_tokens=default_max_tokens,
            constraint=grammar.copy if grammar else None,
            ends_by_format=grammar is not None,
        )
        is_as_sent = isinstance(prompt, str) and len(ids) == len(whole)
        echo = None if not request.echo else str(prompt) if is_as_sent else served.tokenizer.decode(ids)
        writers += [CompletionWriter(choice, served.tokenizer, echo) for choice in choices]
    return writers


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if not all(isinstance(item, str | list) for item in prompt):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return prompt


def _offsets_in(prompt: str, ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Where each token starts. The tokenizer may have added a special token or a space that the text does not have."""
    pieces, offsets, at = Detokenizer(tokenizer, skip_special_tokens=False), [], 0
    for token_id in ids:
        offsets.append(min(at, len(prompt)))
        piece = pieces.push(token_id)
        if not prompt.startswith(piece, at):
            piece = "" if token_id in tokenizer.special_ids else piece.removeprefix(" ")
        at += len(piece)
    return offsets


class CompletionWriter:
    def __init__(self, choice: Choice, tokenizer: Tokenizer, echo: str | None) -> None:
        self.choice = choice
        self._tokenizer = tokenizer
        self._echo = echo
        self._scored = choice.generation.params.logprobs is not None
        self._offset = 0
        self._offsets = Detokenizer(tokenizer, choice.generation.params.skip_special_tokens) if self._scored else None

    def deltas(self, update: Update) -> list[Json]:
        text = update.text
        tokens = [] if update.token_id is None else [(update.token_id, update.logprob)]
        offsets = []
        if self._echo is not None:
            generation = self.choice.generation
            if self._scored:  # nothing predicts the first token
                prompt = [(generation.tokens[0], None), *((p.token_id, p) for p in generation.prompt_logprobs)]
                offsets = _offsets_in(self._echo, [token_id for token_id, _ in prompt], self._tokenizer)
                tokens[:0] = prompt
            text, self._offset, self._echo = self._echo + text, len(self._echo), None
        if self._offsets and update.token_id is not None:
            offsets.append(self._offset)
            self._offset += len(self._offsets.push(update.token_id))
        if not (text or self._scored or update.finish_reason):
            return []
        logprobs = self._logprobs(tokens, offsets) if self._scored else None
        return [{"text": text, "logprobs": logprobs, "finish_reason": update.finish_reason}]

    def join(self, deltas: list[Json]) -> Json:
        logprobs = None
        if self._scored:
            logprobs = {key: [item for delta in deltas for item in delta["logprobs"][key]] for key in _LOGPROB_LISTS}
        text = "".join(delta["text"] for delta in deltas)
        return {"text": text, "logprobs": logprobs, "finish_reason": deltas[-1]["finish_reason"]}

    def _logprobs(self, tokens: list[tuple[int, Logprob | None]], offsets: list[int]) -> Json:
        lists: Json = {key: [] for key in _LOGPROB_LISTS}
        for (token_id, scored), offset in zip(tokens, offsets, strict=True):
            top = scored and {self._spell(i): p for i, p in (scored.top | {token_id: scored.logprob}).items()}
            row = self._spell(token_id), scored and scored.logprob, top, offset
            for key, item in zip(_LOGPROB_LISTS, row, strict=True):
                lists[key].append(item)
        return lists

    def _spell(self, token_id: int) -> str:
        return token_text(self._tokenizer.token_bytes(token_id))
