"""OpenAI's v1/embeddings, and reranking as Cohere and Jina have it."""

import base64
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pydantic_core
from pydantic import Field

from tsllm.engine.embedder import ranking, score
from tsllm.engine.input_processor import Prompt
from tsllm.engine.pooling import Pooling
from tsllm.errors import RequestError, shown
from tsllm.protocols.http.fields import Json, Object, parse
from tsllm.protocols.http.limits import check_prompt_tokens
from tsllm.protocols.http.reply import Choice, Reply
from tsllm.protocols.served import Served
from tsllm.work.clients import fair_priority

MAX_TEXTS = 2048  # of one request, as at OpenAI
_V2_DOCUMENT_TOKENS = 4096  # Cohere's default


class PoolingRequest(Object):
    truncate: bool | None = None
    truncation: bool | None = None  # Jina's and Voyage's name for it
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # vLLM's
    priority: int = 0

    @property
    def cut(self) -> bool | int | None:
        """Whether a long text is cut, or the length that it is cut to. None if the request does not say."""
        if self.truncate_prompt_tokens is not None:
            return self.truncate_prompt_tokens
        return self.truncation if self.truncate is None else self.truncate or bool(self.truncation)


class EmbeddingRequest(PoolingRequest):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None


class RerankRequest(PoolingRequest):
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
        return pydantic_core.to_json({"object": "list", "data": items, "model": served.name, "usage": _usage(poolings)})

    return pooled_reply(poolings, render)


def start_embeddings(served: Served, request: EmbeddingRequest) -> tuple[list[Pooling], Callable[[], list[np.ndarray]]]:
    """The texts for the engine, and what gives their vectors once they have finished."""
    embedder, given = served.model.require_embedder("embed"), request.input
    inputs: list[Prompt] = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    _check_count(len(inputs), "input")
    for index, each in enumerate(inputs):
        if not isinstance(each, str | list):
            message = f"input must be a text, a list of token ids, or a list of either, and input.{index} is"
            raise RequestError(f"{message} {shown(each)}.", f"input.{index}")
    embedder.check_dimensions(request.dimensions)
    edited = [served.hooks.prompt(each) if isinstance(each, str) else each for each in inputs]
    prompt = embedder.prompt(request.prompt_name, request.input_type)
    poolings = embedder.texts(edited, prompt, False if request.cut is None else request.cut, request.input_type)
    return _placed(served, poolings, request), lambda: [embedder.vector(each, request.dimensions) for each in poolings]


def rerank_v2(served: Served, body: Json) -> Reply:
    return rerank(served, body, truncates=True)


def rerank(served: Served, body: Json, *, truncates: bool = False) -> Reply:
    request = parse(RerankRequest, body)
    documents, reply_id = start_pairs(served, request, truncates=truncates), f"rerank-{uuid.uuid4().hex}"
    poolings = [chunk for chunks in documents for chunk in chunks]

    def render() -> bytes:
        results = [each._asdict() for each in ranking([max(chunks, key=score) for chunks in documents], request.top_n)]
        for result in results if request.return_documents else ():
            document = request.documents[result["index"]]
            result["document"] = document if isinstance(document, dict) else {"text": document}
        return pydantic_core.to_json(
            {"id": reply_id, "model": served.name, "results": results, "usage": _usage(poolings)}
        )

    return pooled_reply(poolings, render).named(reply_id)


def start_pairs(served: Served, request: RerankRequest, *, truncates: bool = False) -> list[list[Pooling]]:
    """The query with each chunk of each document.

    Unless the request says otherwise, a long document is read whole, in chunks, as Cohere's v1 reads it. With
    `truncates` it is cut, as in v2.
    """
    embedder = served.model.require_embedder("rerank")
    _check_count(len(request.documents), "documents")
    texts = [_text_of(each, request.rank_fields, f"documents.{index}") for index, each in enumerate(request.documents)]
    cut, tokens, max_chunks = request.cut, request.max_tokens_per_doc, request.max_chunks_per_doc
    if truncates and cut is None:
        tokens = tokens or _V2_DOCUMENT_TOKENS
    if cut is None and (tokens or max_chunks):
        cut = True
    if cut is not None:
        max_chunks = max_chunks or 1
    query = served.hooks.prompt(request.query)
    documents = embedder.chunks(query, texts, False if cut is None else cut, tokens, max_chunks)
    _placed(served, [chunk for chunks in documents for chunk in chunks], request)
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


def _check_count(count: int, param: str) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise RequestError(f"{param} has {count} items, and a request may have 1 to {MAX_TEXTS}.", param)


def _placed(served: Served, poolings: list[Pooling], request: PoolingRequest) -> list[Pooling]:
    check_prompt_tokens(sum(len(pooling.tokens) for pooling in poolings), "input")
    for pooling in poolings:
        pooling.adapter, pooling.priority = served.adapter, fair_priority(request.priority)
    return poolings


def _usage(poolings: Sequence[Pooling]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(pooling.tokens) for pooling in poolings))
