"""The check at load: every kernel that a model launches, against the reference.

The reference runs on the CPU, so it gets one block of each kind, with its real weights and random inputs. The GPU gets
the same rows in steps of every size that has kernels of its own. tests/gpu/test_planted_faults.py has what this must
catch.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace

import torch
import torch.nn.functional as F

from tsllm.checkpoints.parameters import Parameter
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import (
    Attention,
    Block,
    Experts,
    LatentAttention,
    LayerInput,
    LayerNorm,
    Matrix,
    NgramEmbedding,
    Norm,
    Vector,
)
from tsllm.models.rope import Rope
from tsllm.models.weights import DescribedWeights
from tsllm.runners.gpu.attention import AttentionBlock
from tsllm.runners.gpu.checks.adapters import adapter_faults
from tsllm.runners.gpu.checks.attention import long_attention_faults, rotary_faults
from tsllm.runners.gpu.checks.experts import experts_faults
from tsllm.runners.gpu.checks.hyper_connections import connection_faults
from tsllm.runners.gpu.checks.judge import ReferenceTensors, judge
from tsllm.runners.gpu.checks.latent_attention import latent_rotary_faults, long_latent_faults
from tsllm.runners.gpu.checks.sparse_attention import SparseAttentionCheck
from tsllm.runners.gpu.checks.steps import CheckSteps, Compute, Own
from tsllm.runners.gpu.kernels.norms import rms_norm
from tsllm.runners.gpu.latent_attention import LatentAttentionBlock
from tsllm.runners.gpu.model import GpuModel, run_block
from tsllm.runners.gpu.modules import ExpertsBlock
from tsllm.runners.gpu.sparse_attention import SparseAttentionBlock
from tsllm.runners.gpu.step import GpuStep
from tsllm.runners.reference import ops as reference

# The tokens that each of three sequences adds in each step. Products have other kernels past 16, 32 and 64 tokens.
STEPS = ((67, 3, 0), (21, 11, 2), (1, 1, 1), (1, 17, 3), (1, 2, 3), (1, 0, 1), (1, 0, 0))
_MOST_LOGITS = 512  # rows
_HEAD_RUNS, _HEAD_RUN = 16, 128  # the reference reads so many runs of the head's rows, from its first to its last

Part = Callable[[], Iterator[str]]  # gives the faults that it finds


class _Given(reference.Blocks):
    """The reference's residual sum, of results that are given."""

    results: Iterator[torch.Tensor]

    def run(self, block: Block, x: torch.Tensor, residual: torch.Tensor, step: reference.ReferenceStep) -> torch.Tensor:
        return next(self.results)


class KernelCheck:
    """Every rank must run it, since blocks add up their results."""

    def __init__(self, model: GpuModel, max_length: int, max_tokens: int = 0) -> None:
        self._model, self._max_length, self._random = model, max_length, torch.Generator().manual_seed(0)
        self._steps, self._exact = CheckSteps(model, STEPS, max_length, max_tokens), ReferenceTensors(model.parts)
        spans, description = self._steps.whole, model.description
        self._exact.row_adapters = torch.tensor([span.sequence.adapter for span in spans for _ in span.tokens])
        self._rounding = self._exact.rounding(model.gpu)
        self._references = self._exact, self._rounding
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        embeddings = self._exact.look_up(description.embedding, tokens) * description.embedding_scale
        self._whole = reference.ReferenceStep(spans, tokens, embeddings)
        self._loaded = {
            branch.block: (block, branch.norm)
            for residual in model.residuals
            for branch, block in zip(residual.described.branches, residual.blocks, strict=True)
        }

    def confirm(self) -> None:
        """Raise UnsuitedError, which names the kernel, unless all agree. No rank stops before the others."""
        faults = (fault for _, part in self.parts() for fault in part())
        for fault in faults if self._model.parts.share.ranks == 1 else list(faults):
            raise UnsuitedError(fault)

    def parts(self) -> Iterator[tuple[str, Part]]:
        """What is checked, by name."""
        model, weights, length = self._model, self._model.parts.weights, self._max_length
        yield "embedding", self._embedding_faults
        # The last of each kind: a model's first layer often has outliers that sixteen bits blur.
        for block in {_kind(block, weights): block for block in self._loaded}.values():
            if isinstance(block, Attention) and isinstance(sparse := self._loaded[block][0], SparseAttentionBlock):
                yield from SparseAttentionCheck(model, block, sparse, self._references, self._steps, length).parts()
                yield "RoPE", functools.partial(rotary_faults, model, block, sparse, self._references, length)
                continue
            yield type(block).__name__, functools.partial(self._block_faults, block)
            if isinstance(block, Attention) and isinstance(loaded := self._loaded[block][0], AttentionBlock):
                yield "RoPE", functools.partial(rotary_faults, model, block, loaded, self._references, length)
                yield "long attention", functools.partial(long_attention_faults, model, block, loaded, length)
            if isinstance(block, LatentAttention) and isinstance(own := self._loaded[block][0], LatentAttentionBlock):
                yield "RoPE", functools.partial(latent_rotary_faults, model, block, own, self._references, length)
                yield "long attention", functools.partial(long_latent_faults, model, block, own, length)
        sums = {
            (_kind(replace(each.described, branches=()), weights), len(each.blocks)): index
            for index, each in enumerate(model.residuals)
        }
        connections = [(model.stream_mixer, 0)] if model.stream_mixer else []
        for (_, branches), index in sums.items():
            if connection := model.residuals[index].connection:
                connections.append((connection, branches))
            else:
                yield "norm", functools.partial(self._sum_faults, index)
        for each in connections:
            yield "hyper-connection", functools.partial(connection_faults, model, *each, self._references, self._steps)
        if model.parts.adapted:
            yield "adapter", functools.partial(adapter_faults, model)
        if model.has_head and model.description.head:
            yield "head", functools.partial(self._head_faults, model.description.head)

    def _embedding_faults(self) -> Iterator[str]:
        def compute(_: Own, step: GpuStep) -> torch.Tensor:
            self._model.embed(step)
            return step.embeddings

        return self._compare("embedding", lambda _: self._whole.embeddings, compute)

    def _block_faults(self, block: Block) -> Iterator[str]:
        model, (loaded, norm) = self._model, self._loaded[block]
        stream = self._noise(model.description.streams if isinstance(block, NgramEmbedding) else 1)
        x = self._rounding.norm(norm, stream)
        if isinstance(block, Experts) and isinstance(loaded, ExpertsBlock):
            return experts_faults(model, block, loaded, self._references, self._steps, (x, stream))
        feeds = (a for a in model.description.attentions if isinstance(block, Attention) and a.cache == block.cache)
        chain = list(dict.fromkeys([next(feeds, block), block]))  # with the block whose keys it reads

        def expect(tensors: ReferenceTensors) -> torch.Tensor:
            plain = reference.Blocks(tensors)
            return [plain.run(each, x, stream, self._whole) for each in chain][-1]

        def compute(own: Own, step: GpuStep) -> torch.Tensor:
            if isinstance(block, LayerInput):
                model.embed(step)
            return [run_block(self._loaded[each][0], own(x), own(stream), step) for each in chain][-1]

        return self._compare(type(block).__name__, expect, compute)

    def _sum_faults(self, index: int) -> Iterator[str]:
        model, residual = self._model, self._model.residuals[index]
        # Some rows are so small that a norm's eps matters.
        scales = torch.where(torch.arange(len(self._whole.tokens)) % 7 == 3, 2.0**-10, 1.0)[:, None]
        noises = (self._noise(model.description.streams) for _ in range(1 + len(residual.blocks)))
        stream, *outs = (self._rounding.rounded(each * scales) for each in noises)
        following = [each.described.branches[0].norm for each in model.residuals[index + 1 :]]
        norm: Norm | LayerNorm | None = [*following, model.description.final_norm][0]

        def expect(tensors: ReferenceTensors) -> torch.Tensor:
            plain = _Given(tensors)
            plain.results = iter(outs)
            total = tensors.rounded(plain.add(residual.described, stream, self._whole) * residual.total_scale)
            return torch.cat([total, *[tensors.norm(norm, total)] * 2], 1)

        def compute(own: Own, step: GpuStep) -> torch.Tensor:
            new, fused = residual.add(own(stream), list(map(own, outs)), model.next_norms[index])
            return torch.cat([new, fused, rms_norm(new, model.next_norms[index])], 1)

        return self._compare("norm", expect, compute)

    def _head_faults(self, head: Matrix) -> Iterator[str]:
        model, x, run = self._model, self._noise(), min(head.outputs, _HEAD_RUN)
        starts = sorted({(head.outputs - run) * number // (_HEAD_RUNS - 1) for number in range(_HEAD_RUNS)})
        columns, bias = torch.cat([start + torch.arange(run) for start in starts]), model.parts.weights.bias(head)

        def expect(tensors: ReferenceTensors) -> torch.Tensor:
            rows = torch.cat([tensors.rows(head, start, start + run) for start in starts])
            logits = tensors.rounded(F.linear(x, rows, None if bias is None else torch.tensor(bias)[columns]))
            logits, cap = logits * model.description.logit_scale, model.description.logit_softcap
            return cap * torch.tanh(logits / cap) if cap else logits

        def compute(own: Own, _: GpuStep) -> torch.Tensor:
            return model.logits(own(x), None)[:, columns.to(model.gpu.device)]

        return self._compare("head", expect, compute, _MOST_LOGITS)

    def _compare(
        self,
        name: str,
        expect: Callable[[ReferenceTensors], torch.Tensor],
        compute: Compute,
        most_tokens: int | None = None,
    ) -> Iterator[str]:
        references = (each.rounded(expect(each)) for each in self._references)
        return judge(name, self._model.gpu, references, self._steps.results(compute, most_tokens))

    def _noise(self, streams: int = 1) -> torch.Tensor:
        size = len(self._whole.tokens), streams * self._model.description.hidden
        return self._rounding.rounded(torch.randn(size, generator=self._random))


def _kind(part: object, weights: DescribedWeights) -> object:
    """All of a part that decides which kernels run, and none of the names that tell layers apart."""
    match part:
        case Parameter():
            return part.shape, part.layout and weights.slot(part).weight.format
        case Matrix():
            return part.layout, bool(part.bias), _kind(part.weight, weights)
        case Vector():
            return part.size
        case Attention(cache=cache) | LatentAttention(cache=cache) if cache:
            return _kind(replace(part, cache=0), weights)
        case LayerInput(first_column=column) if column:
            return _kind(replace(part, first_column=0), weights)
    if is_dataclass(part) and not isinstance(part, Rope):
        return type(part), *(_kind(getattr(part, field.name), weights) for field in fields(part))
    return part
