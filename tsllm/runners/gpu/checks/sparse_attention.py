"""Sparse attention, in four parts, none of which depends on how rounding settles a near tie between two groups.

They are the whole block with room for every group, the indexer's queries and keys, its choice among made-up keys whose
scores are exact, and attention to a choice that is given.
"""

import copy
from array import array
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from dataclasses import replace

import torch
import torch.nn.functional as F

from tsllm.models.blocks import Attention
from tsllm.native.abi import KV_BLOCK, round_up
from tsllm.runners.bounds import rounding_bound
from tsllm.runners.gpu.checks.judge import ReferenceTensors, fault, judge
from tsllm.runners.gpu.checks.steps import CheckStage, CheckSteps, Own
from tsllm.runners.gpu.inputs import slots_name
from tsllm.runners.gpu.kernels.sparse_attention import unsplit_tokens
from tsllm.runners.gpu.model import GpuModel, run_block
from tsllm.runners.gpu.sparse_attention import SparseAttentionBlock
from tsllm.runners.gpu.step import GpuStep
from tsllm.runners.reference import ops as reference
from tsllm.runners.reference.indexer import group_scores, passed_over
from tsllm.scheduling.sequence import Sequence, Span

_LONGEST = 20_000  # keys: at four to a group, their scores are several tiles
_SHARP_SCORE = 16.0
_LEAST_SIZE = 0.005  # of a result; values have a size of 1


class SparseAttentionCheck:
    def __init__(
        self,
        model: GpuModel,
        block: Attention,
        loaded: SparseAttentionBlock,
        references: Listed[ReferenceTensors],
        steps: CheckSteps,
        max_length: int,
    ) -> None:
        assert block.indexer
        self._model, self._block, self._indexer, self._loaded = model, block, block.indexer, loaded
        self._references, self._steps, self._random = references, steps, torch.Generator().manual_seed(0)
        tokens = torch.tensor([token for span in steps.whole for token in span.tokens])
        self._x = references[1].rounded(self._noise(len(tokens), model.description.hidden))
        self._whole = reference.ReferenceStep(steps.whole, tokens, self._x)
        self._first_sparse = (block.indexer.top_groups + 1) * block.indexer.group_size  # of the lengths
        self._length = min(max_length, max(_LONGEST, 2 * self._first_sparse))
        self._table = torch.randperm(-(-self._length // KV_BLOCK), generator=self._random)

    def parts(self) -> Iterator[tuple[str, Callable[[], Iterator[str]]]]:
        yield "Attention", self._block_faults
        yield "indexer", self._index_faults
        yield "choice", self._choice_faults
        yield "long attention", self._attention_faults

    def _block_faults(self) -> Iterator[str]:
        loaded, x, block = copy.copy(self._loaded), self._x, replace(self._block, indexer=None)
        loaded.top_groups = max(loaded.top_groups, len(x) // self._indexer.group_size)
        expected = (each.rounded(reference.Blocks(each).run(block, x, x, self._whole)) for each in self._references)
        results = self._steps.results(lambda own, step: run_block(loaded, own(x), own(x), step))
        return judge("Attention", self._model.gpu, expected, results)

    def _index_faults(self) -> Iterator[str]:
        """Each token's queries, and then the cached key of the group that it completes."""
        block, indexer, x, size = self._block, self._indexer, self._x, self._indexer.group_size

        def expect(tensors: ReferenceTensors) -> torch.Tensor:
            plain, keys = reference.Blocks(tensors), torch.zeros(len(x), indexer.head_dim)
            projected = tensors.linear(indexer.key, x)
            for span, rows in self._whole.split(torch.arange(len(x))):
                keys[rows[size - 1 :: size]] = plain.group_keys(block, projected[rows], span, self._whole)
            return tensors.rounded(torch.cat([plain.index_queries(block, x, self._whole).flatten(1), keys], 1))

        def compute(own: Own, step: GpuStep) -> torch.Tensor:
            queries, slots = self._loaded.index(own(x), step), step.numbers[slots_name(block.cache_group)]
            keys = step.caches[indexer].flatten(0, 1).index_select(0, slots // size)
            return torch.cat([queries, keys.masked_fill((slots % size < size - 1)[:, None], 0)], 1)

        return judge("indexer", self._model.gpu, map(expect, self._references), self._steps.results(compute))

    def _choice_faults(self) -> Iterator[str]:
        """Small whole numbers have exact scores, and many ties."""
        indexer, page = self._indexer, KV_BLOCK // self._indexer.group_size
        keys = self._noise(len(self._table) * page, indexer.head_dim).round()
        cache = self._paged(keys.unflatten(0, (-1, page)))
        for positions, step, place in self._long_steps():
            queries = self._noise(len(positions), indexer.heads, indexer.head_dim).round()
            chosen = self._loaded.choose(place(queries.flatten(1)), cache, step).cpu()
            for position, scores, got in zip(positions.tolist(), group_scores(queries, keys), chosen, strict=False):
                if position + 1 >= self._first_sparse and not got.long().equal(self._best(scores, position)):
                    yield fault("indexer", f"at position {position} of made-up keys: it chooses other groups")

    def _attention_faults(self) -> Iterator[str]:
        loaded, size, dtype = self._loaded, self._block.head_dim, self._model.gpu.dtype
        shape, top = (round_up(self._length, KV_BLOCK), loaded.kv_heads, size), self._indexer.top_groups
        keys = (F.normalize(self._noise(*shape), dim=2) * size**0.5).to(dtype).float()
        values = self._noise(*shape).to(dtype).float()
        cache = self._paged(torch.stack([keys, values], 2).unflatten(0, (-1, KV_BLOCK)).permute(0, 2, 3, 1, 4))
        for positions, step, place in self._long_steps():
            chosen = torch.zeros(len(step.numbers["positions"]), top, dtype=torch.int32)
            cases = []
            for row, position in enumerate(positions.tolist()):
                best = self._best(self._noise(len(keys) // self._indexer.group_size), position)
                chosen[row, : len(best)] = best * (position + 1 >= self._first_sparse)  # or it must not be read
                cases.append(self._probe(keys, values, best, position, row))
            queries, expected = (torch.stack(each) for each in zip(*cases, strict=True))
            gate = place(self._noise(len(queries), loaded.heads * size)) if self._block.gate else None
            got = loaded.attend_to(chosen.to(cache.device), place(queries.flatten(1)), cache, gate, step).float()
            got = (got if gate is None else got / gate.float().sigmoid())[: len(queries)].cpu().view(expected.shape)
            sizes = expected.norm(dim=2).clamp(min=_LEAST_SIZE * size**0.5)
            errors = ((got - expected).norm(dim=2) / sizes).nan_to_num(torch.inf, torch.inf).amax(1)
            if (error := errors.max()) > rounding_bound(dtype):
                yield fault("Attention", f"by {error:.1%} at position {positions[errors.argmax()]} of made-up keys")

    def _probe(
        self, keys: torch.Tensor, values: torch.Tensor, groups: torch.Tensor, position: int, turn: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One token's queries and their result. A quarter weigh all keys. The others point at one key that they see
        and at the key after it, so that a key too few or too many changes the whole result."""
        group, heads, size = self._indexer.group_size, torch.arange(self._loaded.heads), self._block.head_dim
        whole = (groups[:, None] * group + torch.arange(group)).flatten()
        seen = torch.cat([whole, torch.arange((position + 1) // group * group, position + 1)])
        kinds, kv_heads = (heads + turn) % 4, heads // (self._loaded.heads // self._loaded.kv_heads)
        inside = seen[torch.tensor([0, 0, len(whole) - 1, -1])[kinds]]
        sharp = keys[inside, kv_heads] + keys[(inside + 1).clamp(max=len(keys) - 1), kv_heads]
        flat = self._noise(len(heads), size) / size**0.5
        queries = torch.where(kinds[:, None] > 0, sharp * _SHARP_SCORE / size, flat)
        queries = (queries / self._block.scale).to(self._model.gpu.dtype).float()
        grouped = queries.unflatten(0, (self._loaded.kv_heads, -1))
        weights = (torch.einsum("hqd,khd->hqk", grouped, keys[seen]) * self._block.scale).softmax(2)
        return queries, torch.einsum("hqk,khd->hqd", weights, values[seen]).flatten(0, 1)

    def _best(self, scores: torch.Tensor, position: int) -> torch.Tensor:
        """The groups that the reference chooses, in order."""
        size = self._indexer.group_size
        unseen = passed_over(self._indexer, scores[None], torch.tensor([position]), len(scores) * size)[0]
        return (~unseen[::size][: (position + 1) // size]).nonzero()[:, 0]

    def _long_steps(self) -> Iterator[tuple[torch.Tensor, GpuStep, Own]]:
        """A lone token, whose keys are split most; tokens around the budget's edge; and enough to split none."""
        end, edge, many = self._length, self._first_sparse, unsplit_tokens(self._model.gpu)
        singles = [(each, 1) for each in (1, edge - 1, edge, end - 1)]
        plan = [[(end - 2, 1)], singles, [(end, many), (3, 2), (edge + 2, 5)]]
        steps = [[self._span(*each) for each in spans] for spans in plan]
        stage = CheckStage(self._model, steps)
        for spans in steps:
            yield reference.ReferenceStep(spans, self._x, self._x).positions, *stage.enter(spans)

    def _span(self, end: int, count: int) -> Span:
        """Its table has only the blocks that it needs, so that reading another span's table shows."""
        end = max(1, min(end, self._length))
        sequence, start = Sequence(()), max(0, end - count)
        sequence.use_blocks(self._table[: -(-end // KV_BLOCK)].tolist())
        return Span(sequence, start, array("i", [0] * (end - start)), 0)

    def _paged(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks[self._table.argsort()].contiguous().to(self._model.gpu.device, self._model.gpu.dtype)

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random)
