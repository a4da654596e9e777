"""Hashed n-gram embeddings."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from tsllm.models.blocks import NgramEmbedding
from tsllm.models.ngrams import NgramHash
from tsllm.runners.reference.hyper_connections import normed_streams
from tsllm.runners.reference.tensors import Tensors

# From a name, a step's rows and a width, to each span's [tokens, channels, width]: a row and those before it, oldest
# first. There are zeros before a sequence's start.
Windows = Callable[[str, torch.Tensor, int], Iterator[torch.Tensor]]


def ngram_rows(block: NgramEmbedding, constants: NgramHash, recent: torch.Tensor) -> torch.Tensor:
    """[tokens, heads]: the table's rows. `recent` has each token and then those before it, with -1 for none."""
    multipliers, sizes, offsets = (torch.tensor(each) for each in constants)
    earlier = recent[:, 1:]
    is_cut_off = ((earlier < 0) | (earlier == block.boundary)).cumsum(1) > 0
    terms = torch.cat([recent[:, :1], earlier.masked_fill(is_cut_off, block.boundary)], 1) * multipliers
    hashes = [terms[:, 0]]
    for term in terms[:, 1:].unbind(1):
        hashes.append(hashes[-1] ^ term)
    return torch.stack(hashes[1:], 1).repeat_interleave(block.heads // (block.ngram_size - 1), 1) % sizes + offsets


def ngram_embedding(
    tensors: Tensors, block: NgramEmbedding, x: torch.Tensor, tokens: torch.Tensor, windows: Windows
) -> torch.Tensor:
    """`x` and the result have all the residual streams."""
    recent = torch.cat([*windows("tokens", tokens[:, None] + 1, block.ngram_size)])[:, 0].flip(1) - 1
    rows, streams = ngram_rows(block, tensors.hashes[block], recent), block.streams
    embeddings = tensors.look_up(block.table, rows.flatten()).reshape(len(x), -1)

    keys = normed_streams(tensors, block.key_norm, tensors.linear(block.key, embeddings), streams)
    products = (keys * normed_streams(tensors, block.query_norm, x, streams)).unflatten(1, (streams, -1))
    scores = products.sum(2, keepdim=True) / products.shape[2] ** 0.5
    gates = torch.sigmoid(scores.abs().clamp(min=1e-6).sqrt() * scores.sign())
    gated = (gates * tensors.linear(block.value, embeddings)[:, None]).flatten(1)

    inputs = windows("filter", normed_streams(tensors, block.filter_norm, gated, streams), block.filter_span)
    taps = tensors.vector(block.filter.taps).view(-1, block.filter.width)
    return gated + F.silu(torch.cat([(each[..., :: block.dilation] * taps).sum(2) for each in inputs]))
