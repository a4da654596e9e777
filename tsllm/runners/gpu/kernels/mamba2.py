"""Mamba-2's recurrence, and its gated norm. recurrent.py describes the spans and the stores."""

import math

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.norms import LoadedNorm
from tsllm.runners.gpu.kernels.recurrent import Recurrence, precise_softplus
from tsllm.runners.gpu.kernels.sizes import padded, rows_at_once

_CHANNELS = 16  # of a head, for each program


@triton.jit
def scan_kernel(
    xbc, steps, rates, step_bias, skips, states, out, spans, stores, step_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, STATE_SIZE: tl.constexpr,
    MIN_STEP: tl.constexpr, MAX_STEP: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    """The state is [channels, its size], and stays in registers for the whole span."""
    span, head = spans + 5 * tl.program_id(0), tl.program_id(1)
    first_row, count, source = tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    if count == 0:
        return
    places, within = tl.arange(0, STATES)[None, :], tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    is_place, is_channel, channels = places < STATE_SIZE, within < HEAD_SIZE, head * HEAD_SIZE + within
    own_states = states + channels * STATE_SIZE + places
    state = tl.zeros((CHANNELS, STATES), tl.float32)
    if source >= 0:
        state = tl.load(own_states + source * (HEADS * HEAD_SIZE * STATE_SIZE), is_place & is_channel, 0.0)
    rate, shift, skip = tl.load(rates + head), tl.load(step_bias + head), tl.load(skips + head)
    b_columns = HEADS * HEAD_SIZE + head // (HEADS // GROUPS) * STATE_SIZE + places

    # Each store ends a stretch of tokens, and draft tokens may follow the last.
    first_store, num_stores, done = tl.load(span + 3), tl.load(span + 4), 0
    for number in range(num_stores + 1):
        store = stores + 2 * (first_store + number)
        until = tl.load(store, number < num_stores, count)
        for token in tl.range(done, until, num_stages=3):
            row = (first_row + token).to(tl.int64)
            own = xbc + row * (HEADS * HEAD_SIZE + 2 * GROUPS * STATE_SIZE)
            x = tl.load(own + channels, is_channel, 0.0).to(tl.float32)
            b = tl.load(own + b_columns, is_place, 0.0).to(tl.float32)
            c = tl.load(own + GROUPS * STATE_SIZE + b_columns, is_place, 0.0).to(tl.float32)
            step = precise_softplus(tl.load(steps + row * step_stride + head).to(tl.float32) + shift)
            step = tl.maximum(step, MIN_STEP)
            if MAX_STEP is not None:
                step = tl.minimum(step, MAX_STEP)
            state = state * tl.exp(-rate * step) + step * x * b
            tl.store(out + row * (HEADS * HEAD_SIZE) + channels, tl.sum(state * c, 1)[:, None] + skip * x, is_channel)
        done = until
        if number < num_stores:
            slot = tl.load(store + 1).to(tl.int64)
            tl.store(own_states + slot * (HEADS * HEAD_SIZE * STATE_SIZE), state, is_place & is_channel)


@triton.jit(do_not_specialize=["count"])
def gated_norm_kernel(
    source, gate, out, count, gate_stride, weight, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    runs, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    real, channels = (runs < count) & (columns < WIDTH), runs % GROUPS * WIDTH + columns
    g = tl.load(gate + runs // GROUPS * gate_stride + channels, real, 0.0).to(tl.float32)
    x = tl.load(source + runs * WIDTH + columns, real, 0.0) * g * tl.sigmoid(g)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * tl.load(weight + channels, real, 0.0)
    tl.store(out + runs * WIDTH + columns, x.to(out.dtype.element_ty), real)


def selective_scan(
    xbc: torch.Tensor,
    steps: torch.Tensor,
    of_heads: tuple[torch.Tensor | None, ...],
    step_limits: tuple[float, float],
    states: torch.Tensor,
    step: Recurrence,
) -> torch.Tensor:
    """`of_heads` are the rates, the steps' biases and the skips. `states` is [slots, heads, head size, state size].

    The result is float32, since it has not been normalised yet and may be beyond the range of float16.
    """
    (_, heads, head_size, state_size), (least, most) = states.shape, step_limits
    groups = (xbc.shape[1] - heads * head_size) // (2 * state_size)
    out = xbc.new_empty((len(xbc), heads * head_size), dtype=torch.float32)
    scan_kernel[len(step.spans), heads, triton.cdiv(head_size, _CHANNELS)](
        *(xbc, steps, *of_heads, states, out, *step, steps.stride(0), groups, heads, head_size, state_size),
        *(least, most if most < math.inf else None, _CHANNELS, padded(state_size)),
        num_warps=2,
    )
    return out


def gated_norm(x: torch.Tensor, gate: torch.Tensor, norm: LoadedNorm, groups: int) -> torch.Tensor:
    """The gate's SiLU multiplies the input. Each group is then normalised by itself, with its part of the weight."""
    out, width = gate.new_empty(x.shape), x.shape[1] // groups
    columns, rows = padded(width), rows_at_once(width)
    gated_norm_kernel[(triton.cdiv(len(x) * groups, rows),)](
        *(x, gate, out, len(x) * groups, gate.stride(0), norm.weight, norm.eps, groups, width, columns, rows),
        num_warps=8 if columns > 2048 else 4,
    )
    return out
