"""Each other kind of block on a GPU. runners/reference/ops.py spells out what they compute."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from tsllm.models.blocks import (
    Attention,
    Block,
    DeltaRule,
    Experts,
    LatentAttention,
    LayerInput,
    Mamba2,
    Mlp,
    NgramEmbedding,
    ShortConv,
)
from tsllm.runners.gpu.attention import AttentionBlock
from tsllm.runners.gpu.filter import LoadedFilter
from tsllm.runners.gpu.kernels.activation import activate
from tsllm.runners.gpu.kernels.norms import rms_norm
from tsllm.runners.gpu.kernels.products import Groups
from tsllm.runners.gpu.kernels.recurrent import delta_rule
from tsllm.runners.gpu.kernels.routing import combine, route
from tsllm.runners.gpu.kernels.weights import look_up
from tsllm.runners.gpu.latent_attention import LatentAttentionBlock
from tsllm.runners.gpu.mamba2 import Mamba2Block
from tsllm.runners.gpu.ngrams import NgramBlock
from tsllm.runners.gpu.packing import Cut
from tsllm.runners.gpu.parts import WHOLE, Parts, Shard
from tsllm.runners.gpu.sparse_attention import SparseAttentionBlock
from tsllm.runners.gpu.step import GpuStep, Memory
from tsllm.scheduling.cache_specs import STATE

Memories = Mapping[Any, Memory]


class LoadedBlock(Protocol):
    """A block with its weights."""

    @property
    def share(self) -> Shard:
        """If it is not the whole, the block's result is the sum over the ranks."""
        ...

    @property
    def memories(self) -> Memories: ...

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        """`x` is the residual stream after the branch's norm."""
        ...


class MlpBlock:
    def __init__(self, block: Mlp, parts: Parts) -> None:
        assert not (block.output_gate and block.down.bias)  # the gate is applied before the last product
        self.share, self._activation = parts.share_of(then=block.down), block.activation
        self.memories: Memories = {}
        own = self.share.of(block.gate.outputs)
        self._inputs = parts.projection(Cut(block.gate, own), block.up and Cut(block.up, own), block.output_gate)
        self._down = parts.projection(Cut(block.down, columns=own))

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        return self._down(activate(self._activation, *self._inputs(x, step.adapted)), step.adapted)[0]


class ExpertsBlock:
    """Each rank holds some of the experts whole."""

    def __init__(self, block: Experts, parts: Parts) -> None:
        self._block, self._gpu, router, count = block, parts.gpu, block.router, block.gate.layout.count
        # Each rank widens its own sum, and so would add the bias once more.
        self.share = WHOLE if block.from_latent and block.from_latent.bias else parts.share_of(count)
        self.memories: Memories = {}
        own = self.own = self.share.of(count)
        self._router, self._router_norm = (
            parts.projection(router.projection, dtype=torch.float32),
            parts.norm(router.norm),
        )
        self._choice_bias, self._expert_scale = parts.vector(router.choice_bias), parts.vector(router.expert_scale)
        self._inputs = parts.projection(Cut(block.gate, experts=own), block.up and Cut(block.up, experts=own))
        self._down = parts.projection(Cut(block.down, experts=own))
        self._to_latent, self._from_latent = (
            each and parts.projection(each) for each in (block.to_latent, block.from_latent)
        )

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        groups, weights = self.route(self.router_logits(x, stream, step), step)
        x = self._to_latent(x, step.adapted)[0] if self._to_latent else x
        inner = activate(self._block.activation, *self._inputs(x, None, groups))
        out = combine(self._down(inner, None, groups)[0], weights)
        return self._from_latent(out, step.adapted)[0] if self._from_latent else out

    def router_logits(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        return self._router(rms_norm(stream, self._router_norm) if self._block.router.norm else x, step.adapted)[0]

    def route(self, logits: torch.Tensor, step: GpuStep) -> tuple[Groups, torch.Tensor]:
        router, live = self._block.router, step.numbers["live"]
        return route(self._gpu, router, logits, self._choice_bias, self._expert_scale, live, self.own)


class ShortConvBlock:
    def __init__(self, block: ShortConv, parts: Parts) -> None:
        self.share = parts.share_of(then=block.out)
        own = self.share.of(block.filter.channels)
        self._inputs = parts.projection(*(Cut(matrix, own) for matrix in (block.value, block.in_gate, block.out_gate)))
        self._filter, self._out = LoadedFilter(block.filter, own, parts), parts.projection(Cut(block.out, columns=own))
        self.memories = self._filter.memories

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        value, in_gate, out_gate = self._inputs(x, step.adapted)
        return self._out(self._filter(value, step, (in_gate, out_gate)), step.adapted)[0]


class DeltaRuleBlock:
    def __init__(self, block: DeltaRule, parts: Parts) -> None:
        share = self.share = parts.share_of(block.key_heads, then=block.out)
        keys, heads = np.array(share.of(block.key_heads, block.key_dim)), share.of(block.value_heads)
        values, key_width = share.of(block.value_heads, block.value_dim), block.key_heads * block.key_dim
        channels = np.concatenate([keys, key_width + keys, 2 * key_width + np.array(values)])
        self._inputs = parts.projection(
            Cut(block.qkv, channels), Cut(block.gate, values), Cut(block.decay, heads), Cut(block.strength, heads)
        )
        self._filter, self._out = (
            LoadedFilter(block.filter, channels, parts),
            parts.projection(Cut(block.out, columns=values)),
        )
        self._rates = parts.floats(np.exp(parts.weights.floats(block.log_rate))[heads])
        self._decay_bias, self._out_norm = parts.vector(block.decay_bias, heads), parts.norm(block.out_norm)
        self._sigmoid_gate = block.sigmoid_gate
        state = Memory(STATE, (len(heads), block.value_dim, block.key_dim), torch.float32)
        self.memories = self._filter.memories | {self: state}

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        qkv, gate, decay, strength = self._inputs(x, step.adapted)
        mixed = self._filter(qkv, step)
        out = delta_rule(mixed, decay, strength, self._rates, self._decay_bias, step.caches[self], step.recurrence)
        return self._out(rms_norm(out, self._out_norm, gate, sigmoid=self._sigmoid_gate), step.adapted)[0]


class LayerInputBlock:
    def __init__(self, block: LayerInput, parts: Parts) -> None:
        self._block, self._gpu, self.share = block, parts.gpu, WHOLE
        self.memories: Memories = {}
        self._gate, self._context, self._out = map(parts.projection, (block.gate, block.context, block.out))
        self._table = block.table and parts.packed([Cut(block.table)])
        self._context_norm = parts.norm(block.context_norm)

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        block, tokens = self._block, step.numbers["tokens"]
        own = rms_norm(self._context(step.embeddings, step.adapted)[0] * block.context_scale, self._context_norm)
        if packed := self._table:
            table = step.once(block.table, lambda: look_up(self._gpu, packed, tokens, step.sampled, 1))
            own.add_(table.narrow(1, block.first_column, block.gate.outputs), alpha=block.table_scale)
        inner = activate(block.activation, self._gate(x, step.adapted)[0], own.mul_(block.mix_scale))
        return self._out(inner, step.adapted)[0]


def load_block(block: Block, parts: Parts) -> LoadedBlock:
    match block:
        case Attention():
            return SparseAttentionBlock(block, parts) if block.indexer else AttentionBlock(block, parts)
        case LatentAttention():
            return LatentAttentionBlock(block, parts)
        case Mlp():
            return MlpBlock(block, parts)
        case Experts():
            return ExpertsBlock(block, parts)
        case ShortConv():
            return ShortConvBlock(block, parts)
        case DeltaRule():
            return DeltaRuleBlock(block, parts)
        case Mamba2():
            return Mamba2Block(block, parts)
        case NgramEmbedding():
            return NgramBlock(block, parts)
        case LayerInput():
            return LayerInputBlock(block, parts)
