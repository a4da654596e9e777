"""Which keys a query of sparse attention sees. A function `rotate` turns [tokens, heads, size] by their positions."""

from collections.abc import Callable

import torch

from tsllm.models.blocks import Indexer
from tsllm.runners.reference.tensors import Tensors

Rotate = Callable[[torch.Tensor], torch.Tensor]


def index_queries(tensors: Tensors, indexer: Indexer, x: torch.Tensor, rotate: Rotate) -> torch.Tensor:
    """[tokens, heads, size]"""
    return rotate(tensors.norm(indexer.query_norm, tensors.linear(indexer.query, x)).unflatten(1, (indexer.heads, -1)))


def group_keys(tensors: Tensors, indexer: Indexer, keys: torch.Tensor, rotate: Rotate) -> torch.Tensor:
    """[groups, size], from the projected keys of a sequence's tokens so far. Each turns as its first token does."""
    size = indexer.group_size
    whole = len(keys) // size * size
    means = keys[:whole].unflatten(0, (whole // size, size)).mean(1)
    spread = torch.zeros_like(keys)
    spread[:whole:size] = tensors.norm(indexer.key_norm, means)
    return rotate(spread[:, None])[:whole:size, 0]


def group_scores(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[tokens, groups]"""
    return (queries @ keys.T).relu().sum(1)


def passed_over(indexer: Indexer, scores: torch.Tensor, positions: torch.Tensor, length: int) -> torch.Tensor:
    """[tokens, length]: the keys of the complete groups that a token does not choose. The earlier group wins a tie."""
    is_complete = torch.arange(scores.shape[1]) < ((positions + 1) // indexer.group_size)[:, None]
    order = scores.masked_fill(~is_complete, -torch.inf).argsort(dim=1, descending=True, stable=True)
    groups = is_complete.scatter(1, order[:, : indexer.top_groups], False).repeat_interleave(indexer.group_size, 1)
    return torch.cat([groups, groups.new_zeros(len(groups), length - groups.shape[1])], 1)
