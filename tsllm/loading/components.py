"""What loading yields for any runner, and the sizes of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tsllm.loading.memory import MemoryPlan
from tsllm.runners.base import Runner
from tsllm.sampling.base import Sampler
from tsllm.settings import Settings

# Tokens in a step: enough for nearly full speed while streams are running, and more while none is.
_TOKENS_PER_THREAD = 72
_MOST_TOKENS = 576
_WITHOUT_STREAMS = 4
_GPU_TOKENS = 2048
_LEAST_LOGIT_ROWS = 64


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int
    tokens_beside_streams: int
    logits: int

    @classmethod
    def of(cls, settings: Settings, threads: int | None) -> "StepLimits":
        """`threads` is None on a GPU."""
        usual = min(_TOKENS_PER_THREAD * threads, _MOST_TOKENS) if threads else _GPU_TOKENS
        usual = max(2 * settings.max_num_seqs, usual)
        tokens = settings.max_num_batched_tokens or _WITHOUT_STREAMS * usual
        logits = min(tokens, max(settings.max_num_seqs, _LEAST_LOGIT_ROWS))
        return cls(settings.max_num_seqs, tokens, settings.max_num_batched_tokens or usual, logits)


@dataclass(frozen=True)
class Components:
    name: str  # of the runner
    detail: str  # for the log
    runner: Runner
    sampler: Sampler
    plan: MemoryPlan
    limits: StepLimits
    follow: Callable[[], NoReturn] | None = None  # on a rank other than 0: runs the steps that rank 0 sends


def kv_format_for(settings: Settings, quantization: str | None) -> str:
    """On the CPU. Unquantized means that nothing is rounded."""
    if settings.kv_cache_dtype != "auto":
        return settings.kv_cache_dtype
    return "float16" if quantization else "float32"
