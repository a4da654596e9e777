"""The short convolution and the gated delta rule. A program takes one span, and a part of its channels.

A span is: first row, tokens, the slot of its state or -1, and the first of its stores and their number. A store is:
so many tokens, and the slot for the state after them. A span of no tokens is padding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsllm.runners.gpu.kernels.sizes import padded

SPAN_FIELDS, STORE_FIELDS = 5, 2


class Recurrence(NamedTuple):
    """A step's spans and their stores."""

    spans: torch.Tensor
    stores: torch.Tensor


@triton.jit
def _filter_inputs(x, gate, history, span, at, channels, real, strides, COUNT: tl.constexpr, KEPT: tl.constexpr):
    """At these places of a span. Those before its start are in the state."""
    in_span, rows, source = real & (at >= 0), (tl.load(span) + at).to(tl.int64), tl.load(span + 2).to(tl.int64)
    value = tl.load(x + rows * strides[0] + channels, in_span, 0.0).to(tl.float32)
    if gate is not None:
        value *= tl.load(gate + rows * strides[1] + channels, in_span, 0.0).to(tl.float32)
    earlier = history + (source * KEPT + KEPT + at) * COUNT + channels
    return value + tl.load(earlier, real & (at < tl.where(source < 0, -KEPT, 0)), 0.0)


@triton.jit
def filter_kernel(
    x, in_gate, out_gate, taps, bias, history, out, spans, stores, stride, in_stride, out_stride,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    CHANNELS: tl.constexpr, TOKENS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    span, channels = spans + 5 * tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    first_row, count, strides = tl.load(span), tl.load(span + 1), (stride, in_stride)
    for first in range(0, count, TOKENS):
        at = first + tl.arange(0, TOKENS)[:, None]
        real, y = (at < count) & (channels < COUNT), tl.zeros((TOKENS, CHANNELS), tl.float32)
        for tap in tl.static_range(WIDTH):
            places = at + tap + 1 - WIDTH
            inputs = _filter_inputs(x, in_gate, history, span, places, channels, real, strides, COUNT, WIDTH - 1)
            y += inputs * tl.load(taps + tap * COUNT + channels, channels < COUNT, 0.0)
        rows = (first_row + at).to(tl.int64)
        if bias is not None:
            y += tl.load(bias + channels, channels < COUNT, 0.0)
        if SILU:
            y *= tl.sigmoid(y)
        if out_gate is not None:
            y *= tl.load(out_gate + rows * out_stride + channels, real, 0.0).to(tl.float32)
        tl.store(out + rows * COUNT + channels, y.to(out.dtype.element_ty), real)

    kept = tl.arange(0, KEPT)[:, None]
    is_kept = (kept < WIDTH - 1) & (channels < COUNT)
    for store in range(tl.load(span + 3), tl.load(span + 3) + tl.load(span + 4)):
        last = tl.load(stores + 2 * store) + kept + 1 - WIDTH
        state = _filter_inputs(x, in_gate, history, span, last, channels, is_kept, strides, COUNT, WIDTH - 1)
        tl.debug_barrier()  # the last store overwrites the state that the span began with
        slot = tl.load(stores + 2 * store + 1).to(tl.int64)
        tl.store(history + (slot * (WIDTH - 1) + kept) * COUNT + channels, state, is_kept)


@triton.jit
def precise_softplus(x):
    small = tl.exp(-tl.abs(x))  # below: log(1 + small), without the rounding of that sum
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _unit(source, real):
    x = tl.load(source, real, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] + 1e-6)


@triton.jit
def delta_kernel(
    mixed, decay, strength, rates, decay_bias, states, out, spans, stores, decay_stride, strength_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """The state is [values, keys], and stays in registers for the whole span."""
    span, head = spans + 5 * tl.program_id(0), tl.program_id(1)
    first_row, count, source = tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    if count == 0:
        return
    keys, values = tl.arange(0, KEYS)[None, :], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[:, None]
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    own_states = states + (head * VALUE_SIZE + values) * KEY_SIZE + keys
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if source >= 0:
        state = tl.load(own_states + source * (HEADS * VALUE_SIZE * KEY_SIZE), is_key & is_value, 0.0)
    rate, shift = tl.load(rates + head), tl.load(decay_bias + head)
    query_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys

    # Each store ends a stretch of tokens, and draft tokens may follow the last.
    first_store, num_stores, done = tl.load(span + 3), tl.load(span + 4), 0
    for number in range(num_stores + 1):
        store = stores + 2 * (first_store + number)
        until = tl.load(store, number < num_stores, count)
        for token in tl.range(done, until, num_stages=3):
            row = (first_row + token).to(tl.int64)
            own = mixed + row * (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE)
            q, k = _unit(own + query_columns, is_key), _unit(own + KEY_HEADS * KEY_SIZE + query_columns, is_key)
            v = tl.load(own + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + values, is_value, 0.0).to(tl.float32)
            a = tl.load(decay + row * decay_stride + head).to(tl.float32) + shift
            softplus = precise_softplus(a)
            state *= tl.exp(-rate * softplus)
            written = tl.sigmoid(tl.load(strength + row * strength_stride + head).to(tl.float32))
            state += (v - tl.sum(state * k, 1)[:, None]) * written * k
            y = tl.sum(state * q, 1)[:, None] * KEY_SIZE**-0.5
            tl.store(out + (row * HEADS + head) * VALUE_SIZE + values, y.to(out.dtype.element_ty), is_value)
        done = until
        if number < num_stores:
            slot = tl.load(store + 1).to(tl.int64)
            tl.store(own_states + slot * (HEADS * VALUE_SIZE * KEY_SIZE), state, is_key & is_value)


def causal_filter(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    history: torch.Tensor,
    step: Recurrence,
    gates: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    """`taps` is [width, channels]. The gates multiply the inputs and the result; without them, SiLU follows."""
    (width, count), out = taps.shape, x.new_empty(x.shape)
    channels = min(padded(count), 128)
    filter_kernel[len(step.spans), triton.cdiv(count, channels)](
        *(x, *(gates or (None, None)), taps, bias, history, out, *step, x.stride(0)),
        *((gate.stride(0) for gate in gates) if gates else (0, 0)),
        *(count, width, not gates, channels, 16, triton.next_power_of_2(width)),
    )
    return out


def delta_rule(
    mixed: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    rates: torch.Tensor,
    decay_bias: torch.Tensor,
    states: torch.Tensor,
    step: Recurrence,
) -> torch.Tensor:
    """`mixed` has the queries, keys and values. `states` is [slots, heads, value size, key size]."""
    _, heads, value_size, key_size = states.shape
    key_heads, values = (mixed.shape[1] - heads * value_size) // (2 * key_size), 16
    out = mixed.new_empty((len(mixed), heads * value_size))
    delta_kernel[len(step.spans), heads, triton.cdiv(value_size, values)](
        *(mixed, decay, strength, rates, decay_bias, states, out, *step, decay.stride(0), strength.stride(0)),
        *(key_heads, heads, key_size, value_size, padded(key_size), values),
        num_warps=2,
    )
    return out
