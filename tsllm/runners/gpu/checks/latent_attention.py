"""Latent attention's kernels where a model's short sequences do not reach: far positions and split keys."""

import math
from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Listed

import torch

from tsllm.models.blocks import LatentAttention
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.attention_probe import AttentionProbe, ProbedAttention
from tsllm.runners.gpu.checks.judge import ReferenceTensors, Result, fault, judge
from tsllm.runners.gpu.checks.steps import CheckStage
from tsllm.runners.gpu.latent_attention import LatentAttentionBlock
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.reference import ops as reference
from tsllm.scheduling.sequence import Sequence, Span


class _LatentProbe(AttentionProbe):
    """Each value is the start of its key, and queries grow with their position."""

    _unscored = 0  # of the first numbers of any noise; none while the keys are made

    def __init__(self, block: LatentAttention, heads: int, model: GpuModel, max_length: int) -> None:
        probed = ProbedAttention(heads, 1, block.rank + block.rope_dim, block.rank, block.scale, 0, 0.0, False)
        super().__init__(probed, model.gpu.dtype, max_length, model.needs.chunk_tokens)
        self._block, self._values, self._unscored = block, self._keys[..., : block.rank], block.rank

    def _noise(self, *shape: int) -> torch.Tensor:
        """A flat query meets only the rotary keys. Else it would favour values like itself, and hide a lost one."""
        noise = super()._noise(*shape)
        noise[..., : self._unscored] = 0
        return noise * math.sqrt(shape[-1] / (shape[-1] - self._unscored))

    def _expected(self, queries: torch.Tensor, positions: torch.Tensor, lasts: torch.Tensor) -> torch.Tensor:
        growth = 1 + self._block.growth * torch.log1p((positions // self._block.growth_period).float())
        return super()._expected(queries * growth[:, None, None], positions, lasts)


def long_latent_faults(
    model: GpuModel, block: LatentAttention, loaded: LatentAttentionBlock, max_length: int
) -> Iterator[str]:
    probe = _LatentProbe(block, loaded.heads, model, max_length)
    cache, stage = probe.keys[:, :, 0].contiguous().to(model.gpu.device), CheckStage(model, probe.steps)

    def attend(spans: list[Span], queries: torch.Tensor) -> torch.Tensor:
        step, place = stage.enter(spans)
        parts = queries.tensor_split([block.rank], 2)
        absorbed, rotary = (place(part.flatten(1)).unflatten(1, (loaded.heads, -1)).contiguous() for part in parts)
        return loaded.attend(absorbed, rotary, cache, step)[: len(queries)]

    return (fault("LatentAttention", how) for how in probe.faults(attend))


def latent_rotary_faults(
    model: GpuModel,
    block: LatentAttention,
    loaded: LatentAttentionBlock,
    references: Listed[ReferenceTensors],
    max_length: int,
) -> Iterator[str]:
    """The queries and the cached rows of single tokens, at positions up to the last."""
    spans, random, width = [], torch.Generator().manual_seed(0), block.rank + block.rope_dim
    for number, position in enumerate((max_length // 7, max_length // 2, max_length - 1)):
        sequence = Sequence(())
        sequence.use_blocks([number] * (position // KV_BLOCK + 1))
        spans.append(Span(sequence, position, array("i", [0]), 0))
    step, place = CheckStage(model, [spans]).enter(spans)
    queries, latents = (
        references[1].rounded(torch.randn(len(spans), size, generator=random))
        for size in (loaded.heads * (block.nope_dim + block.rope_dim), width)
    )
    cache, rows = model.gpu.zeros(len(spans), KV_BLOCK, width), torch.arange(len(spans))
    rotary = loaded.rotate(place(queries).unflatten(1, (loaded.heads, -1)), place(latents), cache, step)
    cached = torch.stack([cache[number, span.position % KV_BLOCK] for number, span in enumerate(spans)])

    def expect(tensors: ReferenceTensors) -> list[torch.Tensor]:
        plain = reference.Blocks(tensors).latent(block, reference.ReferenceStep(spans, rows, queries))
        turned = plain.rotated(queries.unflatten(1, (loaded.heads, -1))[..., block.nope_dim :]).flatten(1)
        return [tensors.rounded(each) for each in (turned, *plain.latents(latents))]

    results = rotary.flatten(1), *cached.tensor_split([block.rank], 1)
    for got, *expected in zip(results, *map(expect, references), strict=True):
        yield from judge("RoPE", model.gpu, expected, [Result(got, rows, f"positions up to {max_length - 1}")])
