"""Turns texts, or a query and its documents, into Poolings that are sure to be servable, or says why not."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
from tsllm.work.lanes import tokenizing

MAX_CHUNKS = 10_000  # of all of a request's documents, as at Cohere
MAX_CHUNKED_CHARACTERS = 1 << 20  # of one document
_CHARACTERS_PER_TOKEN = 32  # more than any text has on average, so that a longer one need not be tokenized whole
_PROMPTS_BY_TYPE = {"query": ("query",), "document": ("document", "passage", "corpus")}
INPUT_TYPES = {"query": "query", "search_query": "query"} | dict.fromkeys(
    ("document", "passage", "search_document"), "document"
)


class PairParams(NamedTuple):
    """What errors call the query, and each document, whose index fills the braces."""

    query: str = "query"
    document: str = "documents.{}"


class PairOptions(NamedTuple):
    instruction: str | None = None  # in place of the model's own prompt
    query_tokens: int | None = None  # the query is first cut to so many
    params: PairParams = PairParams()


_PLAIN_PAIRS = PairOptions()


class Embedder:
    """Touches no engine state, so any thread may use it.

    With `is_whole`, each text is computed in one step. With `has_segments`, the model tells a pair's texts apart.
    """

    def __init__(self, inputs: InputProcessor, model: PoolingConfig, *, is_whole: bool, has_segments: bool) -> None:
        self._inputs, self.model = inputs, model
        self._is_whole, self._has_segments = is_whole, has_segments
        tokenizer = self._tokenizer = inputs.require_tokenizer()
        if model.inputs.lowers_case:
            _lower_case(tokenizer)
        self._frame = functools.cache(self._make_frame)
        messages = model.inputs.messages
        self.prefers_pairs = inputs.task == "rerank" or bool(messages and MessageFrame(tokenizer, messages, 1).fault())
        self.opens_answer = bool(messages and messages.variables.get("add_generation_prompt"))
        self._most_characters = max(CHARACTERS_AT_ONCE, _CHARACTERS_PER_TOKEN * inputs.max_model_len)
        self.width = 0  # of a whole vector; the load finds it out

    def prompt(self, name: str | None = None, input_type: str | None = None) -> str:
        """The text that goes in front. A type of input takes its own prompt or none, and never the default one."""
        prompts = self.model.prompts
        if name is not None and name not in prompts:
            has = f"Its prompts are {', '.join(prompts)}." if prompts else "It has none."
            raise RequestError(f"This model has no prompt named {shown(name)}. {has}", "prompt_name")
        kind = _kind(input_type)
        names = (name,) if name is not None else _PROMPTS_BY_TYPE[kind] if kind else (self.model.default_prompt,)
        return next((prompts[each] for each in names if each and prompts.get(each)), "")

    def texts(
        self,
        inputs: Sequence[Prompt],
        prompt: str = "",
        truncate: bool | int = False,
        input_type: str | None = None,
        *,
        param: str = "input.{}",
    ) -> list[Pooling]:
        """A text gets the prompt and its special tokens, and token ids get neither. A number truncates to that.

        `param` is what errors call a text, whose index fills the braces.
        """
        most = self._most_tokens(kind := _kind(input_type))
        frame, size = self._frame(1)
        limit = _limit(truncate, most, size)
        texts = [
            self._checked(each, param.format(index), self._most_characters, may_cut=bool(limit))
            for index, each in enumerate(inputs)
            if isinstance(each, str)
        ]
        framed, poolings = frame.texts(texts, prompt, kind, limit), []
        for index, each in enumerate(inputs):
            name = param.format(index)
            if isinstance(each, str):
                with _naming(name):
                    text = next(framed)
            elif isinstance(each, Iterable):
                text = Framed(shortened(list(each), limit or len(each), self._tokenizer))
            else:
                raise RequestError(f"{name} is {shown(each)}, not a text or a list of token ids.", name)
            poolings.append(self._pooling(text, name, most))
        return poolings

    def pairs(
        self, query: str, documents: Sequence[str], truncate: bool | int = False, options: PairOptions = _PLAIN_PAIRS
    ) -> list[Pooling]:
        """One for each document."""
        return [pooling for (pooling,) in self.chunks(query, documents, truncate, options=options)]

    def text_or_pair(self, item: Any, param: str, truncate: bool | int = False) -> Pooling:
        """What a classifier reads: a text, token ids, or an object with `text` and perhaps `text_pair`."""
        if isinstance(item, dict):
            if item.keys() - {"text_pair"} != {"text"}:
                raise RequestError(f"{param} may have only text and text_pair, and is {shown(item)}.", param)
            if item.get("text_pair") is not None:
                options = PairOptions(params=PairParams(f"{param}.text", f"{param}.text_pair"))
                return self.pairs(item["text"], [item["text_pair"]], truncate, options)[0]
            item = item["text"]
        return self.texts([item], self.prompt(), truncate, param=param)[0]

    def conversation(self, ids: list[int], truncate: bool | int = False) -> Pooling:
        """A rendered conversation. One that is cut loses its start, since the model is read at its end."""
        self._frame(1)  # raises for a model that reads only pairs
        most = self._most_tokens(None)
        return self._pooling(Framed(list(ids[-_limit(truncate, most, 0) :])), "messages", most)

    def first_tokens(self, text: str, count: int | None, param: str) -> str:
        """The start of a text that has so many tokens, or with None the text as it is."""
        if not count:
            return text
        text = self._checked(text, param, self._most_characters, may_cut=True)
        with tokenizing(len(text)):
            (encoding,) = self._tokenizer.backend.encode_batch([text], add_special_tokens=False)
        return text[: encoding.offsets[count][0]] if len(encoding) > count else text

    def chunks(
        self,
        query: str,
        documents: Sequence[str],
        truncate: bool | int = False,
        document_tokens: int | None = None,
        max_chunks: int | None = 1,
        options: PairOptions = _PLAIN_PAIRS,
    ) -> list[list[Pooling]]:
        """The pairs of the query with each document's chunks. With `max_chunks` None, these cover the whole document.

        `document_tokens` first cuts each document to so many. It implies truncation, and so do several chunks.
        """
        most, (frame, size), params = self._most_tokens(None), self._frame(2), options.params
        limit = _limit(truncate or bool(document_tokens) or max_chunks != 1, most, size)
        prompt = self._instructed(options.instruction, limit or most) if options.instruction else self.prompt()
        cuts, characters = Cuts(limit, document_tokens, max_chunks or MAX_CHUNKS + 1), self._most_characters
        query = self.first_tokens(query, options.query_tokens, params.query)
        query = self._checked(query, params.query, characters, may_cut=bool(limit))
        characters = max(characters, min(characters * cuts.chunks, MAX_CHUNKED_CHARACTERS))
        may_cut = bool(limit and (max_chunks or document_tokens))
        names = [params.document.format(index) for index in range(len(documents))]
        texts = [self._checked(*named, characters, may_cut=may_cut) for named in zip(documents, names, strict=True)]
        framed, poolings, count = frame.pairs(query, texts, prompt, cuts), [], 0
        for param in names:
            with _naming(param):
                chunks = next(framed)
            if cuts.chunks > 1 and (count := count + len(chunks)) > MAX_CHUNKS:
                message = f"With {param}, the documents make over {MAX_CHUNKS} chunks, which is the limit."
                raise RequestError(f"{message} Send fewer at once, or set max_chunks_per_doc.", param)
            poolings.append([self._pooling(chunk, param, most, is_pair=True) for chunk in chunks])
        return poolings

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.width:
            raise RequestError(
                f"dimensions is {shown(dimensions)}, and this model has 1 to {self.width}.", "dimensions"
            )

    def vector(self, finished: Pooling, dimensions: int | None = None) -> np.ndarray:
        """With `dimensions`, a vector of unit length has that again once it is shortened, as OpenAI's do."""
        vector = finished.vector()
        if dimensions and dimensions < len(vector) and self.model.layers[-1:] == (normalize,):
            return normalize(vector[:dimensions])
        return vector[: dimensions or self.model.dimensions]

    def _most_tokens(self, kind: str | None) -> int:
        most = self._inputs.max_model_len
        return min(most, self.model.inputs.lengths.get(kind, most))

    def _make_frame(self, count: int) -> tuple[MessageFrame | SpecialTokenFrame, int]:
        """For one text or for a pair, with the number of tokens that it adds."""
        frame: MessageFrame | SpecialTokenFrame
        if messages := self.model.inputs.messages:
            frame = MessageFrame(self._tokenizer, messages, count)
            if fault := frame.fault():
                raise RequestError(f"This model cannot read {'a pair' if count == 2 else 'one text alone'}: {fault}.")
        else:
            frame = SpecialTokenFrame(self._tokenizer, count, self.model.unnumbered_token)
        return frame, frame.size

    def _instructed(self, instruction: str, limit: int) -> str:
        """The prompt that a request's instruction makes. It is never cut."""
        frame, _ = self._frame(2)
        instruction = self._checked(instruction, "instruction", self._most_characters, may_cut=False)
        with _naming("instruction"):
            if not isinstance(frame, MessageFrame) or (prompt := frame.user_prompt(instruction)) is None:
                raise RequestError("This model's prompt has no place for one.", code="unsupported_parameter")
            if (size := frame.size_with(prompt)) + 2 > limit:
                message = f"With it the prompt has {size} tokens, which leaves the texts no room in {limit}."
                raise RequestError(message, code="context_length_exceeded")
        return prompt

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

    def _too_long(self, param: str, size: str, most: int, *, is_pair: bool = False) -> RequestError:
        return RequestError(
            f"{param}{', with the query,' * is_pair} has {size}, and this model's maximum context length is {most} "
            "tokens. Split the text, or set truncate to true.",
            param,
            code="context_length_exceeded",
        )

    def _pooling(self, text: Framed, param: str, most: int, *, is_pair: bool = False) -> Pooling:
        ids, model = text.ids, self.model
        if not ids:
            raise RequestError(f"{param} is empty.", param)
        if len(ids) > most:
            raise self._too_long(param, f"{len(ids)} tokens", most, is_pair=is_pair)
        self._inputs.check_token_ids(param, ids)
        if model.unnumbered_token is not None and model.unnumbered_token in ids:
            raise RequestError(f"{param} has the padding token, {model.unnumbered_token}. Send it unpadded.", param)
        while len(ids) > 1 and ids[-1] == model.unscored_token:
            ids.pop()
        pooling = Pooling(ids, model, 0 if model.pools_prompt else text.prompt_end, param)
        pooling.whole_runs = (range(len(ids)),) if self._is_whole else ()
        pooling.second_text = text.second_text * self._has_segments
        return pooling


def _limit(truncate: bool | int, most: int, frame_size: int) -> int:
    """The length to cut to, or 0 for none."""
    limit = most if truncate is True or truncate == -1 else min(int(truncate), most)
    if truncate is not False and limit <= frame_size:
        message = f"Texts cannot be cut to {limit} tokens, since {frame_size} are the model's special ones."
        raise RequestError(message, "truncate_prompt_tokens")
    return limit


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
