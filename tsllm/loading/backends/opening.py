"""Chooses the backend for a checkpoint, and opens its weights. torch is imported only for a backend that needs it."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.pooling.config import length_limit
from tsllm.checkpoints.tasks import task_of
from tsllm.loading.backends.base import Backend
from tsllm.loading.backends.cpu import CpuBackend
from tsllm.loading.cpu_dtype import multiplies_in_bfloat16
from tsllm.loading.prediction_head import with_prediction_head
from tsllm.loading.selection import as_built, checked_task, hf_architecture, why_not_native
from tsllm.loading.token_head import cut_lm_head
from tsllm.models.registry import unimplemented_option
from tsllm.models.weights import DescribedWeights
from tsllm.platform.devices import Gpu, find_gpu
from tsllm.settings import Settings
from tsllm.utils.fallbacks import fall_back

if TYPE_CHECKING:
    from tsllm.runners.hf.modeling.architecture import Architecture

logger = logging.getLogger(__name__)


def open_for_serving(checkpoint: Checkpoint, settings: Settings, gpu: Gpu | None, why_not: str | None) -> Backend:
    """`why_not` is the reason not to take the native runner."""
    if not gpu and (settings.dtype == "float16" or (settings.dtype == "bfloat16" and why_not)):
        logger.warning("dtype is %s, which this runner has only on a GPU: it computes in float32", settings.dtype)
    if not settings.trust_remote_code and (option := unimplemented_option(checkpoint.config)):
        logger.warning("config.json has %s, which is ignored, so the output may differ from the publisher's", option)
    cut_lm_head(checkpoint, settings)
    dtype = _dtype(checkpoint, settings, gpu)
    if why_not:
        if settings.runner == "auto":
            fall_back(logger, f"Not the native runner: {why_not}", logging.INFO)
        return _hf_backend(checkpoint, settings, gpu, dtype)
    in_bfloat16, keeps_fp8 = not gpu and multiplies_in_bfloat16(settings), bool(gpu and gpu.fp8)
    weights = _described_weights(checkpoint, settings, in_bfloat16=in_bfloat16, keeps_fp8=keeps_fp8, on_gpu=bool(gpu))
    if not gpu:
        return CpuBackend(checkpoint, settings, weights)
    from tsllm.loading.backends.gpu import GpuBackend

    weights.unrotate()
    return GpuBackend(checkpoint, settings, weights, gpu, dtype)


def open_for_build(
    checkpoint: Checkpoint, settings: Settings, adapter: Adapter | None = None, *, keeps_fp8: bool = False
) -> Backend:
    """The weights of either backend make an archive that every runner of that model reads."""
    cut_lm_head(checkpoint, settings)
    if why_not_native(checkpoint, as_built(settings)):
        return _hf_backend(checkpoint, settings, None, "float32", adapter)
    keeps_fp8 = settings.device.startswith("cuda") or (keeps_fp8 and settings.device == "auto")
    weights = _described_weights(checkpoint, settings, adapter, keeps_fp8=keeps_fp8)
    may_be_for_gpu = keeps_fp8 and "int8_rotated" in weights.formats and not weights.stored_quantization
    if may_be_for_gpu and (settings.device != "auto" or find_gpu("auto")):
        weights.unrotate()  # or the GPU's backend would have to round them a second time
    return CpuBackend(checkpoint, settings, weights)


def _dtype(checkpoint: Checkpoint, settings: Settings, gpu: Gpu | None) -> str:
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return gpu.dtype(settings.dtype, stored) if gpu else "float32"


def _described_weights(
    checkpoint: Checkpoint,
    settings: Settings,
    adapter: Adapter | None = None,
    *,
    in_bfloat16: bool | None = False,
    keeps_fp8: bool = False,
    on_gpu: bool = False,
) -> DescribedWeights:
    task = checked_task(checkpoint, settings)
    opened = partial(DescribedWeights, checkpoint, settings.quantization, adapter, keeps_fp8=keeps_fp8, task=task)
    weights = opened(in_bfloat16=in_bfloat16)
    if task == "generate" and not on_gpu:
        weights = with_prediction_head(weights, checkpoint, settings, opened)
    _set_task(weights, checkpoint, settings)
    return weights


def _hf_backend(
    checkpoint: Checkpoint, settings: Settings, gpu: Gpu | None, dtype: str, adapter: Adapter | None = None
) -> Backend:
    return open_on_modules(checkpoint, settings, hf_architecture(checkpoint, settings, dtype), gpu, adapter)


def open_on_modules(
    checkpoint: Checkpoint,
    settings: Settings,
    architecture: "Architecture",
    gpu: Gpu | None = None,
    adapter: Adapter | None = None,
) -> Backend:
    from tsllm.loading.backends.hf import HfBackend
    from tsllm.runners.hf.modeling.parameters import HfWeights

    weights = HfWeights(architecture, checkpoint, settings.quantization, adapter)
    _set_task(weights, checkpoint, settings)
    return HfBackend(checkpoint, settings, weights, gpu)


def _set_task(weights: Weights, checkpoint: Checkpoint, settings: Settings) -> None:
    """An embedder is often meant for fewer tokens than it has positions. max_model_len may ask for them all."""
    weights.task = task_of(checkpoint, settings)  # a reranker may pool a model that has no head
    if weights.task != "generate" and not settings.max_model_len:
        weights.max_positions = min(weights.max_positions, length_limit(checkpoint) or weights.max_positions)
