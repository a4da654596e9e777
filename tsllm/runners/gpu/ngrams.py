"""Hashed n-gram embeddings on a GPU."""

import numpy as np
import torch
import torch.distributed as dist

from tsllm.errors import UnsuitedError
from tsllm.models.blocks import NgramEmbedding
from tsllm.runners.gpu.fixed_filter import FixedFilter
from tsllm.runners.gpu.kernels.ngrams import gate_ngrams, hash_ngrams
from tsllm.runners.gpu.kernels.weights import CHUNK, look_up
from tsllm.runners.gpu.packing import Cut
from tsllm.runners.gpu.parts import WHOLE, Parts
from tsllm.runners.gpu.step import GpuStep


class NgramBlock:
    """Ranks divide the table's rows, and add up what they find. Each has the rest whole."""

    def __init__(self, block: NgramEmbedding, parts: Parts) -> None:
        self._block, self._gpu, self.share = block, parts.gpu, WHOLE
        rank, ranks, table = parts.share.rank, parts.share.ranks, block.table.layout
        own = range(table.outputs * rank // ranks, table.outputs * (rank + 1) // ranks)
        if (table.inputs - 1) // CHUNK * (len(own) + CHUNK) >= 1 << 31:
            raise UnsuitedError(f"a table of {len(own)} n-grams of size {table.inputs} is too large for its kernels")
        self._own_rows = own if ranks > 1 else None
        self._table = parts.packed([Cut(block.table, np.arange(own.start, own.stop) if ranks > 1 else None)])
        self._constants = [torch.tensor(each, device=parts.gpu.device) for each in parts.weights.hashes[block]]
        self._inputs = parts.projection(block.key, block.value)
        self._norms = [parts.norm(norm) for norm in (block.key_norm, block.query_norm, block.filter_norm)]
        taps = np.zeros((block.filter_span, block.filter.channels), np.float32)
        taps[:: block.dilation] = parts.weights.floats(block.filter.taps).reshape(-1, block.filter.width).T
        self._filter = FixedFilter(taps, parts, silu=True)
        self._delay = FixedFilter(np.eye(block.ngram_size)[::-1], parts)  # float32 holds any token exactly
        self.memories = self._filter.memories | self._delay.memories

    def __call__(self, x: torch.Tensor, stream: torch.Tensor, step: GpuStep) -> torch.Tensor:
        keys, values = self._inputs(self._look_up(step), step.adapted)
        gated, normed = gate_ngrams(x, keys, values, self._norms)
        return gated.add_(self._filter(normed, step))

    def _look_up(self, step: GpuStep) -> torch.Tensor:
        block, tokens = self._block, step.numbers["tokens"]
        sampled = step.sampled.index_select(0, (-1 - tokens).clamp(min=0)).clamp(min=0)
        tokens = torch.where(tokens < 0, sampled, tokens)
        recent = self._delay((tokens + 1).float()[:, None].repeat(1, block.ngram_size), step)
        rows = hash_ngrams(recent, self._constants, block.boundary, step.numbers["live"]).flatten()
        if not (own := self._own_rows):
            return look_up(self._gpu, self._table, rows, step.sampled, 1).view(len(tokens), -1)
        nearest = rows.clamp(own.start, own.stop - 1)
        found = look_up(self._gpu, self._table, nearest - own.start, step.sampled, 1)
        dist.all_reduce(found.masked_fill_((nearest != rows)[:, None], 0))
        return found.view(len(tokens), -1)
