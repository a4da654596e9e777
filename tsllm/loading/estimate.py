"""What a model will need on a CPU, from its configuration and its files' headers."""

from typing import TYPE_CHECKING, cast

from tsllm.checkpoints.parameters import Weights
from tsllm.loading.components import StepLimits, kv_format_for
from tsllm.loading.draft import Draft
from tsllm.loading.memory import model_length
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK, kv_block_bytes
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.footprint import attention_bytes, footprint, sampler_bytes
from tsllm.settings import Settings

if TYPE_CHECKING:
    from tsllm.runners.hf.modeling.parameters import HfWeights

PROCESS_BYTES = 600_000_000  # a worker's interpreter and libraries
_ASSUMED_THREADS = 64  # a constant, so that a build's bytes do not depend on the host that makes it


def estimate_footprint(weights: Weights, settings: Settings, draft: Draft | None = None) -> Footprint:
    """The native runner's own figures. For transformers' modules, every layer counts as full attention."""
    threads, kv_format = settings.num_threads or _ASSUMED_THREADS, kv_format_for(settings, weights)
    if isinstance(weights, DescribedWeights):
        limits = StepLimits.for_model(weights, settings, threads)
        size = footprint(weights, kv_format, limits.on_threads(threads))
        return draft.added_to(size, settings, threads) if draft else size
    weights = cast("HfWeights", weights)
    layers, kv_heads, head_dim = weights.architecture.kv_shape
    block = kv_block_bytes(layers, kv_heads, head_dim, kv_format) if weights.task == "generate" else 1
    working = hf_working_bytes(weights, StepLimits.for_model(weights, settings, threads), threads)
    return Footprint(weights.nbytes, working, block, KV_BLOCK, weights.max_positions)


def hf_working_bytes(weights: "HfWeights", limits: StepLimits, threads: int) -> int:
    """A step on transformers' modules, with the native attention and sampler."""
    step = limits.on_threads(threads)
    if weights.task != "generate":
        return weights.working_bytes(step.tokens, 0)
    native = attention_bytes(1, weights.architecture.kv_shape[2], threads) + sampler_bytes(weights.vocab_size, step)
    return weights.working_bytes(limits.tokens, limits.logits) + native


def worker_bytes(size: Footprint, tokens: int) -> int:
    """A worker with one request of this many tokens."""
    return PROCESS_BYTES + size.weight_bytes + size.working_bytes + size.cache_bytes(tokens)


def full_length_bytes(size: Footprint, settings: Settings) -> int:
    """A worker with one request of the greatest length."""
    return worker_bytes(size, model_length(settings, size.max_positions))
