"""Several residual streams, which lie side by side in each row."""

import torch
import torch.nn.functional as F

from tsllm.models.blocks import HyperConnection, Norm
from tsllm.runners.reference.tensors import Tensors


def normed_streams(tensors: Tensors, norm: Norm, x: torch.Tensor, streams: int) -> torch.Tensor:
    """Each stream is normalised by itself, and has its own part of the weight."""
    each = x.unflatten(1, (streams, x.shape[1] // streams))
    return F.rms_norm(each, each.shape[2:], eps=norm.eps).flatten(1) * tensors.vector(norm.weight)


def mixed_streams(tensors: Tensors, connection: HyperConnection, x: torch.Tensor) -> torch.Tensor:
    """The one stream that a residual's branches read."""
    streams = connection.streams
    normed = normed_streams(tensors, connection.norm, x, streams)
    gates = tensors.linear(connection.up, F.silu(tensors.linear(connection.down, normed) / streams)).sigmoid()
    return (gates * normed).unflatten(1, (streams, x.shape[1] // streams)).mean(1)


def injection(tensors: Tensors, connection: HyperConnection, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """What the branches' result `out` adds to the streams `x`."""
    assert connection.inject
    normed = normed_streams(tensors, connection.norm, x, connection.streams)
    weights = 2 * torch.sigmoid(tensors.linear(connection.inject, normed) / connection.streams)
    return (weights[:, :, None] * out[:, None]).flatten(1)
