"""Which runner a model's files and the settings call for, decided before any weights are read."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.checkpoints.labels import count_labels
from tsllm.checkpoints.quantized.schemes import published_scheme
from tsllm.checkpoints.tasks import head_of, task_of
from tsllm.errors import ModelError, SettingsError, UnsuitedError
from tsllm.models.registry import describe, unimplemented_option
from tsllm.native.abi import NativeError, library
from tsllm.settings import DESCRIBED_RUNNERS, Settings

if TYPE_CHECKING:
    from tsllm.runners.hf.modeling.architecture import Architecture


def why_not_native(checkpoint: Checkpoint, settings: Settings, *, on_gpu: bool = False) -> str | None:
    """The reason to run transformers' modules rather than a description, if there is one."""
    reason = _obstacle(checkpoint, settings, on_gpu)
    if reason and settings.runner in DESCRIBED_RUNNERS:
        raise SettingsError(f"runner is {settings.runner}, but {reason}. Leave runner at auto.")
    return reason


def _obstacle(checkpoint: Checkpoint, settings: Settings, on_gpu: bool) -> str | None:
    try:
        description = describe(
            checkpoint.config, trust_remote_code=settings.trust_remote_code, task=head_of(checkpoint, settings)
        )
        if not on_gpu:
            library()
    except UnsuitedError as error:
        return str(error)
    except NativeError:
        return "the native library does not load on this host"
    if settings.runner not in ("auto", *DESCRIBED_RUNNERS):
        return f"the runner setting is {settings.runner}"
    if any(rope.switches for rope in description.ropes) and (settings.max_model_len or 0) > description.max_positions:
        return f"LongRoPE gives sequences of over {description.max_positions} tokens other frequencies"
    if not on_gpu:
        return "the model is divided among ranks, on a CPU" if settings.tensor_parallel_size > 1 else None
    if settings.runner == "reference":
        return "the device is a GPU"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def as_built(settings: Settings) -> Settings:
    """A build cannot see the GPUs, on which the native runner divides a model. The settings may promise them."""
    is_for_gpus = settings.device.startswith("cuda") or (settings.runner == "native" and settings.device == "auto")
    return replace(settings, tensor_parallel_size=1) if is_for_gpus else settings


def fetch_checkpoint(
    model: str | Path, settings: Settings, revision: str | None = None, *, download_weights: bool = True
) -> Checkpoint:
    """What config.json shows cannot be run is refused before any weights are downloaded."""

    def vet(checkpoint: Checkpoint) -> None:
        published_scheme(checkpoint.config)
        option = unimplemented_option(checkpoint.config)
        if option and settings.runner == "auto" and not _runs_own_code(checkpoint, settings):
            raise ModelError(
                f"config.json has {option}, which changes the model in its publisher's code or in vLLM. Neither tsllm "
                "nor transformers implements it. To ignore it, as transformers does, set runner=native."
            )
        if not Path(model).expanduser().exists() and why_not_native(checkpoint, as_built(settings)):
            hf_architecture(checkpoint, settings, "float32")

    takes_images = settings.limit_mm_per_prompt and settings.task in ("auto", "generate")
    return find_checkpoint(
        model,
        vet,
        revision=revision,
        code=settings.trust_remote_code,
        download_weights=download_weights,
        mmproj=(settings.mmproj or "auto") if takes_images else None,
    )


def _runs_own_code(checkpoint: Checkpoint, settings: Settings) -> bool:
    code = checkpoint.config.get("auto_map")
    return settings.trust_remote_code and isinstance(code, dict) and "AutoModelForCausalLM" in code


def checked_task(checkpoint: Checkpoint, settings: Settings) -> str:
    """The transformer's head, in the words of `head_of`."""
    task, head = task_of(checkpoint, settings), head_of(checkpoint, settings)
    if (task, head) == ("rerank", "classify") and (count := count_labels(checkpoint.config)) != 1:
        raise ModelError(f"A reranker has one label, and this model has {count}. Its task is classify.")
    if task != "generate" and (settings.demands_speculation or settings.tensor_parallel_size > 1):
        raise SettingsError(f"This model's task is {task}, to which speculation and tensor_parallel_size do not apply.")
    return head


def hf_architecture(checkpoint: Checkpoint, settings: Settings, dtype: str) -> "Architecture":
    from tsllm.runners.hf.modeling.architecture import Architecture  # torch and transformers take seconds to import

    return Architecture(
        checkpoint, trust_remote_code=settings.trust_remote_code, dtype=dtype, task=checked_task(checkpoint, settings)
    )
