"""Faster forwards for two kinds of module that most models share. The check at load covers them too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tsllm.runners.hf.modeling.stand_in import StandIn

Forward = Callable[..., torch.Tensor]


def shortcut_for(module: Any) -> Forward | None:
    if type(module).__name__.endswith("RMSNorm"):
        return _fused_norm(module)
    if is_experts(module) and isinstance(module.down_proj, StandIn):
        return functools.partial(_grouped_experts, module)
    return None


def is_experts(module: Any) -> bool:
    """Whether it follows transformers' interface for a layer's experts."""
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate")


def _fused_norm(module: Any) -> Forward | None:
    """One operation in place of eight, if the module proves to be a plain RMS norm times w or 1 + w."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, torch.Tensor) or weight.ndim != 1 or not isinstance(eps, float):
        return None
    own, size = type(module).forward, len(weight)
    # The second row is small enough for eps to matter.
    trial = torch.stack([torch.linspace(-1, 3, size) * scale for scale in (1, eps**0.5)]).to(weight)
    try:
        expected = own(module, trial)
    except (TypeError, RuntimeError):
        return None
    close = 4 * torch.finfo(weight.dtype).eps

    def fused(scale: torch.Tensor, x: torch.Tensor, *more: Any, **options: Any) -> torch.Tensor:
        if more or options or x.dtype != scale.dtype or x.shape[-1] != size:
            return own(module, x, *more, **options)
        return F.rms_norm(x, (size,), scale, eps)

    # In sixteen bits, 1 + w would lose much of w.
    for scale in (weight, weight + 1) if weight.dtype == torch.float32 else (weight,):
        if torch.is_tensor(expected) and torch.allclose(
            fused(scale, trial), expected.to(weight), rtol=close, atol=close
        ):
            return functools.partial(fused, scale)
    return None


def _grouped_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Sorts the tokens by expert, so that each projection is one call for all the experts."""
    chosen = top_k_weights.flatten().nonzero().squeeze(1)
    experts, order = top_k_index.flatten()[chosen].sort(stable=True)
    chosen = chosen[order]
    tokens, counts = chosen // top_k_index.shape[-1], experts.bincount()

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        out = getattr(module, name).parameter.packed.multiply_groups(x, counts)
        return out.add_(getattr(module, f"{name}_bias")[experts]) if module.has_bias else out

    x = hidden_states[tokens]
    x = module._apply_gate(project(x, "gate_up_proj")) if module.has_gate else module.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, experts)
    weighted = (x * top_k_weights.flatten()[chosen, None]).to(hidden_states.dtype)
    return torch.zeros_like(hidden_states).index_add_(0, tokens, weighted)
