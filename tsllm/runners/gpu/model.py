"""A whole description on a GPU: from a step's numbers to hidden states, and from those to logits."""

from collections import Counter
from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tsllm.models.blocks import Residual
from tsllm.runners.gpu.attention import AttentionBlock
from tsllm.runners.gpu.hyper_connections import LoadedConnection
from tsllm.runners.gpu.inputs import Needs
from tsllm.runners.gpu.kernels.hyper_connections import inject_streams
from tsllm.runners.gpu.kernels.norms import NO_NORM, LoadedNorm, add_norm, rms_norm
from tsllm.runners.gpu.kernels.weights import look_up
from tsllm.runners.gpu.latent_attention import LatentAttentionBlock
from tsllm.runners.gpu.modules import LoadedBlock, load_block
from tsllm.runners.gpu.packing import Cut
from tsllm.runners.gpu.parts import WHOLE, Parts
from tsllm.runners.gpu.step import GpuStep
from tsllm.scheduling.cache_specs import STATE


def run_block(block: LoadedBlock, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
    """Its result on all ranks together."""
    out = block(x, stream, step)
    if block.share != WHOLE:
        dist.all_reduce(out := out.contiguous())
    return out


class LoadedResidual:
    """One kernel adds its branches to the stream, and applies the norm that comes next."""

    def __init__(self, residual: Residual, parts: Parts, total_scale: float, image_part: int) -> None:
        """`image_part` is the part of images' embeddings that is added after it, or 0."""
        self.described, self.total_scale, self.image_part = residual, total_scale, image_part
        self.blocks = [load_block(branch.block, parts) for branch in residual.branches]
        self.norms = [parts.norm(branch.norm) for branch in residual.branches]
        self._post_norms = [parts.norm(branch.post_norm) for branch in residual.branches]
        self._post_norm, self._sum_norm = parts.norm(residual.post_norm), parts.norm(residual.sum_norm)
        self.connection = residual.hyper_connection and LoadedConnection(residual.hyper_connection, parts)

    def __call__(
        self, stream: torch.Tensor, normed: torch.Tensor, step: GpuStep, next_norm: LoadedNorm
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`normed` is the stream after the first branch's norm."""
        if self.connection:
            mixed, logits = self.connection(stream, step)
            stream = inject_streams(stream, [run_block(block, mixed, mixed, step) for block in self.blocks], logits)
            return stream, stream
        outs = [
            run_block(block, normed if norm is self.norms[0] else rms_norm(stream, norm), stream, step)
            for block, norm in zip(self.blocks, self.norms, strict=True)
        ]
        if step.given is None or not self.image_part:
            return self.add(stream, outs, next_norm)
        stream = self.add(stream, outs, NO_NORM)[0]
        added = stream.add(step.given[:, self.image_part], alpha=self.total_scale)
        stream = torch.where(step.numbers["is_given"][:, None] > 0, added, stream)
        return stream, rms_norm(stream, next_norm)

    def add(
        self, stream: torch.Tensor, outs: Sequence[torch.Tensor], next_norm: LoadedNorm
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return add_norm(
            stream,
            list(zip(outs, self._post_norms, strict=True)),
            post_norm=self._post_norm,
            scale=self.described.scale,
            sum_norm=self._sum_norm,
            total_scale=self.total_scale,
            next_norm=next_norm,
        )


class GpuModel:
    """The weights, without any cache. Of several ranks, only the first has the head."""

    def __init__(self, parts: Parts, *, takes_images: bool = False) -> None:
        description = self.description = parts.weights.description
        self.parts, self.gpu = parts, parts.gpu
        self._embedding = parts.packed([Cut(description.embedding)])
        self._positions, self._segments = parts.vector(description.positions), parts.vector(description.segments)
        self._embedding_norm = parts.norm(description.embedding_norm)
        self.residuals = []
        for number, layer in enumerate(description.layers, 1):
            scale = parts.weights.floats(layer.scale).item() if layer.scale else 1.0
            self.residuals += [LoadedResidual(residual, parts, 1.0, 0) for residual in layer.residuals[:-1]]
            image_part = number if number <= description.image_layers else 0
            self.residuals.append(LoadedResidual(layer.residuals[-1], parts, scale, image_part))
        self.next_norms = [*(residual.norms[0] for residual in self.residuals[1:]), parts.norm(description.final_norm)]
        self.stream_mixer = description.stream_mixer and LoadedConnection(description.stream_mixer, parts)
        self._head = parts.projection(description.head) if description.head and parts.share.rank == 0 else None
        self._projection = description.projection and parts.projection(description.projection)

        blocks = [block for residual in self.residuals for block in residual.blocks]
        attentions = [block for block in blocks if isinstance(block, AttentionBlock | LatentAttentionBlock)]
        self.is_divided = any(block.share != WHOLE for block in blocks)
        self.memories = {key: memory for block in blocks for key, memory in block.memories.items()}
        self.given_shape = (1 + description.image_layers, description.hidden) if takes_images else None
        has_details = any(rope.axes for rope in description.ropes) or any(a.looks_ahead for a in description.attentions)
        self.needs = Needs.of(
            self.gpu,
            [block.chunk_tokens for block in attentions],
            [block.kv_heads for block in attentions],
            paged_groups=description.paged_groups,
            has_states=self.block_bytes[STATE] > 0,
            has_details=has_details or takes_images,
            has_indexer=any(block.indexer for block in description.attentions),
            adapters=len(parts.adapters),
        )

    @property
    def has_head(self) -> bool:
        return self._head is not None

    @property
    def block_bytes(self) -> Counter[str]:
        """The size of one block in each cache group."""
        sizes = Counter[str]()
        for each in self.memories.values():
            sizes[each.group] += prod(each.shape) * each.dtype.itemsize
        return sizes

    def embed(self, step: GpuStep) -> torch.Tensor:
        description, numbers = self.description, step.numbers
        x = look_up(self.gpu, self._embedding, numbers["tokens"], step.sampled, description.embedding_scale)
        if step.given is not None:
            x = torch.where(numbers["is_given"][:, None] > 0, step.given[:, 0], x)
        step.embeddings = x
        if self._segments is not None:
            x = x + self._segments.view(-1, description.hidden).index_select(0, numbers["segments"])
        if self._positions is not None:
            positions = self._positions.view(-1, description.hidden)[description.first_position :]
            x = x + positions.index_select(0, numbers["positions"])
        if (norm := self._embedding_norm).weight is not None:
            x = F.layer_norm(x.float(), x.shape[1:], norm.weight, norm.bias, norm.eps)
        return x.to(self.gpu.dtype)

    def forward(self, step: GpuStep) -> torch.Tensor:
        """Every token's last hidden state."""
        stream = self.embed(step)
        stream = stream.repeat(1, self.description.streams) if self.stream_mixer else stream
        normed = rms_norm(stream, self.residuals[0].norms[0])
        for residual, next_norm in zip(self.residuals, self.next_norms, strict=True):
            stream, normed = residual(stream, normed, step, next_norm)
        normed = self.stream_mixer(stream, step)[0] if self.stream_mixer else normed
        return self._projection(normed, step.adapted)[0] if self._projection else normed

    def logits(self, hidden: torch.Tensor, adapted: torch.Tensor | None) -> torch.Tensor:
        assert self._head
        (logits,), scale, cap = (
            self._head(hidden, adapted),
            self.description.logit_scale,
            self.description.logit_softcap,
        )
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)
