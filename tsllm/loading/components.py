"""What loading yields for any runner, and the sizes of a step."""

import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from tsllm.checkpoints.parameters import Weights
from tsllm.errors import SettingsError
from tsllm.loading.memory import MemoryPlan, model_length
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import Runner
from tsllm.runners.cpu.footprint import StepSize
from tsllm.sampling.base import Sampler
from tsllm.settings import Settings
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)

# Tokens in a step: enough for nearly full speed while streams are running, and more while none is.
_TOKENS_PER_THREAD = 72
_MOST_TOKENS = 576
_WITHOUT_STREAMS = 4
_FOR_EXPERTS = 2  # each expert meets only its share of a step's tokens, and its weights are read all the same
_GPU_TOKENS = 2048
_LEAST_LOGIT_ROWS = 64
_MOST_INTEGER_HEAD = 1024  # as in csrc/weights/layout.h


@dataclass(frozen=True)
class StepLimits:
    """The most that one step may hold."""

    sequences: int
    tokens: int
    tokens_beside_streams: int
    logits: int
    overshoot: int = 0  # further tokens, by which a step may finish a run that must not be parted

    @classmethod
    def of(cls, settings: Settings, threads: int | None, *, has_experts: bool = False) -> "StepLimits":
        """The limits for these settings. `threads` is None on a GPU."""
        usual = min(_TOKENS_PER_THREAD * threads, _MOST_TOKENS) if threads else _GPU_TOKENS
        if threads and has_experts:
            usual = min(_FOR_EXPERTS * usual, _MOST_TOKENS)
        usual = max(2 * settings.max_num_seqs, usual)
        tokens = settings.max_num_batched_tokens or _WITHOUT_STREAMS * usual
        logits = min(tokens, max(settings.max_num_seqs, _LEAST_LOGIT_ROWS))
        return cls(settings.max_num_seqs, tokens, settings.max_num_batched_tokens or usual, logits)

    @classmethod
    def for_model(cls, weights: Weights, settings: Settings, threads: int | None) -> "StepLimits":
        description = weights.description if isinstance(weights, DescribedWeights) else None
        limits = cls.of(settings, threads, has_experts=bool(description and description.has_experts))
        pools, length = weights.task != "generate", model_length(settings, weights.max_positions)
        overshoot = min(description.longest_run, length) if description else length * pools
        if pools:  # nothing streams, and any token's hidden state may be wanted
            return replace(
                limits, tokens_beside_streams=limits.tokens, logits=limits.tokens + overshoot, overshoot=overshoot
            )
        return replace(limits, overshoot=overshoot)

    def on_threads(self, threads: int) -> StepSize:
        return StepSize(self.tokens + self.overshoot, self.logits, self.sequences, threads)


@dataclass(frozen=True)
class Components:
    """A runner, and what the engine must know to drive it."""

    name: str  # of the runner
    detail: str  # for the log
    runner: Runner
    sampler: Sampler
    plan: MemoryPlan
    limits: StepLimits
    follow: Callable[[], NoReturn] | None = None  # on a rank other than 0: runs the steps that rank 0 sends
    window: int = 0  # of the sliding layers, where they have a cache group of their own
    draft: "Components | None" = None
    queues_steps: bool = False  # the runner and the sampler can each start a step without waiting for it


def kv_format_for(settings: Settings, weights: Weights) -> str:
    """The KV cache's format on the CPU. With float32 weights and inputs, nothing is rounded.

    Only the native runner has caches of integers. On x86, those of 16 bits take half the instructions of floats.
    """
    wanted = settings.kv_cache_dtype
    if wanted == "auto" and not weights.is_rounded:
        return "float32"
    has_integers = isinstance(weights, DescribedWeights) and all(
        block.head_dim <= _MOST_INTEGER_HEAD for block in weights.description.attentions
    )
    if wanted == "auto":
        return "int16" if has_integers and platform.machine() == "x86_64" else "float16"
    if wanted.startswith("int") and not has_integers:
        raise SettingsError(f"kv_cache_dtype is {wanted}, which only the native runner has, for heads of up to 1024.")
    return wanted


def check_gpu_kv_dtype(settings: Settings, dtype: str) -> None:
    """A GPU caches keys and values as it computes them, in `dtype`. No other format could hold them more exactly."""
    wanted = settings.kv_cache_dtype
    if wanted == "float32" != dtype:
        raise SettingsError(
            f"kv_cache_dtype is float32, but a GPU computes and caches keys and values in dtype, which is {dtype}. "
            "Set dtype=float32, or kv_cache_dtype=auto."
        )
    if wanted not in ("auto", dtype):
        fall_back(logger, f"Falling back from kv_cache_dtype={wanted} to {dtype}, the only KV cache on this GPU.")
