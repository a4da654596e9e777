"""Runs the calibration samples through the model one sublayer at a time, and chooses the matrices that stay in int8."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import IO

import torch

from tsllm.calibration.tensors import CalibratingTensors, Rounded
from tsllm.checkpoints.quantization import Weight
from tsllm.models.blocks import Attention, NgramEmbedding, Residual
from tsllm.models.description import Description
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.reference.ops import Blocks, ReferenceStep
from tsllm.scheduling.sequence import Sequence, Span

WIDENED_SHARE = 0.03  # of the layers' weights: with more, a model would outgrow its Q4_K_M file
_PROBE_TOKENS = 128  # of each of the two sequences on which each matrix's rounding error is measured


class _Stream:
    """Some sequences' residual stream, and what their attention layers have cached."""

    def __init__(self, samples: list[list[int]], model: Description, tensors: CalibratingTensors) -> None:
        spans, block_ids = [], itertools.count()
        for tokens in samples:
            sequence = Sequence(tokens)
            sequence.use_blocks(itertools.islice(block_ids, len(tokens) // KV_BLOCK + 1))
            spans.append(Span(sequence, 0, sequence.tokens, 0))
        ids = torch.tensor([token for tokens in samples for token in tokens])
        embeddings = tensors.look_up(model.embedding, ids) * model.embedding_scale
        self.x = embeddings.repeat(1, model.streams)
        self._step, self._blocks = ReferenceStep(spans, ids, embeddings), Blocks(tensors)
        self._shared = {block.cache for block in model.blocks if isinstance(block, Attention) and not block.key}

    def after(self, residual: Residual) -> torch.Tensor:
        out = self._blocks.add(residual, self.x, self._step)
        self._blocks.keep_caches(self._shared)
        return out


def calibrate(
    weights: DescribedWeights, samples: list[list[int]], scratch: IO[bytes], progress: Callable[[], None]
) -> list[Weight]:
    """The weights that replace those of the same names. They are read from `scratch`. Each layer reports progress."""
    model, tensors = weights.description, CalibratingTensors(weights, scratch)
    whole = _Stream(samples, model, tensors)
    probe = _Stream([tokens[:_PROBE_TOKENS] for tokens in samples[:2]], model, tensors)
    harm: dict[Rounded, float] = {}
    for layer in model.layers:
        for residual in layer.residuals:
            whole.x = whole.after(residual)
            results = {}
            for rounded in [each for each in tensors.used if each not in harm]:
                tensors.measured = rounded
                results[rounded] = probe.after(residual)
            tensors.measured = None
            probe.x = probe.after(residual)  # last, so that what it caches is exact
            for rounded, x in results.items():
                harm[rounded] = float(((x - probe.x).square().sum(1) / probe.x.square().sum(1)).nan_to_num().mean())
        if layer.scale:
            whole.x, probe.x = (stream.x * tensors.vector(layer.scale) for stream in (whole, probe))
        progress()
    tensors.round_the_rest()

    widened = _most_harmful(harm)
    changed = [
        replace(each.slot.weight, quantization="int8") if each in widened else each.weight()
        for each in tensors.rounded.values()
    ]
    embedding = weights.slot(model.embedding.weight)
    if model.head and embedding is not weights.slot(model.head.weight):
        changed.append(replace(embedding.weight, quantization="int4"))  # unlike the head, it decides no token directly
    tables = (weights.slot(block.table.weight) for block in model.parts(NgramEmbedding))  # nor do these
    return changed + [replace(table.weight, quantization="int4") for table in tables]


def _most_harmful(harm: dict[Rounded, float]) -> set[Rounded]:
    """The matrices whose rounding does most harm for their size, up to WIDENED_SHARE of all weights."""
    sizes = {each: each.layout.count * each.layout.outputs * each.layout.inputs for each in harm}
    chosen, room = set(), WIDENED_SHARE * sum(sizes.values())
    for each in sorted(harm, key=lambda each: -harm[each] / sizes[each]):
        if sizes[each] <= room:
            chosen.add(each)
            room -= sizes[each]
    return chosen
