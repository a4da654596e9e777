"""vLLM's /classify, which gives a text's labels, and its /v1/score, which gives one number for a pair of texts."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import pydantic_core
from pydantic import Field

from tsllm.engine.embedder import Embedder
from tsllm.engine.pooling import Pooling
from tsllm.engine.scores import CLASSIFYING_TASKS, SCORING_TASKS, Classified, classified, start_scores
from tsllm.errors import RequestError, naming_item, shown
from tsllm.protocols.chat.conversation import prompt_ids
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.embeddings import PairRequest, PoolingRequest, check_text_count, placed, pooled_reply, usage
from tsllm.protocols.openai.schemas import Conversation
from tsllm.protocols.served import Served

_SIDES = (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items"))
_MAX_PROBABILITIES = 1 << 22  # in one reply

Texts = str | list[Any] | None


class ActivatedRequest(PoolingRequest):
    use_activation: bool = True


class ClassificationRequest(ActivatedRequest):
    input: str | list[Any] | dict[str, Any]
    add_special_tokens: bool = True


class ChatClassificationRequest(ActivatedRequest, Conversation):
    neutral = ActivatedRequest.neutral | {"truncation_side": ("left",), "add_special_tokens": (False,)}


class ScoreRequest(PairRequest):
    """One query with many documents, or a query for each document. The two sides have four pairs of names."""

    queries: Texts = None
    documents: Texts = None
    items: Texts = None
    text_1: Texts = None
    text_2: Texts = None
    data_1: Texts = None
    data_2: Texts = None
    max_tokens_per_doc: int = Field(default=0, ge=0)


def classify(served: Served, body: Json) -> Reply:
    poolings, results = start_classification(served, body)

    def item(result: Classified) -> Json:
        probs = list(result.probabilities.values())
        return {"label": result.label, "probs": probs, "num_classes": len(probs)}

    return _listed(served, "classify", poolings, lambda: list(map(item, results())))


def start_classification(served: Served, body: Json) -> tuple[list[Pooling], Callable[[], list[Classified]]]:
    """The texts for the engine, and what gives their labels once they have finished."""
    embedder = served.model.require_embedder(*CLASSIFYING_TASKS)
    request: ActivatedRequest
    if body.get("messages") is not None:
        request = chat = parse(ChatClassificationRequest, body)
        if chat.add_generation_prompt is None:
            chat.add_generation_prompt = embedder.opens_answer and not chat.continue_final_message
        poolings = [embedder.conversation(prompt_ids(served, chat), chat.cut_if_asked)]
    else:
        request = parse(ClassificationRequest, body)
        poolings = _inputs(served, embedder, request)
    placed(served, poolings, request)
    return poolings, lambda: [
        classified(each, embedder.model, use_activation=request.use_activation) for each in poolings
    ]


def _inputs(served: Served, embedder: Embedder, request: ClassificationRequest) -> list[Pooling]:
    given = request.input
    items: list[Any] = given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]
    check_text_count(len(items), "input")
    if len(items) * (labels := len(embedder.model.labels)) > _MAX_PROBABILITIES:
        most = _MAX_PROBABILITIES // labels
        raise RequestError(
            f"input has {len(items)} items, and with {labels} labels a request may have {most}.", "input"
        )
    poolings = []
    for index, item in enumerate(items):
        param = f"input.{index}"
        if isinstance(item, dict) and not request.add_special_tokens:
            raise RequestError(f"With add_special_tokens false, {param} must be a text or token ids.", param)
        if isinstance(item, dict) and isinstance(item.get("text"), str):
            item = item | {"text": served.hooks.prompt(item["text"])}
        elif isinstance(item, str) and request.add_special_tokens:
            item = served.hooks.prompt(item)
        elif isinstance(item, str):
            with naming_item(param):
                item = served.encode_prompt(item, add_special_tokens=False)
        poolings.append(embedder.text_or_pair(item, param, request.cut_if_asked))
    return poolings


def create_scores(served: Served, body: Json) -> Reply:
    request, embedder = parse(ScoreRequest, body), served.model.require_embedder(*SCORING_TASKS)
    names = _side_names(request)
    queries = [served.hooks.prompt(text) for text in _side(embedder, request, names[0], request.max_tokens_per_query)]
    documents = _side(embedder, request, names[1], request.max_tokens_per_doc)
    if served.input_processor.task == "embed":  # whose hook sees every text
        documents = list(map(served.hooks.prompt, documents))
    poolings, scores = start_scores(
        embedder, queries, documents, truncate=request.cut_if_asked, instruction=request.given_instruction, names=names
    )
    placed(served, poolings, request)
    return _listed(
        served,
        "score",
        poolings,
        lambda: [{"object": "score", "score": each} for each in scores(request.use_activation)],
    )


def _side_names(request: ScoreRequest) -> tuple[str, str]:
    given = {name for names in _SIDES for name in names if getattr(request, name) is not None}
    if names := next((names for names in _SIDES if set(names) == given), None):
        return names
    wanted = ", or ".join(" and ".join(names) for names in _SIDES)
    message = f"A request needs {wanted}. This one has {', '.join(sorted(given)) or 'none of them'}."
    raise RequestError(message, min(given, default="queries"))


def _side(embedder: Embedder, request: ScoreRequest, name: str, most_tokens: int) -> list[str]:
    given = getattr(request, name)
    texts = [given] if isinstance(given, str) else given
    check_text_count(len(texts), name)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise RequestError(f"{name}.{index} is {shown(text)}, not a text.", f"{name}.{index}")
    return [embedder.first_tokens(text, most_tokens, f"{name}.{index}") for index, text in enumerate(texts)]


def _listed(served: Served, kind: str, poolings: Sequence[Pooling], items: Callable[[], list[Json]]) -> Reply:
    reply_id, created = f"{kind}-{uuid.uuid4().hex}", int(time.time())

    def render() -> bytes:
        data = [{"index": index, **item} for index, item in enumerate(items())]
        head = {"id": reply_id, "object": "list", "created": created, "model": served.name}
        return pydantic_core.to_json(head | {"data": data, "usage": usage(poolings) | {"completion_tokens": 0}})

    return pooled_reply(poolings, render).named(reply_id)
