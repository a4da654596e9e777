"""A transformers model with its weights in place, ready to be called."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from tsllm.checkpoints.bridge import to_torch
from tsllm.checkpoints.parameters import Slot
from tsllm.errors import UnsuitedError
from tsllm.native.runtime import Runtime
from tsllm.runners.hf.modeling.architecture import Architecture
from tsllm.runners.hf.modeling.packed_weights import AnyPackedWeights, NativePackedWeights, TorchPackedWeights
from tsllm.runners.hf.modeling.shortcuts import is_experts, shortcut_for
from tsllm.runners.hf.modeling.stand_in import PackedParameter, StandIn
from tsllm.scheduling.sequence import Span


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # of activations
    threads: int
    runtime: Runtime | None  # None where the native library does not load

    @property
    def is_native(self) -> bool:
        return self.runtime is not None and self.device.type == "cpu" and self.dtype == torch.float32

    @property
    def is_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    def bytes_for(self, slot: Slot) -> int:
        if slot.weight.quantization or (slot.layout and self.is_native):
            return sum(kind.nbytes for kind in slot.weight.types.values())
        return int(math.prod(slot.shape) * self.dtype.itemsize)


@contextlib.contextmanager
def failure_as_unsuited() -> Iterator[None]:
    """A guard for calling a model's code with inputs that it may not have been written for."""
    try:
        yield
    except UnsuitedError:
        raise
    except Exception as error:
        raise UnsuitedError(f"it fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}") from error


class Decoder:
    """It starts as transformers' eager model, against which each later optimization is checked."""

    def __init__(self, architecture: Architecture, slots: list[Slot], placement: Placement) -> None:
        self.architecture, self.placement = architecture, placement
        self.model, self.device, self.vocab_size = architecture.model, placement.device, architecture.vocab_size
        self.is_quantized = any(slot.weight.quantization for slot in slots)
        self.layouts = {name: slot.layout for slot in slots if slot.layout for name in slot.names}  # on this rank
        self._thread_limit = placement.threads
        self.spans: list[Span] = []  # what the next forward holds, for hooks
        self.packed_parameters: list[PackedParameter] = []
        self._keeps_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        with torch.inference_mode():
            for slot in slots:
                self._fill(slot)
            for module in self.model.modules():
                module._buffers.update(
                    {name: b.to(self.device) for name, b in module._buffers.items() if b is not None}
                )

    def __call__(self, ids: torch.Tensor, keep: torch.Tensor, **options: Any) -> tuple[torch.Tensor, Any]:
        """The logits of some of one row's tokens, and the model's whole output. Call it while `running`."""
        if self._keeps_logits:
            options["logits_to_keep"] = keep
        output = self.model(input_ids=ids[None], return_dict=True, **options)
        logits = output.logits[0] if self._keeps_logits else output.logits[0, keep]
        return logits[:, : self.vocab_size], output

    def limit_threads(self, count: int) -> None:
        """Any thread may call it. torch follows from the next forward on."""
        self._thread_limit = count
        if runtime := self.placement.runtime:
            runtime.limit_threads(count)

    @contextlib.contextmanager
    def running(self, *, torch_threads: int | None = None) -> Iterator[None]:
        """With the native kernels, torch gets one thread by default, since more would spin on the kernels' cores."""
        before = torch.get_num_threads()
        wanted = torch_threads or (1 if self.placement.is_native else self.placement.threads)
        torch.set_num_threads(min(wanted, self._thread_limit))
        try:
            with torch.inference_mode(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                yield
        finally:
            torch.set_num_threads(before)

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        """Run without the noise of rounded activations, in which a comparison could miss a fault."""
        packed_weights = [
            each.packed for each in self.packed_parameters if isinstance(each.packed, NativePackedWeights)
        ]
        for packed in packed_weights:
            packed.precise = True
        try:
            yield
        finally:
            for packed in packed_weights:
                packed.precise = False

    def use_attention(self, name: str) -> None:
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = name

    def use_shortcuts(self, wanted: bool) -> None:
        with self.running():
            for module in self.model.modules():
                vars(module).pop("forward", None)
                if wanted and (forward := shortcut_for(module)):
                    module.forward = forward
                elif is_experts(module):
                    module.config._experts_implementation = "grouped_mm" if wanted else "eager"

    def _fill(self, slot: Slot) -> None:
        value: torch.Tensor
        if packed := self._packed(slot):
            self.packed_parameters.append(parameter := PackedParameter(packed))
            value = StandIn(parameter, 0 if len(slot.shape) == 2 else None, packed.layout.flipped)
        else:
            value = to_torch(slot.weight.tensor).to(self.device, self._dtype(slot.names[0]))
        for name in slot.names:
            owner, _, own = name.rpartition(".")
            module = self.model.get_submodule(owner)
            (module._parameters if own in module._parameters else module._buffers)[own] = value

    def _packed(self, slot: Slot) -> AnyPackedWeights | None:
        runtime = self.placement.runtime
        if slot.layout and runtime and self.placement.is_native:
            return NativePackedWeights(slot.matrices, slot.layout, runtime)
        if slot.layout and slot.weight.quantization:
            return TorchPackedWeights(slot.matrices, slot.layout, runtime, self.device, self._dtype(slot.names[0]))
        return None

    def _dtype(self, name: str) -> torch.dtype:
        """Some modules stay in float32 whatever the rest is in."""
        for pattern, dtype in self.model._get_dtype_plan(self.placement.dtype).items():
            if re.search(pattern.replace("*", ".*"), name):
                return dtype
        return self.model.get_parameter_or_buffer(name).dtype
