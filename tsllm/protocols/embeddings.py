"""OpenAI's v1/embeddings, and v1/rerank as Cohere and Jina have it."""

import base64
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pydantic_core
from pydantic import Field

from tsllm.engine.embedder import ranking
from tsllm.engine.input_processor import Prompt
from tsllm.engine.pooling import Pooling
from tsllm.errors import RequestError, shown
from tsllm.protocols.fields import Json, Object, parse
from tsllm.protocols.limits import check_prompt_tokens
from tsllm.protocols.reply import Choice, Reply
from tsllm.protocols.served import Served

MAX_TEXTS = 2048  # of one request, as at OpenAI


class PoolingRequest(Object):
    truncate: bool = False
    truncation: bool = False  # Jina's and Voyage's name for it
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # vLLM's
    priority: int = 0

    @property
    def cut(self) -> bool | int:
        return self.truncate or self.truncation if self.truncate_prompt_tokens is None else self.truncate_prompt_tokens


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

    return PooledReply(poolings, render)


def start_embeddings(served: Served, request: EmbeddingRequest) -> tuple[list[Pooling], Callable[[], list[np.ndarray]]]:
    """The texts for the engine, and what gives their vectors once they have finished."""
    embedder, given = served.model.require_embedder("embed"), request.input
    inputs: list[Prompt] = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    _check_count(len(inputs), "input")
    if not all(isinstance(each, str | list) for each in inputs):
        raise RequestError("input must be a text, a list of token ids, or a list of either.", "input")
    embedder.check_dimensions(request.dimensions)
    edited = [served.hooks.prompt(each) if isinstance(each, str) else each for each in inputs]
    poolings = embedder.texts(edited, embedder.prompt(request.prompt_name, request.input_type), request.cut)
    return _placed(served, poolings, request), lambda: [embedder.vector(each, request.dimensions) for each in poolings]


def rerank(served: Served, body: Json) -> Reply:
    request = parse(RerankRequest, body)
    poolings, reply_id = start_pairs(served, request), f"rerank-{uuid.uuid4().hex}"

    def render() -> bytes:
        results = [each._asdict() for each in ranking(poolings, request.top_n)]
        for result in results if request.return_documents else ():
            document = request.documents[result["index"]]
            result["document"] = document if isinstance(document, dict) else {"text": document}
        return pydantic_core.to_json(
            {"id": reply_id, "model": served.name, "results": results, "usage": _usage(poolings)}
        )

    return PooledReply(poolings, render).named(reply_id)


def start_pairs(served: Served, request: RerankRequest) -> list[Pooling]:
    embedder = served.model.require_embedder("rerank")
    _check_count(len(request.documents), "documents")
    texts = [each.get("text") if isinstance(each, dict) else each for each in request.documents]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            message = f"documents.{index} must be a text or an object with one, not {shown(request.documents[index])}."
            raise RequestError(message, f"documents.{index}")
    query = served.hooks.prompt(request.query)
    return _placed(
        served, embedder.pairs(query, list(map(str, texts)), request.cut, request.max_tokens_per_doc), request
    )


class PooledReply(Reply):
    """A handler drains every reply for every frame, so this one looks only at the texts that have just finished."""

    def __init__(self, poolings: Sequence[Pooling], render: Callable[[], bytes]) -> None:
        super().__init__([Choice(pooling) for pooling in poolings], render)
        self._num_finished = 0
        for pooling in poolings[:-1]:
            pooling.wakes_reader = False

    def drain(self) -> bytes:
        while self._num_finished < len(self.choices):
            choice = self.choices[self._num_finished]
            choice.read()
            if not choice.finish_reason:
                return b""
            self._num_finished += 1
        self.done = True
        return self._render()


def _check_count(count: int, param: str) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise RequestError(f"{param} has {count} items, and a request may have 1 to {MAX_TEXTS}.", param)


def _placed(served: Served, poolings: list[Pooling], request: PoolingRequest) -> list[Pooling]:
    check_prompt_tokens(sum(len(pooling.tokens) for pooling in poolings), "input")
    for pooling in poolings:
        pooling.adapter, pooling.priority = served.adapter, request.priority
    return poolings


def _usage(poolings: Sequence[Pooling]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(pooling.tokens) for pooling in poolings))
