"""OpenAI's v1/embeddings, and reranking as Cohere and Jina have it."""

import base64
import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic_core
from pydantic import Field

from tsllm.engine.embedder import PairOptions
from tsllm.engine.input_processor import Prompt
from tsllm.engine.pooling import Pooling
from tsllm.engine.scores import ranking, score
from tsllm.errors import RequestError, shown
from tsllm.protocols.http.fields import Json, Object, parse
from tsllm.protocols.http.limits import check_prompt_tokens
from tsllm.protocols.http.reply import Choice, Reply
from tsllm.protocols.served import Served
from tsllm.work.clients import fair_priority

MAX_TEXTS = 2048  # of one request, as at OpenAI
_V2_DOCUMENT_TOKENS = 4096  # Cohere's default


class PoolingRequest(Object):
    neutral: ClassVar = {"padding": (False, "do_not_pad"), "truncation_side": ("right",), "add_special_tokens": (True,)}
    truncate: bool | None = None
    truncation: bool | None = None  # Jina's and Voyage's name for it
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # vLLM's
    priority: int = 0
    cache_salt: str = ""

    @property
    def cut(self) -> bool | int | None:
        """Whether a long text is cut, or the length that it is cut to. None if the request does not say."""
        if self.truncate_prompt_tokens is not None:
            return self.truncate_prompt_tokens
        return self.truncation if self.truncate is None else self.truncate or bool(self.truncation)

    @property
    def cut_if_asked(self) -> bool | int:
        return False if self.cut is None else self.cut


class EmbeddingRequest(PoolingRequest):
    neutral = PoolingRequest.neutral | {"embed_dtype": ("float32",), "endianness": ("native", "little")}
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None


class PromptVariables(Object):
    instruction: str | None = None


class PairRequest(PoolingRequest):
    """vLLM's options for a query with documents."""

    instruction: str | None = None
    chat_template_kwargs: PromptVariables | None = None
    max_tokens_per_query: int = Field(default=0, ge=0)
    use_activation: bool = True

    @property
    def given_instruction(self) -> str | None:
        return (self.chat_template_kwargs and self.chat_template_kwargs.instruction) or self.instruction


class RerankRequest(PairRequest):
    neutral = PairRequest.neutral | {"top_n": (0,), "max_tokens_per_doc": (0,)}  # vLLM's "no limit"
    query: str
    documents: list[Any]
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(default=None, ge=1)
    max_chunks_per_doc: int | None = Field(default=None, ge=1)
    rank_fields: list[str] = Field(default=["text"], min_length=1)


def create_embeddings(served: Served, body: Json) -> Reply:
    request = parse(EmbeddingRequest, body)
    poolings, vectors = start_embeddings(served, request)

    def encoded(vector: np.ndarray) -> object:
        return (
            base64.b64encode(vector.astype("<f4").data).decode()
            if request.encoding_format == "base64"
            else vector.tolist()
        )

    def render() -> bytes:
        # pydantic's encoder writes floats five times as fast as Python's. One vector is a list at a time.
        items = ({"object": "embedding", "index": i, "embedding": encoded(each)} for i, each in enumerate(vectors()))
        return pydantic_core.to_json({"object": "list", "data": items, "model": served.name, "usage": usage(poolings)})

    return pooled_reply(poolings, render)


def start_embeddings(served: Served, request: EmbeddingRequest) -> tuple[list[Pooling], Callable[[], list[np.ndarray]]]:
    """The texts for the engine, and what gives their vectors once they have finished."""
    embedder, given = served.model.require_embedder("embed"), request.input
    inputs: list[Prompt] = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    check_text_count(len(inputs), "input")
    for index, each in enumerate(inputs):
        if not isinstance(each, str | list):
            message = f"input must be a text, a list of token ids, or a list of either, and input.{index} is"
            raise RequestError(f"{message} {shown(each)}.", f"input.{index}")
    embedder.check_dimensions(request.dimensions)
    edited = [served.hooks.prompt(each) if isinstance(each, str) else each for each in inputs]
    prompt = embedder.prompt(request.prompt_name, request.input_type)
    poolings = embedder.texts(edited, prompt, request.cut_if_asked, request.input_type)
    return placed(served, poolings, request), lambda: [embedder.vector(each, request.dimensions) for each in poolings]


def rerank_v2(served: Served, body: Json) -> Reply:
    return rerank(served, body, truncates=True)


def rerank(served: Served, body: Json, *, truncates: bool = False) -> Reply:
    request = parse(RerankRequest, body)
    documents, reply_id = start_pairs(served, request, truncates=truncates), f"rerank-{uuid.uuid4().hex}"
    poolings = [chunk for chunks in documents for chunk in chunks]

    def render() -> bytes:
        best = [max(chunks, key=score) for chunks in documents]
        results = [each._asdict() for each in ranking(best, request.top_n)]
        for result in () if request.use_activation else results:
            result["relevance_score"] = score(best[result["index"]])
        for result in results if request.return_documents else ():
            document = request.documents[result["index"]]
            result["document"] = document if isinstance(document, dict) else {"text": document}
        return pydantic_core.to_json(
            {"id": reply_id, "model": served.name, "results": results, "usage": usage(poolings)}
        )

    return pooled_reply(poolings, render).named(reply_id)


def start_pairs(served: Served, request: RerankRequest, *, truncates: bool = False) -> list[list[Pooling]]:
    """The query with each chunk of each document.

    Unless the request says otherwise, a long document is read whole, in chunks, as Cohere's v1 reads it. With
    `truncates` it is cut, as in v2.
    """
    embedder = served.model.require_embedder("rerank")
    check_text_count(len(request.documents), "documents")
    texts = [_text_of(each, request.rank_fields, f"documents.{index}") for index, each in enumerate(request.documents)]
    cut, tokens, max_chunks = request.cut, request.max_tokens_per_doc, request.max_chunks_per_doc
    if truncates and cut is None:
        tokens = tokens or _V2_DOCUMENT_TOKENS
    if cut is None and (tokens or max_chunks):
        cut = True
    if cut is not None:
        max_chunks = max_chunks or 1
    query = served.hooks.prompt(request.query)
    options = PairOptions(request.given_instruction, request.max_tokens_per_query)
    documents = embedder.chunks(query, texts, False if cut is None else cut, tokens, max_chunks, options)
    placed(served, [chunk for chunks in documents for chunk in chunks], request)
    return documents


def _text_of(document: Any, fields: list[str], param: str) -> str:
    """An object's fields go in their order, a line for each."""
    values = [document[name] for name in fields if name in document] if isinstance(document, dict) else [document]
    if not values or not all(isinstance(value, str) for value in values):
        message = f"{param} must be a text or an object with one in {shown(', '.join(fields))}, not {shown(document)}."
        raise RequestError(message, param)
    return "\n".join(values)


def pooled_reply(poolings: Sequence[Pooling], render: Callable[[], bytes]) -> Reply:
    for pooling in poolings[:-1]:
        pooling.wakes_reader = False
    return Reply([Choice(pooling) for pooling in poolings], render)


def check_text_count(count: int, param: str) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise RequestError(f"{param} has {count} items, and a request may have 1 to {MAX_TEXTS}.", param)


def placed(served: Served, poolings: list[Pooling], request: PoolingRequest) -> list[Pooling]:
    check_prompt_tokens(sum(len(pooling.tokens) for pooling in poolings), "input")
    salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest() if request.cache_salt else b""
    for pooling in poolings:
        pooling.cache_salt = salt
        pooling.adapter, pooling.priority = served.adapter, fair_priority(request.priority)
    return poolings


def usage(poolings: Sequence[Pooling]) -> Json:
    counts: Json = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(pooling.tokens) for pooling in poolings))
    if cached := sum(pooling.num_cached_tokens or 0 for pooling in poolings):
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return counts
