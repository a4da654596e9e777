"""Divides a model among ranks, by the plan that transformers gives for it."""

import functools
import math
import re
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from tsllm.checkpoints.parameters import Slot
from tsllm.checkpoints.quantization import BLOCK
from tsllm.errors import SettingsError
from tsllm.runners.hf.modeling.architecture import Architecture
from tsllm.runners.hf.modeling.shortcuts import is_experts

_BY_OUTPUT = ("colwise", "colwise_gather_output")
_BY_INPUT = ("rowwise", "rowwise_split_input")
# These leave their inputs and outputs whole, so a rank may hold the whole module instead.
_OPTIONAL = ("colwise_gather_output", "rowwise_split_input")
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise", "embedding_colwise")


def shard(architecture: Architecture, slots: list[Slot], rank: int, ranks: int) -> list[Slot]:
    """Returns this rank's part of each slot, and hooks the exchanges between ranks into the model."""
    model = architecture.model
    plan = {re.compile(re.escape(key).replace(r"\*", r"\d+")): style for key, style in (model.tp_plan or {}).items()}

    def style_of(name: str) -> str | None:
        return next((style for pattern, style in plan.items() if pattern.fullmatch(name)), None)

    kv_heads = getattr(architecture.text_config, "num_key_value_heads", None)
    parts = {slot.names[0]: slot for slot in slots}
    for name, module in model.named_modules():
        own = {key: f"{name}.{key}" for key in module._parameters if f"{name}.{key}" in parts}
        style, weight = style_of(name), parts.get(own.get("weight", ""))
        if is_experts(module):
            for key in [
                key for key in parts if key.startswith(f"{name}.") and parts[key].shape[0] == module.num_experts
            ]:
                parts[key] = _part(parts[key], 0, rank, ranks)
            _divide_experts(module, rank, ranks)
        elif style is None or style in _WHOLE:  # a plan may also name a parameter, such as the heads' sinks
            parts |= {
                key: _part(parts[key], 0, rank, ranks)
                for key in own.values()
                if style_of(key) in _BY_OUTPUT + _BY_INPUT
            }
        elif style in _OPTIONAL and not (
            weight and len(weight.names) == 1 and _divides(weight, style in _BY_INPUT, ranks)
        ):
            continue
        elif style not in _BY_OUTPUT + _BY_INPUT or not weight or not weight.layout or weight.layout.flipped:
            raise _cannot(ranks, f"the plan for {name} is {style}, which tsllm does not implement")
        elif style == "colwise" and name.endswith("k_proj") and isinstance(kv_heads, int) and kv_heads % ranks:
            raise _cannot(ranks, f"the model has {kv_heads} KV heads")
        else:
            parts[own["weight"]] = _part(weight, int(style in _BY_INPUT), rank, ranks)
            if "bias" in own and style in _BY_OUTPUT:
                parts[own["bias"]] = _part(parts[own["bias"]], 0, rank, ranks)
            elif "bias" in own and rank:  # the sum must have it once
                del parts[own["bias"]]
                module.bias = None
            _hook(module, style, rank, ranks)
    if all(slot is parts.get(slot.names[0]) for slot in slots):
        raise _cannot(ranks, f"transformers has no sharding plan for {architecture.name}")
    return list(parts.values())


def _cannot(ranks: int, reason: str) -> SettingsError:
    return SettingsError(f"This model cannot be divided among tensor_parallel_size={ranks} ranks: {reason}.")


def _divides(slot: Slot, axis: int, ranks: int) -> bool:
    return slot.shape[axis] % (ranks * (BLOCK if axis and slot.weight.quantization else 1)) == 0


def _part(slot: Slot, axis: int, rank: int, ranks: int) -> Slot:
    if not _divides(slot, axis, ranks):
        blocks = f", and is quantized in blocks of {BLOCK}" if axis and slot.weight.quantization else ""
        raise _cannot(ranks, f"{slot.names[0]} has the shape {list(slot.shape)}{blocks}")
    size, weight, layout = slot.shape[axis] // ranks, slot.weight, slot.layout
    if axis and weight.quantization:
        weight = weight.in_groups_of(math.gcd(weight.group, size // BLOCK))
    tensor, scales = (
        whole and whole.part(axis, rank * whole.shape[axis] // ranks, whole.shape[axis] // ranks)
        for whole in (weight.tensor, weight.scales)
    )
    assert tensor
    if layout:
        field = "inputs" if axis else "count" if len(slot.shape) == 3 else "outputs"
        layout = replace(layout, **{field: size})  # type: ignore[arg-type]
    shape = (*slot.shape[:axis], size, *slot.shape[axis + 1 :])
    return Slot(slot.names, shape, layout, replace(weight, tensor=tensor, scales=scales))


def _hook(module: Any, style: str, rank: int, ranks: int) -> None:
    if style == "rowwise_split_input":
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(ranks, -1)[rank])
    if style in _BY_INPUT:
        module.register_forward_hook(_summed)
    elif style == "colwise_gather_output":
        module.register_forward_hook(functools.partial(_gathered, ranks))


def _divide_experts(module: Any, rank: int, ranks: int) -> None:
    """Each rank holds some of the experts whole, and gives no weight to the others."""
    count = module.num_experts = module.num_experts // ranks

    def own_choices(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        hidden, index, weights = *args, *kwargs.values()
        return (hidden, index % count, weights * (index // count == rank)), {}

    module.register_forward_pre_hook(own_choices, with_kwargs=True)
    module.register_forward_hook(_summed)


def _summed(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    output = output.contiguous()
    dist.all_reduce(output)
    return output


def _gathered(ranks: int, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(output) for _ in range(ranks)]
    dist.all_gather(parts, output.contiguous())
    return torch.cat(parts, -1)
