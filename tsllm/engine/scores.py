"""What a finished text's numbers mean: a document's relevance, a similarity, or the probabilities of labels."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tsllm.checkpoints.labels import MULTI_LABEL, SINGLE_LABEL
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.checkpoints.pooling.layers import normalize
from tsllm.engine.embedder import Embedder, PairOptions, PairParams
from tsllm.engine.pooling import Pooling
from tsllm.errors import RequestError

CLASSIFYING_TASKS = ("classify", "rerank")  # a reranker is a classifier with one label
SCORING_TASKS = ("rerank", "embed", "classify")


class Ranked(NamedTuple):
    """A document's place in its request, and its relevance from 0 to 1."""

    index: int  # type: ignore[assignment]
    relevance_score: float


class Classified(NamedTuple):
    """The likeliest label, and the probability of each, in the model's order. A regression's values are as they are."""

    label: str
    probabilities: dict[str, float]


def score(finished: Pooling) -> float:
    return float(finished.vector()[0])


def relevance(finished: Pooling) -> float:
    """The sigmoid of the model's score."""
    return math.exp(-np.logaddexp(0, -score(finished)))


def ranking(finished: Sequence[Pooling], top_n: int | None = None) -> list[Ranked]:
    """Best first, by the scores themselves, since the sigmoid of any large one is 1. Equal ones keep their order."""
    order = sorted(range(len(finished)), key=lambda index: -score(finished[index]))
    return [Ranked(index, relevance(finished[index])) for index in order[:top_n]]


def _cosines(firsts: list[np.ndarray], seconds: list[np.ndarray]) -> list[float]:
    """One first vector serves for all."""
    pairs = zip(itertools.cycle(map(normalize, firsts)), map(normalize, seconds))
    return [float(np.clip((first * second).sum(dtype=np.float64), -1, 1)) for first, second in pairs]


def start_scores(
    embedder: Embedder,
    queries: Sequence[str],
    documents: Sequence[str],
    *,
    truncate: bool | int = False,
    instruction: str | None = None,
    names: tuple[str, str] = ("queries", "documents"),
) -> tuple[list[Pooling], Callable[[bool], list[float]]]:
    """For each document with the one query, or with its own: the texts for the engine, and what gives their scores.

    That function takes `use_activation`. `names` are what errors call the two lists.
    """
    if len(labels := embedder.model.labels) > 1:
        message = f"A score needs a model with one label, and this one has {len(labels)}. Classify the pairs instead,"
        raise RequestError(f"{message} as objects with text and text_pair.", "model", code="wrong_kind_of_model")
    if len(queries) not in (1, len(documents)):
        message = f"{names[0]} has {len(queries)} texts, and must have one, or as many as {names[1]}: {len(documents)}."
        raise RequestError(message, names[0])
    if not labels:
        if instruction:
            message = "instruction is for rerankers, and this model embeds texts."
            raise RequestError(message, "instruction", code="unsupported_parameter")
        firsts, seconds = (
            embedder.texts(texts, embedder.prompt(), truncate, param=f"{name}.{{}}")
            for texts, name in zip((queries, documents), names, strict=True)
        )
        return firsts + seconds, lambda _: _cosines(*(list(map(embedder.vector, each)) for each in (firsts, seconds)))

    def pairs(index: int, texts: Sequence[str], place: object) -> list[Pooling]:
        options = PairOptions(instruction, params=PairParams(f"{names[0]}.{index}", f"{names[1]}.{place}"))
        return embedder.pairs(queries[index], texts, truncate, options)

    if len(queries) == 1:
        poolings = pairs(0, documents, "{}")
    else:
        poolings = [pairs(index, [document], index)[0] for index, document in enumerate(documents)]
    return poolings, lambda use_activation: list(map(relevance if use_activation else score, poolings))


def classified(finished: Pooling, model: PoolingConfig, *, use_activation: bool = True) -> Classified:
    """Without `use_activation`, the numbers are the logits."""
    values = logits = finished.vector().astype(np.float64)
    if use_activation and model.problem_type == SINGLE_LABEL:
        values = np.exp(logits - np.logaddexp.reduce(logits))
    elif use_activation and model.problem_type == MULTI_LABEL:
        values = np.exp(-np.logaddexp(0, -logits))
    return Classified(model.labels[logits.argmax()], dict(zip(model.labels, values.tolist(), strict=True)))
