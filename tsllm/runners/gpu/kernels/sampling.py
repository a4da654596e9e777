"""Draws a token from each row of logits without sorting it. sampling/torch_sampler.py is its reference.

top_k and top_p each keep the logits from some threshold up, and bisection finds that. Each pass moves a bound onto a
logit that the row has, so logits of sixteen bits take about ten passes. A row that asks for neither takes none.
"""

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.sizes import padded

# A request is: its row, the place of its token, temperature (0 is greedy), top_k, top_p, min_p and a uniform number.
REQUEST_FIELDS = 7
_UNITS = tl.constexpr(2.0**36)  # of the best token's weight: whole numbers add up exactly in any order
_DEPTH = tl.constexpr(25.0)  # so far below the best, a token has less than one unit


@triton.jit
def _logits(row, first, vocab, BLOCK: tl.constexpr):
    ids = first + tl.arange(0, BLOCK)
    x = tl.load(row + ids, ids < vocab, float("-inf")).to(tl.float32)
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _weights(x, top, temperature, least_logit):
    return tl.where(x >= least_logit, tl.exp((x - top) / temperature) * _UNITS, 0.0).to(tl.int64)


@triton.jit
def _mass(row, vocab, top, temperature, least_logit, least_weight, BLOCK: tl.constexpr):
    total = tl.zeros((), tl.int64)
    for first in range(0, vocab, BLOCK):
        weights = _weights(_logits(row, first, vocab, BLOCK), top, temperature, least_logit)
        total += tl.sum(tl.where(weights >= least_weight, weights, 0), 0)
    return total


@triton.jit
def _threshold(row, vocab, low, top, temperature, needed, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest logit, down to `low`, from which up the tokens' number or weight is at least `needed`."""
    high = top
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        total, above, below = tl.zeros((), tl.int64), high, low
        for first in range(0, vocab, BLOCK):
            x = _logits(row, first, vocab, BLOCK)
            if BY_WEIGHT:
                total += tl.sum(_weights(x, top, temperature, middle), 0)
            else:
                total += tl.sum((x >= middle).to(tl.int32), 0)
            above = tl.minimum(above, tl.min(tl.where(x >= middle, x, high), 0))
            below = tl.maximum(below, tl.max(tl.where(x < middle, x, low), 0))
        low, high = tl.where(total >= needed, above, low), tl.where(total >= needed, high, below)
    return low


@triton.jit
def sample_kernel(logits, requests, tokens, stride, vocab, BLOCK: tl.constexpr):
    request = requests + 7 * tl.program_id(0)
    row, temperature = logits + tl.load(request).to(tl.int64) * stride, tl.load(request + 2).to(tl.float32)
    top, token = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32)
    for first in range(0, vocab, BLOCK):
        best, index = tl.max(_logits(row, first, vocab, BLOCK), 0, return_indices=True)
        top, token = tl.maximum(top, best), tl.where(best > top, first + index, token)

    if tl.abs(top) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        top_k, top_p = tl.load(request + 3).to(tl.int64), tl.load(request + 4)
        least, least_weight = top - _DEPTH * temperature, (tl.load(request + 5) * _UNITS).to(tl.int64)
        if top_k < vocab:
            least = _threshold(row, vocab, least, top, temperature, top_k, False, BLOCK)
        if top_p < 1:
            needed = tl.ceil(top_p * _mass(row, vocab, top, temperature, least, 0, BLOCK).to(tl.float64)).to(tl.int64)
            least = _threshold(row, vocab, least, top, temperature, needed, True, BLOCK)
        total = _mass(row, vocab, top, temperature, least, least_weight, BLOCK)
        left = tl.minimum((tl.load(request + 6) * total.to(tl.float64)).to(tl.int64), total - 1)

        # In the order of their ids: the first token at which the weights so far pass that number.
        start = tl.zeros((), tl.int32)
        while (left >= 0) & (start < vocab):
            weights = _weights(_logits(row, start, vocab, BLOCK), top, temperature, least)
            weights = tl.where(weights >= least_weight, weights, 0)
            own = tl.sum(weights, 0)
            if left < own:
                token = start + tl.sum((tl.cumsum(weights, 0) <= left).to(tl.int32), 0)
            left, start = left - own, start + BLOCK
    tl.store(tokens + tl.load(request + 1).to(tl.int32), token)


def sample(logits: torch.Tensor, requests: torch.Tensor, tokens: torch.Tensor) -> None:
    """`requests` is float64. A token is -1 if its row has no best logit that is finite."""
    vocab = logits.shape[1]
    sample_kernel[(len(requests),)](
        logits, requests, tokens, logits.stride(0), vocab, min(padded(vocab), 4096), num_warps=8
    )
