"""What a model will need on a CPU, from its configuration and its files' headers."""

from typing import TYPE_CHECKING

import numpy as np

from tsllm.checkpoints.weights import Weights
from tsllm.loading.components import StepLimits, kv_format_for
from tsllm.loading.memory import model_length
from tsllm.native.abi import KV_BLOCK, kv_block_bytes
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.runner import footprint
from tsllm.settings import Settings

if TYPE_CHECKING:
    from tsllm.runners.hf.modeling.parameters import Parameters

PROCESS_BYTES = 600_000_000  # a worker's interpreter and libraries
_MANY_THREADS = 1024  # so that the figure holds on any host, and a build's bytes do not depend on this one


def estimate_footprint(weights: "Weights | Parameters", settings: Settings) -> Footprint:
    """Exact for the native runner. For the others, every layer counts as full attention."""
    limits, kv_format = StepLimits.of(settings, _MANY_THREADS), kv_format_for(settings, weights.quantization)
    if isinstance(weights, Weights):
        return footprint(weights, kv_format, limits.tokens, limits.logits)
    layers, kv_heads, head_dim = weights.architecture.kv_shape
    block = kv_block_bytes(layers, kv_heads, head_dim, np.dtype(kv_format).itemsize)
    return Footprint(
        weights.nbytes, weights.working_bytes(limits.tokens, limits.logits), block, KV_BLOCK, weights.max_positions
    )


def worker_bytes(size: Footprint, tokens: int) -> int:
    """With this many tokens in the KV cache."""
    return PROCESS_BYTES + size.weight_bytes + size.working_bytes + -(-tokens // size.block_size) * size.block_bytes


def full_length_bytes(size: Footprint, settings: Settings) -> int:
    """A worker with one request of the greatest length."""
    return worker_bytes(size, model_length(settings, size.max_positions))
