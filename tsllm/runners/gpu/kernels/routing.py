"""The choice of each token's experts, and the weighted sum of what they give. The host never learns of either."""

import torch
import triton
import triton.language as tl

from tsllm.models.blocks import Router
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.products import Groups
from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once


@triton.jit
def _in_open_groups(ranks, experts, SIZE: tl.constexpr, GROUPS: tl.constexpr, OPEN: tl.constexpr, BEST: tl.constexpr):
    merits = tl.full(ranks.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(experts // SIZE == group, ranks, float("-inf"))
        second = 0.0
        if BEST > 1:
            second = tl.max(tl.where(experts == tl.argmax(own, 1)[:, None], float("-inf"), own), 1)
        merits = tl.where(experts // SIZE == group, (tl.max(own, 1) + second)[:, None], merits)
    kept = tl.full(ranks.shape, float("-inf"), tl.float32)
    for _ in range(OPEN):
        is_best = experts // SIZE == (tl.argmax(merits, 1) // SIZE)[:, None]
        kept, merits = tl.where(is_best, ranks, kept), tl.where(is_best, float("-inf"), merits)
    return kept


@triton.jit(do_not_specialize=["capacity"])
def route_kernel(
    logits, choice_bias, expert_scale, live, weights, counts, members, capacity, stride, first_own, num_own,
    COUNT: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    OPEN: tl.constexpr, BEST: tl.constexpr, EXPERTS: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    tokens, experts = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, EXPERTS)[None, :]
    is_live, is_expert = tokens < tl.load(live), experts < COUNT
    x = tl.where(is_expert, tl.load(logits + tokens * stride + experts, is_live & is_expert, 0.0), float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores
    if choice_bias is not None:
        ranks += tl.load(choice_bias + experts, is_expert, 0.0)
    ranks = tl.where(is_expert, tl.where(ranks == ranks, ranks, 0.0), float("-inf"))  # NaN too must choose apart
    if OPEN < GROUPS:
        ranks = _in_open_groups(ranks, experts, COUNT // GROUPS, GROUPS, OPEN, BEST)

    choices = tl.arange(0, CHOICES)[None, :]
    chosen, shares = tl.zeros((ROWS, CHOICES), tl.int32), tl.zeros((ROWS, CHOICES), tl.float32)
    for choice in range(TOP_K):
        best = tl.argmax(ranks, 1)[:, None]
        chosen = tl.where(choices == choice, best, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(experts == best, scores, 0.0), 1)[:, None], shares)
        ranks = tl.where(experts == best, float("-inf"), ranks)
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    shares *= tl.load(expert_scale + chosen)

    # The order within an expert's rows varies from run to run, and no row's result depends on it.
    routes, own = tokens * TOP_K + choices, chosen - first_own
    is_routed = is_live & (choices < TOP_K) & (own >= 0) & (own < num_own)
    tl.store(weights + routes, tl.where(is_routed, shares, 0.0), (tokens < capacity) & (choices < TOP_K))
    place = tl.atomic_add(counts + own, 1, is_routed, sem="relaxed")
    tl.store(members + own * capacity + place, routes, is_routed)


@triton.jit(do_not_specialize=["count"])
def combine_kernel(
    results, weights, out, count, width, stride, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr
):
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP_K):
        weight = tl.load(weights + tokens * TOP_K + choice, tokens < count, 0.0)
        place = results + (tokens * TOP_K + choice) * stride + columns
        x += weight * tl.load(place, (weight != 0) & (columns < width), 0.0).to(tl.float32)
    tl.store(out + tokens * width + columns, x.to(out.dtype.element_ty), (tokens < count) & (columns < width))


def route(
    gpu: GpuDevice,
    router: Router,
    logits: torch.Tensor,
    choice_bias: torch.Tensor | None,
    expert_scale: torch.Tensor,
    live: torch.Tensor,
    own: range,
) -> tuple[Groups, torch.Tensor]:
    """The rows of this rank's experts, and the weight of each choice: 0 for another rank's, and for padding."""
    tokens, experts = logits.shape
    counts, members = gpu.zeros(len(own), dtype=torch.int32), gpu.empty(len(own), tokens, dtype=torch.int32)
    weights, rows = gpu.empty(tokens, router.top_k, dtype=torch.float32), max(1, rows_at_once(experts) // 4)
    route_kernel[(triton.cdiv(tokens, rows),)](
        *(logits, choice_bias, expert_scale, live, weights, counts, members, tokens, logits.stride(0)),
        *(own.start, len(own), experts, router.top_k, router.sigmoid, router.normalize),
        *(router.groups, router.top_groups, router.group_best),
        *(padded(experts), triton.next_power_of_2(router.top_k), rows),
    )
    return Groups(counts, members, tokens * router.top_k), weights


def combine(results: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), width = weights.shape, results.shape[1]
    out, columns = results.new_empty((tokens, width)), min(padded(width), 1024)
    rows = max(1, rows_at_once(columns) // 2)
    combine_kernel[triton.cdiv(tokens, rows), triton.cdiv(width, columns)](
        results, weights, out, tokens, width, results.stride(0), top_k, columns, rows
    )
    return out
