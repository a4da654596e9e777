"""Turns texts to embed, or a query and its documents, into Poolings that are sure to be servable, or says why not."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tsllm.checkpoints.sentences import SentenceModel, normalize
from tsllm.engine.input_processor import InputProcessor, Prompt
from tsllm.engine.pooling import Pooling
from tsllm.errors import RequestError, shown
from tsllm.text.frames import Frame

_CHARACTERS_PER_TOKEN = 32  # more than any text has on average, so that a longer one need not be tokenized whole
_CHARACTERS_AT_ONCE = 1 << 16
_PROMPTS_BY_TYPE = {"query": ("query",), "document": ("document", "passage", "corpus")}
INPUT_TYPES = {"query": "query", "search_query": "query"} | dict.fromkeys(
    ("document", "passage", "search_document"), "document"
)


class Ranked(NamedTuple):
    """A document's place in its request, and its relevance from 0 to 1."""

    index: int  # type: ignore[assignment]
    relevance_score: float


class Embedder:
    """Touches no engine state, so any thread may use it.

    With `is_whole`, each text is computed in one step. With `has_segments`, the model tells a pair's texts apart.
    """

    def __init__(self, inputs: InputProcessor, model: SentenceModel, *, is_whole: bool, has_segments: bool) -> None:
        self._inputs, self._model = inputs, model
        self._is_whole, self._has_segments = is_whole, has_segments
        self._tokenizer = inputs.require_tokenizer()
        self._frame = Frame(self._tokenizer, 2 if inputs.task == "rerank" else 1)
        self._most_characters = max(_CHARACTERS_AT_ONCE, _CHARACTERS_PER_TOKEN * inputs.max_model_len)
        self.width = 0  # of a whole vector; the load finds it out

    def prompt(self, name: str | None = None, input_type: str | None = None) -> str:
        """The text that goes in front. A type of input for which the model has no prompt gets its default one."""
        prompts = self._model.prompts
        if name is not None and name not in prompts:
            has = f"Its prompts are {', '.join(prompts)}." if prompts else "It has none."
            raise RequestError(f"This model has no prompt named {shown(name)}. {has}", "prompt_name")
        if input_type is not None and input_type not in INPUT_TYPES:
            raise RequestError(f"input_type is one of {', '.join(INPUT_TYPES)}, not {shown(input_type)}.", "input_type")
        typed = _PROMPTS_BY_TYPE[INPUT_TYPES[input_type]] if input_type else ()
        chosen = name or next((each for each in typed if prompts.get(each)), self._model.default_prompt)
        return prompts[chosen] if chosen else ""

    def texts(
        self, inputs: Sequence[Prompt], prompt: str = "", truncate: bool | int = False, input_type: str | None = None
    ) -> list[Pooling]:
        """A text gets the prompt and its special tokens, and token ids get neither. A number truncates to that."""
        limit = self._limit(truncate)
        skipped = 0
        if prompt and not self._model.pools_prompt:
            skipped = self._frame.start + len(next(self._tokenized([prompt], may_cut=True)) or ())
        tokenized = self._tokenized([prompt + each for each in inputs if isinstance(each, str)], may_cut=bool(limit))
        poolings = []
        for index, each in enumerate(inputs):
            param = f"input.{index}"
            if isinstance(each, str):
                poolings.append(
                    self._pooling(self._frame.around(self._fitted([next(tokenized)], limit, param)), param, skipped)
                )
            else:
                ids = self._frame.shortened(list(each), limit) if limit else list(each)
                self._check_length(len(ids), param)
                poolings.append(self._pooling(ids, param))
        return poolings

    def pairs(
        self, query: str, documents: Sequence[str], truncate: bool | int = False, document_tokens: int | None = None
    ) -> list[Pooling]:
        """`document_tokens` cuts each document to so many, and implies truncation."""
        limit = self._limit(truncate or bool(document_tokens))
        tokenized = self._tokenized([self.prompt() + query, *documents], may_cut=bool(limit))
        asked, poolings = next(tokenized), []
        for index, document in enumerate(tokenized):
            if document and document_tokens:
                document = self._frame.shortened(document, document_tokens)
            texts = self._fitted([asked, document], limit, param := f"documents.{index}")
            poolings.append(pooling := self._pooling(self._frame.around(texts), param))
            pooling.second_text = self._frame.second_segment(texts) * self._has_segments
        return poolings

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.width:
            raise RequestError(
                f"dimensions is {shown(dimensions)}, and this model has 1 to {self.width}.", "dimensions"
            )

    def vector(self, finished: Pooling, dimensions: int | None = None) -> np.ndarray:
        """A vector of unit length has that again once it is shortened, as OpenAI's do."""
        vector, kept = finished.vector(), dimensions or self._model.dimensions
        if not kept or kept == len(vector):
            return vector
        return normalize(vector[:kept]) if self._model.layers[-1:] == (normalize,) else vector[:kept]

    def _limit(self, truncate: bool | int) -> int:
        """The length to cut to, or 0 for none."""
        most = self._inputs.max_model_len
        limit = most if truncate is True or truncate == -1 else min(int(truncate), most)
        if truncate is not False and limit <= self._frame.size:
            message = f"Texts cannot be cut to {limit} tokens, since {self._frame.size} are the model's special ones."
            raise RequestError(message, "truncate_prompt_tokens")
        return limit

    def _tokenized(self, texts: list[str], *, may_cut: bool) -> Iterator[list[int] | None]:
        """Some at a time, so that a request is refused at its first long text. None stands for one that is huge."""
        most, start = self._most_characters, 0
        while start < len(texts):
            end, size = start, 0
            while end < len(texts) and size < _CHARACTERS_AT_ONCE:
                size, end = size + len(texts[end]), end + 1
            some = [self._frame.shortened(text, most) for text in texts[start:end]]
            encoded = self._tokenizer.encode_all([text.lower() for text in some] if self._model.lowers_case else some)
            yield from (
                ids if may_cut or len(text) <= most else None
                for text, ids in zip(texts[start:end], encoded, strict=True)
            )
            start = end

    def _fitted(self, texts: list[list[int] | None], limit: int, param: str) -> list[list[int]]:
        tokenized = [text for text in texts if text is not None]
        if len(tokenized) < len(texts):
            raise self._too_long(f"over {self._most_characters} characters", param)
        if limit:
            return self._frame.cut(tokenized, limit)
        self._check_length(self._frame.size + sum(map(len, tokenized)), param)
        return tokenized

    def _check_length(self, count: int, param: str) -> None:
        if count > self._inputs.max_model_len:
            raise self._too_long(f"{count} tokens", param)

    def _too_long(self, size: str, param: str) -> RequestError:
        what = f"{param}, with the query," if self._inputs.task == "rerank" else param
        return RequestError(
            f"{what} has {size}, and this model's maximum context length is {self._inputs.max_model_len} tokens. "
            "Split the text, or set truncate to true.",
            param,
            code="context_length_exceeded",
        )

    def _pooling(self, ids: list[int], param: str, skipped: int = 0) -> Pooling:
        if not ids:
            raise RequestError(f"{param} is empty.", param)
        self._inputs.check_token_ids(param, ids)
        pooling = Pooling(ids, self._model, skipped)
        pooling.whole_runs = (range(len(ids)),) if self._is_whole else ()
        return pooling


def relevance(finished: Pooling) -> float:
    """The sigmoid of the model's score."""
    return math.exp(-np.logaddexp(0, -float(finished.vector()[0])))


def ranking(finished: Sequence[Pooling], top_n: int | None = None) -> list[Ranked]:
    """Best first. Equal ones keep their order."""
    scored = [Ranked(index, relevance(each)) for index, each in enumerate(finished)]
    return sorted(scored, key=lambda each: -each.relevance_score)[:top_n]
