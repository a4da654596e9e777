"""The runner that a model will get, and its memory in each weight format, from config.json alone.

The sizes come from the code that a build runs, on a checkpoint whose tensors are blanks of the right shapes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor
from tsllm.checkpoints.parameters import CONVERTED, Parameter
from tsllm.checkpoints.quantized.scheme_options import scheme_options
from tsllm.checkpoints.tasks import head_of, task_of
from tsllm.loading.additions import Additions
from tsllm.loading.backends.base import Backend
from tsllm.loading.backends.opening import open_for_build, open_on_modules
from tsllm.loading.estimate import full_length_bytes
from tsllm.loading.memory import model_length
from tsllm.loading.selection import as_built, hf_architecture, why_not_native
from tsllm.loading.token_head import as_if_cut
from tsllm.models.registry import describe
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.utils.findings import Finding
from tsllm.utils.sizes import format_size

_COSTS = {
    "packed": "It is slower, and has no prediction head or draft model.",
    "sequential": "It is much slower, and has no batching, no prefix cache and no speculative decoding.",
    "padded": "It is slower.",
}
_FOUR_BITS = ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8")


@dataclass(frozen=True)
class Forecast:
    task: str
    runner: str
    reason: str | None  # why it is not the native one
    footprints: Mapping[str, Footprint]  # of the text model on a CPU, by weight format
    format: str  # the one of those that the checkpoint and the settings come nearest to
    settings: Settings

    def findings(self) -> list[Finding]:
        return [self.runner_finding(), Finding("weights", "ok", self._memory_text())]

    def runner_finding(self) -> Finding:
        if not self.reason:
            return Finding("runner", "ok", f"The {self.runner} runner will run this model.")
        message = f"The {self.runner} runner will run this model, because {self.reason}."
        if self.settings.runner != "auto":
            return Finding("runner", "ok", message)
        fix = "For the native runner, choose a model of a family that docs/models.md lists."
        return Finding("runner", "warning", f"{message} {_COSTS[self.runner]}", fix)

    def memory(self) -> dict[str, dict[str, int]]:
        """For each format, the bytes of the weights, and of a whole worker with one request of the greatest length."""
        return {
            name: {"weight_bytes": size.weight_bytes, "worker_bytes": full_length_bytes(size, self.settings)}
            for name, size in self.footprints.items()
        }

    def _memory_text(self) -> str:
        memory, length = self.memory(), model_length(self.settings, self.footprints[self.format].max_positions)
        weights, workers = (
            ", ".join(f"{format_size(sizes[key])} in {name}" for name, sizes in memory.items())
            for key in ("weight_bytes", "worker_bytes")
        )
        return f"The weights take about {weights}. A worker with one request of {length} tokens takes {workers}."


def forecast(checkpoint: Checkpoint, settings: Settings, *, on_gpu: bool = False, with_memory: bool = True) -> Forecast:
    """Raises for a configuration that no runner takes. The check at load may still choose a slower runner."""
    checkpoint = as_if_cut(checkpoint, settings)
    reason = why_not_native(checkpoint, settings if on_gpu else as_built(settings), on_gpu=on_gpu)
    dtype = _float_type(checkpoint.config)
    if reason:
        runner, reason, opened = _on_modules(checkpoint, settings, reason, dtype)
    else:
        runner, opened = "reference" if settings.runner == "reference" else "native", _described(checkpoint, settings)
    formats = {FLOAT_FORMATS[dtype]: None, "int8": "int8", "int4": "int4"}
    footprints = {name: opened(each).estimate(Additions()) for name, each in formats.items() if with_memory}
    chosen = _published_format(checkpoint) or settings.quantization or FLOAT_FORMATS[dtype]
    return Forecast(task_of(checkpoint, settings), runner, reason, footprints, chosen, settings)


Opener = Callable[[str | None], Backend]  # from a quantization


def _described(checkpoint: Checkpoint, settings: Settings) -> Opener:
    description = describe(checkpoint.config, task=head_of(checkpoint, settings))
    shapes = {tie[0].name: tie[0] for tie in description.ties()}
    blank = _Blank(checkpoint, shapes, _float_type(checkpoint.config))
    alone = replace(settings, tensor_parallel_size=1)
    return lambda quantization: open_for_build(blank, replace(alone, quantization=quantization))


def _on_modules(checkpoint: Checkpoint, settings: Settings, reason: str, dtype: str) -> tuple[str, str, Opener]:
    from tsllm.runners.hf.choice import expected_runner  # torch takes seconds to import

    architecture = hf_architecture(checkpoint, settings, "float32")
    runner, further = expected_runner(architecture, settings)
    distinct = {id(each): (name, each) for name, each in architecture.model.state_dict(keep_vars=True).items()}
    shapes = {
        name: Parameter(name, tuple(each.shape), floats_only=each.is_floating_point())
        for name, each in distinct.values()
    }
    blank = _Blank(checkpoint, shapes, dtype)

    def opened(quantization: str | None) -> Backend:
        return open_on_modules(blank, replace(settings, quantization=quantization), architecture)

    return runner, f"{reason}, and {further}" if further else reason, opened


class _Blank(Checkpoint):
    """A checkpoint's small files, with unquantized tensors of zeros that take no memory."""

    def __init__(self, checkpoint: Checkpoint, parameters: Mapping[str, Parameter], dtype: str) -> None:
        self.folder, self.has_final_tokenizer = checkpoint.folder, checkpoint.has_final_tokenizer
        self.config = _unquantized(checkpoint.config) | {CONVERTED: True}
        self.tensors = {name: _zeros(dtype if each.floats_only else "I64", each) for name, each in parameters.items()}


def _zeros(dtype: str, parameter: Parameter) -> Tensor:
    zero, shape = np.zeros((), {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}[dtype]), parameter.shape
    return Tensor(dtype, shape, lambda start, stop: np.broadcast_to(zero, (stop - start, *shape[1:])))


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "quantization")}
    return kept | ({"text_config": _unquantized(text)} if isinstance(text := kept.get("text_config"), dict) else {})


def _float_type(config: Mapping[str, Any]) -> str:
    """As safetensors names it. Where config.json is silent, that is nearly always bfloat16."""
    sections = [config, *([text] if isinstance(text := config.get("text_config"), dict) else [])]
    stated = next(filter(None, (each.get(key) for each in sections for key in ("dtype", "torch_dtype"))), None)
    return next((name for name, format_name in FLOAT_FORMATS.items() if format_name == stated), "BF16")


def _published_format(checkpoint: Checkpoint) -> str | None:
    """Weights that are quantized already stay near four bits, or become int8."""
    if not isinstance(options := scheme_options(checkpoint.config), dict) or not options:
        return None
    groups = [group.get("weights") or {} for group in (options.get("config_groups") or {}).values()]
    bits = [options.get("bits"), options.get("w_bit")]
    bits += [each.get("num_bits") for each in groups if each.get("type") == "int" or each.get("group_size") == 32]
    names = [str(options.get(key)).lower() for key in ("quant_method", "quant_algo", "format")]
    is_narrow = (
        any(each in (2, 3, 4) for each in bits) and not options.get("desc_act") and options.get("mode") != "nvfp4"
    )
    return "int4" if is_narrow or options.get("load_in_4bit") or {*names} & {"int4", *_FOUR_BITS} else "int8"
