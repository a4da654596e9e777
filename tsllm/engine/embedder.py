"""Turns texts to embed, or a query and its documents, into Poolings that are sure to be servable, or says why not."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import normalizers

from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.checkpoints.pooling.layers import normalize
from tsllm.engine.input_processor import InputProcessor, Prompt
from tsllm.engine.pooling import Pooling
from tsllm.errors import RequestError, naming_item, shown
from tsllm.text.templates.message_frame import MessageFrame
from tsllm.text.tokenizer.frames import CHARACTERS_AT_ONCE, Cuts, Framed, SpecialTokenFrame, shortened
from tsllm.text.tokenizer.tokenizer import Tokenizer, check_characters

MAX_CHUNKS = 10_000  # of all of a request's documents, as at Cohere
MAX_CHUNKED_CHARACTERS = 1 << 20  # of one document
_CHARACTERS_PER_TOKEN = 32  # more than any text has on average, so that a longer one need not be tokenized whole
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

    def __init__(self, inputs: InputProcessor, model: PoolingConfig, *, is_whole: bool, has_segments: bool) -> None:
        self._inputs, self._model = inputs, model
        self._is_whole, self._has_segments = is_whole, has_segments
        tokenizer = self._tokenizer = inputs.require_tokenizer()
        if model.inputs.lowers_case:
            _lower_case(tokenizer)
        count, messages = 2 if inputs.task == "rerank" else 1, model.inputs.messages
        self._frame = (
            MessageFrame(tokenizer, messages, count)
            if messages
            else SpecialTokenFrame(tokenizer, count, model.unnumbered_token)
        )
        self._frame_size = self._frame.size
        self._most_characters = max(CHARACTERS_AT_ONCE, _CHARACTERS_PER_TOKEN * inputs.max_model_len)
        self.width = 0  # of a whole vector; the load finds it out

    def prompt(self, name: str | None = None, input_type: str | None = None) -> str:
        """The text that goes in front. A type of input takes its own prompt or none, and never the default one."""
        prompts = self._model.prompts
        if name is not None and name not in prompts:
            has = f"Its prompts are {', '.join(prompts)}." if prompts else "It has none."
            raise RequestError(f"This model has no prompt named {shown(name)}. {has}", "prompt_name")
        kind = _kind(input_type)
        names = (name,) if name is not None else _PROMPTS_BY_TYPE[kind] if kind else (self._model.default_prompt,)
        return next((prompts[each] for each in names if each and prompts.get(each)), "")

    def texts(
        self, inputs: Sequence[Prompt], prompt: str = "", truncate: bool | int = False, input_type: str | None = None
    ) -> list[Pooling]:
        """A text gets the prompt and its special tokens, and token ids get neither. A number truncates to that."""
        most = self._most_tokens(kind := _kind(input_type))
        limit = self._limit(truncate, most)
        texts = [
            self._checked(each, f"input.{index}", self._most_characters, may_cut=bool(limit))
            for index, each in enumerate(inputs)
            if isinstance(each, str)
        ]
        framed, poolings = self._frame.texts(texts, prompt, kind, limit), []
        for index, each in enumerate(inputs):
            param = f"input.{index}"
            if isinstance(each, str):
                with _naming(param):
                    text = next(framed)
            elif isinstance(each, Iterable):
                text = Framed(shortened(list(each), limit or len(each), self._tokenizer))
            else:
                raise RequestError(f"{param} is {shown(each)}, not a text or a list of token ids.", param)
            poolings.append(self._pooling(text, param, most))
        return poolings

    def pairs(self, query: str, documents: Sequence[str], truncate: bool | int = False) -> list[Pooling]:
        """One for each document."""
        return [pooling for (pooling,) in self.chunks(query, documents, truncate)]

    def chunks(
        self,
        query: str,
        documents: Sequence[str],
        truncate: bool | int = False,
        document_tokens: int | None = None,
        max_chunks: int | None = 1,
    ) -> list[list[Pooling]]:
        """The pairs of the query with each document's chunks. With `max_chunks` None, these cover the whole document.

        `document_tokens` first cuts each document to so many. It implies truncation, and so do several chunks.
        """
        most = self._most_tokens(None)
        limit = self._limit(truncate or bool(document_tokens) or max_chunks != 1, most)
        cuts, characters = Cuts(limit, document_tokens, max_chunks or MAX_CHUNKS + 1), self._most_characters
        query = self._checked(query, "query", characters, may_cut=bool(limit))
        characters = max(characters, min(characters * cuts.chunks, MAX_CHUNKED_CHARACTERS))
        may_cut = bool(limit and (max_chunks or document_tokens))
        texts = [self._checked(each, f"documents.{i}", characters, may_cut=may_cut) for i, each in enumerate(documents)]
        framed, poolings, count = self._frame.pairs(query, texts, self.prompt(), cuts), [], 0
        for param in (f"documents.{index}" for index in range(len(texts))):
            with _naming(param):
                chunks = next(framed)
            if cuts.chunks > 1 and (count := count + len(chunks)) > MAX_CHUNKS:
                message = f"With {param}, the documents make over {MAX_CHUNKS} chunks, which is the limit."
                raise RequestError(f"{message} Send fewer at once, or set max_chunks_per_doc.", param)
            poolings.append([self._pooling(chunk, param, most) for chunk in chunks])
        return poolings

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.width:
            raise RequestError(
                f"dimensions is {shown(dimensions)}, and this model has 1 to {self.width}.", "dimensions"
            )

    def vector(self, finished: Pooling, dimensions: int | None = None) -> np.ndarray:
        """With `dimensions`, a vector of unit length has that again once it is shortened, as OpenAI's do."""
        vector = finished.vector()
        if dimensions and dimensions < len(vector) and self._model.layers[-1:] == (normalize,):
            return normalize(vector[:dimensions])
        return vector[: dimensions or self._model.dimensions]

    def _most_tokens(self, kind: str | None) -> int:
        most = self._inputs.max_model_len
        return min(most, self._model.inputs.lengths.get(kind, most))

    def _limit(self, truncate: bool | int, most: int) -> int:
        """The length to cut to, or 0 for none."""
        limit = most if truncate is True or truncate == -1 else min(int(truncate), most)
        if truncate is not False and limit <= self._frame_size:
            message = f"Texts cannot be cut to {limit} tokens, since {self._frame_size} are the model's special ones."
            raise RequestError(message, "truncate_prompt_tokens")
        return limit

    def _checked(self, text: object, param: str, most_characters: int, *, may_cut: bool) -> str:
        """A text that is huge is cut, or refused, before it is tokenized."""
        if not isinstance(text, str):
            raise RequestError(f"{param} is {shown(text)}, not a text.", param)
        if len(text) > most_characters and not may_cut:
            raise self._too_long(param, f"over {most_characters} characters", self._most_tokens(None))
        text = shortened(text, most_characters, self._tokenizer)
        if not text.isascii():
            with _naming(param):
                check_characters(text)
        return text

    def _too_long(self, param: str, size: str, most: int) -> RequestError:
        is_pair = param.startswith("documents") and size.endswith("tokens")
        return RequestError(
            f"{param}{', with the query,' * is_pair} has {size}, and this model's maximum context length is {most} "
            "tokens. Split the text, or set truncate to true.",
            param,
            code="context_length_exceeded",
        )

    def _pooling(self, text: Framed, param: str, most: int) -> Pooling:
        ids, model = text.ids, self._model
        if not ids:
            raise RequestError(f"{param} is empty.", param)
        if len(ids) > most:
            raise self._too_long(param, f"{len(ids)} tokens", most)
        self._inputs.check_token_ids(param, ids)
        if model.unnumbered_token is not None and model.unnumbered_token in ids:
            raise RequestError(f"{param} has the padding token, {model.unnumbered_token}. Send it unpadded.", param)
        while len(ids) > 1 and ids[-1] == model.unscored_token:
            ids.pop()
        pooling = Pooling(ids, model, 0 if model.pools_prompt else text.prompt_end, param)
        pooling.whole_runs = (range(len(ids)),) if self._is_whole else ()
        pooling.second_text = text.second_text * self._has_segments
        return pooling


def _kind(input_type: str | None) -> str | None:
    if input_type is not None and input_type not in INPUT_TYPES:
        raise RequestError(f"input_type is one of {', '.join(INPUT_TYPES)}, not {shown(input_type)}.", "input_type")
    return input_type and INPUT_TYPES[input_type]


@contextlib.contextmanager
def _naming(param: str) -> Iterator[None]:
    try:
        with naming_item(param):
            yield
    except RequestError as error:
        error.param = param
        raise


def _lower_case(tokenizer: Tokenizer) -> None:
    """As a step of the normalizer, which comes after special tokens have been found."""
    later = tokenizer.backend.normalizer
    tokenizer.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *[later] * (later is not None)])


def score(finished: Pooling) -> float:
    return float(finished.vector()[0])


def relevance(finished: Pooling) -> float:
    """The sigmoid of the model's score."""
    return math.exp(-np.logaddexp(0, -score(finished)))


def ranking(finished: Sequence[Pooling], top_n: int | None = None) -> list[Ranked]:
    """Best first, by the scores themselves, since the sigmoid of any large one is 1. Equal ones keep their order."""
    order = sorted(range(len(finished)), key=lambda index: -score(finished[index]))
    return [Ranked(index, relevance(finished[index])) for index in order[:top_n]]
