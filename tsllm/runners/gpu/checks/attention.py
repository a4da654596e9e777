"""Attention's kernels where a model's short sequences do not reach: far positions, windows' edges and split keys."""

import copy
from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Listed
from dataclasses import replace

import torch

from tsllm.models.blocks import Attention
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.attention_probe import AttentionProbe, ProbedAttention
from tsllm.runners.gpu.attention import AttentionBlock
from tsllm.runners.gpu.checks.judge import ReferenceTensors, Result, fault, judge
from tsllm.runners.gpu.checks.steps import CheckStage
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.reference import ops as reference
from tsllm.scheduling.sequence import Sequence, Span


def long_attention_faults(model: GpuModel, block: Attention, loaded: AttentionBlock, max_length: int) -> Iterator[str]:
    gpu, heads, size = model.gpu, loaded.heads, block.head_dim
    window = block.radius + 1 if block.radius else block.window
    scoring = block.scale, window, block.softcap, bool(block.sinks), block.looks_ahead, block.radius
    probed = ProbedAttention(heads, loaded.kv_heads, size, size, *scoring)
    probe = AttentionProbe(probed, gpu.dtype, max_length, model.needs.chunk_tokens)
    cache = torch.stack([probe.keys, probe.values], 1).permute(0, 3, 1, 2, 4).contiguous().to(gpu.device)
    loaded = copy.copy(loaded)  # without any position bias, which the block's own check covers
    sinks = None if probe.sinks is None else probe.sinks.to(gpu.device)
    loaded.scoring = replace(loaded.scoring, sinks=sinks, bias=None)
    for sequence in (span.sequence for spans in probe.steps for span in spans):  # no other group's table may be read
        for group in set(model.needs.paged_groups) - {block.cache_group}:
            sequence.block_tables[group] = sequence.block_tables[block.cache_group][::-1]
    stage, random = CheckStage(model, probe.steps), torch.Generator().manual_seed(0)

    def attend(spans: list[Span], queries: torch.Tensor) -> torch.Tensor:
        step, place = stage.enter(spans)
        gate = place(torch.rand(len(queries), heads * size, generator=random)) if block.gate else None
        got = loaded.attend(place(queries.flatten(1)), cache, gate, step).float()
        return (got if gate is None else got / gate.float().sigmoid())[: len(queries)].unflatten(1, (heads, size))

    return (fault("Attention", how) for how in probe.faults(attend))


def rotary_faults(
    model: GpuModel, block: Attention, loaded: AttentionBlock, references: Listed[ReferenceTensors], max_length: int
) -> Iterator[str]:
    """The queries and the cached keys of single tokens, at positions up to the last."""
    spans, random, size = [], torch.Generator().manual_seed(0), block.head_dim
    for number, position in enumerate((max_length // 7, max_length // 2, max_length - 1)):
        sequence = Sequence(())
        sequence.use_blocks([number] * (position // KV_BLOCK + 1))
        spans.append(Span(sequence, position, array("i", [0]), 0))
    step, place = CheckStage(model, [spans]).enter(spans)
    queries, keys = (
        references[1].rounded(torch.randn(len(spans), heads * size, generator=random))
        for heads in (loaded.heads, loaded.kv_heads)
    )
    cache, rows = model.gpu.zeros(len(spans), loaded.kv_heads, 2, KV_BLOCK, size), torch.arange(len(spans))
    own_keys = place(keys) if block.key else None
    got = [loaded.rotate(place(queries), own_keys, own_keys, cache, step)[: len(spans)]]
    got += [torch.stack([cache[n, :, 0, span.position % KV_BLOCK].flatten() for n, span in enumerate(spans)])]

    whole = reference.ReferenceStep(spans, rows, queries)
    kinds = [(reference.Blocks.queries, queries), (reference.Blocks.keys, keys)][: 1 + bool(block.key)]
    for (turn, given), own in zip(kinds, got, strict=False):
        expected = [each.rounded(turn(reference.Blocks(each), block, given, whole).flatten(1)) for each in references]
        yield from judge("RoPE", model.gpu, expected, [Result(own, rows, f"positions up to {max_length - 1}")])
