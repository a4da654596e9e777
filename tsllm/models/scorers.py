"""Decoders whose last hidden state is scored outside the runner: rerankers and classifiers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tsllm.checkpoints.labels import HEAD_TOKENS, count_labels
from tsllm.checkpoints.parameters import Parameter
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Dense, Vector
from tsllm.models.description import Description


def classification_head(decoder: Description, config: Mapping[str, Any]) -> tuple[Dense, ...]:
    """The scorer of transformers' ForSequenceClassification."""
    return (Dense(_weight("score.weight", count_labels(config), decoder.hidden)),)


def with_token_head(decoder: Description, config: Mapping[str, Any]) -> Description:
    """The decoder with a scorer in place of its LM head, of which loading/token_head.py leaves a few rows.

    `logit_softcap` stays, and applies to the scorer's result.
    """
    if decoder.head and decoder.head.bias:
        raise UnsuitedError("its LM head has a bias")
    count = len(config.get(HEAD_TOKENS) or ("yes", "no"))
    rows = replace(_weight("lm_head.weight", count, decoder.hidden), scale=decoder.logit_scale)
    return replace(decoder, head=None, prediction_head=None, logit_scale=1.0, scorer=(Dense(rows),))


def _weight(name: str, outputs: int, inputs: int) -> Vector:
    return Vector(outputs * inputs, Parameter(name, (outputs, inputs)))
