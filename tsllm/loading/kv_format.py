"""The format of the KV cache, from the setting kv_cache_dtype and what the runner has."""

import logging
import platform

from tsllm.checkpoints.parameters import Weights
from tsllm.errors import SettingsError
from tsllm.models.weights import DescribedWeights
from tsllm.settings import Settings
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)

_MOST_INTEGER_HEAD = 1024  # as in csrc/weights/layout.h


def cpu_kv_format(settings: Settings, weights: Weights, *, has_integers: bool) -> str:
    """With float32 weights and inputs, nothing is rounded. On x86, int16 takes half the instructions of floats."""
    wanted = settings.kv_cache_dtype
    if wanted == "auto" and not weights.is_rounded:
        return "float32"
    if wanted == "auto":
        return "int16" if has_integers and platform.machine() == "x86_64" else "float16"
    if wanted.startswith("int") and not has_integers:
        raise SettingsError(f"kv_cache_dtype is {wanted}, which only the native runner has, for heads of up to 1024.")
    return wanted


def described_kv_format(settings: Settings, weights: DescribedWeights) -> str:
    has_integers = all(block.head_dim <= _MOST_INTEGER_HEAD for block in weights.description.attentions)
    return cpu_kv_format(settings, weights, has_integers=has_integers)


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
