"""Copies rows of logits with their masks, biases, bans and penalties. sampling/adjustments.py is its reference.

A program passes over its whole row, and then writes again the few tokens that have a bias or a ban. It rounds as its
reference does, so the two give the same bits.
"""

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.sizes import padded

# A request is: its row, its mask and its slot of counts (-1 for none); the repetition, presence and frequency
# penalties; and the start and end of its entries, of its banned tokens and of its draft tokens.
# An entry is an id and a float32.
ADJUSTMENT_FIELDS = 12
_LISTED = tl.constexpr(256)  # entries or bans at once


@triton.jit
def _whole(request, field: tl.constexpr):
    return tl.load(request + field).to(tl.int32)


@triton.jit
def _masked(row, ids, real, request, masks, vocab):
    x, mask = tl.load(row + ids, real, 0.0).to(tl.float32), _whole(request, 1)
    if mask >= 0:
        octets = tl.load(masks + mask * tl.cdiv(vocab, 8) + (ids >> 3), real, 0).to(tl.int32)
        x = tl.where((octets >> (ids & 7)) & 1 != 0, x, float("-inf"))
    return x


@triton.jit
def _penalized(x, ids, real, request, tokens, counts, vocab):
    slot = _whole(request, 2)
    if slot >= 0:
        seen = tl.load(counts + slot.to(tl.int64) * vocab + ids, real, 0)
        for draft in range(_whole(request, 10), _whole(request, 11)):
            seen += tl.where(ids == tl.load(tokens + draft), 2, 0)
        factor, presence, frequency = tl.load(request + 3).to(tl.float32), tl.load(request + 4), tl.load(request + 5)
        minus = (seen >> 1).to(tl.float64) * frequency + (seen > 1).to(tl.float64) * presence
        x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, factor), x * factor) - minus.to(tl.float32), x)
    return x


@triton.jit
def adjust_kernel(logits, requests, masks, entries, tokens, counts, out, stride, vocab, BLOCK: tl.constexpr):
    request = requests + 12 * tl.program_id(0)
    row, copy = logits + tl.load(request).to(tl.int64) * stride, out + tl.program_id(0).to(tl.int64) * vocab
    for first in range(0, vocab, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = _masked(row, ids, ids < vocab, request, masks, vocab)
        tl.store(copy + ids, _penalized(x, ids, ids < vocab, request, tokens, counts, vocab), ids < vocab)

    tl.debug_barrier()  # other threads of this program wrote the places that follow
    for first in range(_whole(request, 6), _whole(request, 7), _LISTED):
        at = first + tl.arange(0, _LISTED)
        real = at < _whole(request, 7)
        listed, amounts = tl.load(entries + 2 * at, real, 0), tl.load(entries + 2 * at + 1, real, 0)
        biased = _masked(row, listed, real, request, masks, vocab) + amounts.to(tl.float32, bitcast=True)
        tl.store(copy + listed, _penalized(biased, listed, real, request, tokens, counts, vocab), real)

    tl.debug_barrier()
    for first in range(_whole(request, 8), _whole(request, 9), _LISTED):
        at = first + tl.arange(0, _LISTED)
        real = at < _whole(request, 9)
        tl.store(copy + tl.load(tokens + at, real, 0), float("-inf"), real)


def adjust(
    logits: torch.Tensor,
    requests: torch.Tensor,
    masks: torch.Tensor,
    entries: torch.Tensor,
    tokens: torch.Tensor,
    counts: torch.Tensor,
) -> torch.Tensor:
    """`requests` is float64, `masks` uint8, and the rest int32. The result has a row of float32 for each request."""
    vocab = logits.shape[1]
    out = logits.new_empty((len(requests), vocab), dtype=torch.float32)
    adjust_kernel[(len(requests),)](
        *(logits, requests, masks, entries, tokens, counts, out, logits.stride(0), vocab, min(padded(vocab), 4096)),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out
