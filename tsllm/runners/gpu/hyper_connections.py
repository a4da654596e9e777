"""Hyper-connections on a GPU. Every rank has them whole."""

import torch

from tsllm.models.blocks import Activation, HyperConnection
from tsllm.runners.gpu.kernels.activation import activate
from tsllm.runners.gpu.kernels.hyper_connections import mix_streams, norm_streams
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.step import GpuStep


class LoadedConnection:
    def __init__(self, connection: HyperConnection, parts: Parts) -> None:
        assert not connection.up.bias  # a factor is moved across that product
        self.described, self._norm = connection, parts.norm(connection.norm)
        self._down, self._up = parts.projection(connection.down, connection.inject), parts.projection(connection.up)

    def __call__(self, x: torch.Tensor, step: GpuStep) -> tuple[torch.Tensor, torch.Tensor]:
        """The one stream that the sublayer reads, and the logits with which `inject_streams` adds its result."""
        streams = self.described.streams
        normed = norm_streams(x, self._norm, streams)
        low, logits = self._down(normed, step.adapted)
        inner = activate(Activation(linear=1 / streams), low, None)  # streams * silu(low / streams)
        return mix_streams(normed, self._up(inner, step.adapted)[0], streams), logits
