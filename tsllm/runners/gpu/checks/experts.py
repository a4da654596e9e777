"""Experts, in three parts: the router's logits, the choice that follows from them, and the result for that choice.

Rounding may settle a near tie either way, so the reference takes the GPU's logits and the GPU's choice in turn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from tsllm.models.blocks import Experts, Router
from tsllm.runners.gpu.checks.judge import ReferenceTensors, fault, judge
from tsllm.runners.gpu.checks.steps import CheckSteps, Own
from tsllm.runners.gpu.model import GpuModel, run_block
from tsllm.runners.gpu.modules import ExpertsBlock
from tsllm.runners.gpu.parts import WHOLE
from tsllm.runners.gpu.step import GpuStep
from tsllm.runners.reference import ops as reference

_TIE = 1e-4  # relative: ranks that are so near may be taken in either order


class _Routed(reference.Blocks):
    """The reference, with a choice of experts that is given."""

    def __init__(self, tensors: ReferenceTensors, chosen: torch.Tensor) -> None:
        super().__init__(tensors)
        self._chosen = chosen

    def choose(self, router: Router, ranks: torch.Tensor) -> torch.Tensor:
        return self._chosen


def experts_faults(
    model: GpuModel,
    block: Experts,
    loaded: ExpertsBlock,
    references: Sequence[ReferenceTensors],
    steps: CheckSteps,
    inputs: tuple[torch.Tensor, torch.Tensor],
) -> Iterator[str]:
    """`inputs` are the reference's rows after the branch's norm, and before it."""
    router, choices = block.router, []

    def route(own: Own, step: GpuStep) -> torch.Tensor:
        logits = loaded.router_logits(own(inputs[0]), own(inputs[1]), step)
        choices.append(_choices(loaded, logits, step))
        return logits

    routed = list(steps.results(route))
    yield from judge(
        "router", model.gpu, (reference.Blocks(each).router_logits(router, *inputs) for each in references), routed
    )
    plain, cases = reference.Blocks(references[0]), []
    for (logits, rows, where), (chosen, times) in zip(routed, choices, strict=True):
        if (times[: len(rows)] != 1).any() or times[len(rows) :].any():
            yield fault("routing", f"in {where}: a token is not listed once for each of its experts")
            return
        chosen = chosen[: len(rows)].sort().values
        if not _is_best(plain, router, logits[: len(rows)].cpu(), chosen):
            yield fault("routing", f"in {where}: a token goes to other experts than its logits say")
        cases.append(torch.column_stack([rows, chosen]))

    # A row is computed once for each choice that some step made for it.
    distinct, places = torch.cat(cases).unique(dim=0, return_inverse=True)
    rows, expected = distinct[:, 0], []
    for each in references:
        adapters, each.row_adapters = each.row_adapters, each.row_adapters[rows]
        x, stream = (whole[rows] for whole in inputs)
        expected.append(_Routed(each, distinct[:, 1:]).run(block, x, stream, reference.ReferenceStep([], rows, x)))
        each.row_adapters = adapters
    results = steps.results(lambda own, step: run_block(loaded, own(inputs[0]), own(inputs[1]), step))
    own_places = places.split([len(each) for each in cases])
    yield from judge(
        "Experts",
        model.gpu,
        expected,
        (each._replace(rows=own) for each, own in zip(results, own_places, strict=True)),
    )


def _choices(loaded: ExpertsBlock, logits: torch.Tensor, step: GpuStep) -> tuple[torch.Tensor, torch.Tensor]:
    """Both are [tokens, top_k]: each choice's expert, and how often the lists of all ranks have that choice."""
    (counts, members, size), weights = loaded.route(logits, step)
    experts, places = torch.where(torch.arange(members.shape[1], device=counts.device) < counts[:, None])
    table = counts.new_zeros((size, 2))
    entries = torch.stack([loaded.own.start + experts, torch.ones_like(experts)], 1).to(table.dtype)
    table.index_add_(0, members[experts, places].clamp(0, size - 1), entries)
    if loaded.share != WHOLE:
        dist.all_reduce(table)
    chosen, times = table.cpu().long().view(*weights.shape, 2).unbind(2)
    return chosen, times


def _is_best(plain: reference.Blocks, router: Router, logits: torch.Tensor, chosen: torch.Tensor) -> bool:
    """Whether the reference makes the same choice, once that wins all ties."""
    ranks = plain.ranks(router, logits)
    lead = _TIE * (ranks.abs() + plain.ranks(replace(router, choice_bias=None), logits)) + 1e-30
    return bool(plain.choose(router, ranks.scatter_add(1, chosen, lead.gather(1, chosen))).sort().values.equal(chosen))
