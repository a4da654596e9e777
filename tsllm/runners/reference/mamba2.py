"""Mamba-2's recurrence, a token at a time."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F

from tsllm.models.blocks import Mamba2
from tsllm.runners.reference.tensors import Tensors
from tsllm.scheduling.sequence import Span


def mamba2(
    block: Mamba2,
    tensors: Tensors,
    x: torch.Tensor,
    filtered: torch.Tensor,
    spans: Iterable[tuple[Span, torch.Tensor]],
    states: dict[int, torch.Tensor],
) -> torch.Tensor:
    """`filtered` is xbc(x) after the filter. Each span comes with the numbers of its rows. `states` are by slot."""
    values, *shared = F.silu(filtered).split([block.channels, *[block.groups * block.state_dim] * 2], 1)
    values = values.unflatten(1, (block.heads, -1))
    b, c = (each.unflatten(1, (block.groups, -1)).repeat_interleave(block.heads // block.groups, 1) for each in shared)
    steps = F.softplus(tensors.linear(block.step, x) + tensors.vector(block.step_bias))
    steps = steps.clamp(block.min_step, block.max_step)[..., None]
    decays = torch.exp(-tensors.vector(block.log_rate).exp()[:, None] * steps)

    out = values * tensors.vector(block.skip)[:, None]
    for span, rows in spans:
        state = states[span.state] if span.state >= 0 else x.new_zeros(block.heads, block.head_dim, block.state_dim)
        states.update({slot: state for count, slot in span.stores if count == 0})
        for done, row in enumerate(rows.tolist(), 1):
            state = state * decays[row, ..., None] + torch.einsum("hd,hn->hdn", values[row] * steps[row], b[row])
            out[row] += torch.einsum("hdn,hn->hd", state, c[row])
            states.update({slot: state for count, slot in span.stores if count == done})

    groups = (out.flatten(1) * F.silu(tensors.linear(block.gate, x))).unflatten(1, (block.groups, -1))
    normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + block.out_norm.eps)
    return tensors.linear(block.out, normed.flatten(1) * tensors.vector(block.out_norm.weight))
