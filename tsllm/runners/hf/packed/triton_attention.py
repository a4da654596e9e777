"""Paged attention in Triton, for CUDA and ROCm. One kernel serves prefill, decoding and their mixtures.

A program takes some queries that share a KV head, so each key is read once for all of a group's heads.
When there are too few programs to fill the GPU, each query's keys are split among several, and a second
kernel merges their sums.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.attention_probe import AttentionProbe, ProbedAttention
from tsllm.runners.hf.packed.attention import TorchAttention
from tsllm.runners.hf.packed.batch import TILE_TOKENS, Batch
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.scheduling.sequence import Span

_PROGRAMS_WANTED = 512  # a few for each multiprocessor of a large GPU
_MOST_SPLITS = 16
_TILE_BYTES = 16 << 10  # of keys, so that a program's tiles fit the 64 KiB of shared memory that AMD has


@triton.jit(do_not_specialize=["splits"])
def attend_kernel(
    queries, keys, values, sinks, out, statistics, tiles, tables, scale, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr, SPLIT: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first_query, split = tl.program_id(2) // splits * QUERIES, tl.program_id(2) % splits
    count = tl.load(tile + 1).to(tl.int32)
    if first_query >= count * GROUP:
        return
    first_row, position, table = tl.load(tile), tl.load(tile + 2).to(tl.int32), tables + tl.load(tile + 3)

    # Query i is head i % GROUP of token i // GROUP. Those past the last repeat it, and are not stored.
    index = first_query + tl.arange(0, QUERIES)
    real = index < count * GROUP
    token, head = tl.minimum(index // GROUP, count - 1), kv_head * GROUP + index % GROUP
    row = (first_row + token) * HEADS + head
    key_dims, value_dims = tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    q = tl.load(queries + row[:, None] * KEY_SIZE + key_dims[None, :], key_dims[None, :] < KEY_SIZE, 0.0)

    begin = 0
    if WINDOW > 0:
        begin = tl.maximum(position + first_query // GROUP + 1 - WINDOW, 0)
    end = position + tl.minimum((first_query + QUERIES - 1) // GROUP + 1, count)
    share = tl.cdiv(tl.cdiv(end - begin, splits), KEYS) * KEYS
    start = begin + split * share
    stop = tl.minimum(start + share, end)

    top = tl.full((QUERIES,), -1e30, tl.float32)  # finite, for a query that sees none of these keys
    total = tl.zeros((QUERIES,), tl.float32)
    if HAS_SINKS:
        top = tl.load(sinks + head).to(tl.float32)
        total += tl.where(split == 0, 1.0, 0.0)
    sums = tl.zeros((QUERIES, VALUE_WIDTH), tl.float32)
    for first_key in range(start, stop, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        cached = seen < stop
        slot = (tl.load(table + seen // PAGE, cached, 0) * PAGE + seen % PAGE) * (HEADS // GROUP) + kv_head
        k = tl.load(
            keys + slot[None, :] * KEY_SIZE + key_dims[:, None], cached[None, :] & (key_dims[:, None] < KEY_SIZE), 0.0
        )
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = (position + token)[:, None] - seen[None, :]
        visible = cached[None, :] & (distance >= 0)
        if WINDOW > 0:
            visible = visible & (distance < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        v = tl.load(
            values + slot[:, None] * VALUE_SIZE + value_dims[None, :],
            cached[:, None] & (value_dims[None, :] < VALUE_SIZE),
            0.0,
        )
        sums = sums * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top

    if SPLIT:
        row = row * splits + split
        tl.store(statistics + 2 * row, top, real)
        tl.store(statistics + 2 * row + 1, total, real)
    else:
        sums = sums / total[:, None]
    stored = real[:, None] & (value_dims[None, :] < VALUE_SIZE)
    tl.store(out + row[:, None] * VALUE_SIZE + value_dims[None, :], sums.to(out.dtype.element_ty), stored)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    sums, statistics, out, splits, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, MOST_SPLITS: tl.constexpr
):
    row, split, dims = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, VALUE_WIDTH)
    part, used = row * splits + split, split < splits
    top, total = tl.load(statistics + 2 * part, used, -1e30), tl.load(statistics + 2 * part + 1, used, 0.0)
    fade = tl.exp(top - tl.max(top, 0))
    values = tl.load(
        sums + part[:, None] * VALUE_SIZE + dims[None, :], used[:, None] & (dims[None, :] < VALUE_SIZE), 0.0
    )
    merged = tl.sum(values * fade[:, None], 0) / tl.sum(total * fade, 0)
    tl.store(out + row * VALUE_SIZE + dims, merged.to(out.dtype.element_ty), dims < VALUE_SIZE)


def kernel_constants(
    layer: AttentionCall, itemsize: int, *, decoding: bool, sinks: bool, split: bool
) -> dict[str, Any]:
    key_width, value_width = (max(16, triton.next_power_of_2(size)) for size in (layer.key_size, layer.value_size))
    rows = min(64, max(16, _TILE_BYTES // (max(key_width, value_width) * itemsize)))
    return {
        "HEADS": layer.heads,
        "GROUP": layer.heads // layer.kv_heads,
        "KEY_SIZE": layer.key_size,
        "VALUE_SIZE": layer.value_size,
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
        "WINDOW": layer.window,
        "SOFTCAP": layer.softcap,
        "HAS_SINKS": sinks,
        "SPLIT": split,
        "PAGE": KV_BLOCK,
        "QUERIES": 16 if decoding else rows,
        "KEYS": rows,
    }


class TritonAttention(TorchAttention):
    """Reads only the batch's tensors and their sizes, never its spans, so a CUDA graph can replay it."""

    def confirm(self, device: torch.device, dtype: torch.dtype, max_length: int) -> None:
        """Raise UnsuitedError unless each kind of layer is right on long sequences, which LoadCheck does not have."""
        for layer in dict.fromkeys(replace(each, cache=0, writes=True) for each in self._layers):
            if fault := self._probe(layer, device, dtype, max_length):
                raise UnsuitedError(f"its attention kernel differs from the plain one {fault}")

    def _probe(self, layer: AttentionCall, device: torch.device, dtype: torch.dtype, max_length: int) -> str | None:
        sizes = layer.heads, layer.kv_heads, layer.key_size, layer.value_size
        probed = ProbedAttention(*sizes, layer.scale, layer.window, layer.softcap, layer.has_sinks)
        probe = AttentionProbe(probed, dtype, max_length, TILE_TOKENS)
        keys, values = (each.flatten(0, 1).to(device) for each in (probe.keys, probe.values))
        sinks = None if probe.sinks is None else probe.sinks.to(device, dtype)

        def attend(spans: list[Span], queries: torch.Tensor) -> torch.Tensor:
            return self._attend(Batch.of(spans, device), layer, queries.to(device), keys, values, sinks)

        return next(probe.faults(attend), None)

    def _attend(
        self,
        batch: Batch,
        layer: AttentionCall,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        query = query.to(keys.dtype).contiguous()
        decoding, rows = batch.is_decoding, len(query) * layer.heads
        splits = min(max(1, _PROGRAMS_WANTED // (len(query) * layer.kv_heads)), _MOST_SPLITS) if decoding else 1
        constants = kernel_constants(layer, keys.itemsize, decoding=decoding, sinks=sinks is not None, split=splits > 1)
        out = sums = statistics = query.new_empty((len(query), layer.heads, layer.value_size))
        if splits > 1:
            sums = query.new_empty((rows, splits, layer.value_size), dtype=torch.float32)
            statistics = query.new_empty((rows, splits, 2), dtype=torch.float32)
        parts = triton.cdiv((1 if decoding else TILE_TOKENS) * constants["GROUP"], constants["QUERIES"])
        attend_kernel[len(batch.tiles), layer.kv_heads, parts * splits](
            *(query, keys, values, out if sinks is None else sinks, sums, statistics, batch.tiles, batch.tables),
            *(layer.scale, splits),
            num_stages=2,
            **constants,
        )
        if splits > 1:
            merge_kernel[(rows,)](
                sums, statistics, out, splits, layer.value_size, constants["VALUE_WIDTH"], _MOST_SPLITS
            )
        return out
