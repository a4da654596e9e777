"""The checks at load: each kind of block against the plain twin, and each graph against the pass that it recorded.

The twin runs on the CPU in float32, so it gets one block of each kind, with its real weights and random inputs. The
card gets the same rows in steps of every size that has kernels of its own.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace

import torch
import torch.nn.functional as F

from tsllm.checkpoints.parameters import Parameter
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Attention, Block, Experts, LayerInput, Matrix, Norm, Vector
from tsllm.models.rope import Rope
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.gpu.blocks import LoadedBlock
from tsllm.runners.gpu.inputs import LEAST_SPLIT, Bounds, Shape
from tsllm.runners.gpu.kernels.norms import rms_norm
from tsllm.runners.gpu.model import GpuModel, LoadedResidual, run_block
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.runners.gpu.step import Step
from tsllm.runners.gpu.trials import Trial
from tsllm.runners.reference import blocks as twin
from tsllm.runners.reference.tensors import LazyTensors
from tsllm.scheduling.sequence import Span

# The tokens that each of three sequences adds in each step. The first grows long enough for its keys to be split.
STEPS = ((2 * LEAST_SPLIT - 37, 3, 0), (35, 11, 2), (1, 1, 1), (1, 9, 3), (1, 1, 1), (1, 0, 1))
_MOST_LOGITS = sum(map(sum, STEPS))  # rows: further ones are padding
_HEAD_ROWS = 2048  # of the vocabulary, that the twin reads


class _Given(twin.Blocks):
    """The twin's residual sum, of results that are given."""

    results: Iterator[torch.Tensor]

    def run(self, block: Block, x: torch.Tensor, residual: torch.Tensor, step: twin.Step) -> torch.Tensor:
        return next(self.results)


class KernelCheck:
    """Every rank must run it, since blocks add up their results."""

    def __init__(self, model: GpuModel, max_length: int, max_tokens: int = 0) -> None:
        self._model, self._card, parts, description = model, model.card, model.parts, model.description
        self._tensors = LazyTensors(parts.weights, parts.runtime, parts.adapters)
        lengths = [min(sum(counts), max_length) for counts in zip(*STEPS, strict=True)]
        vocab = min(description.vocab, _HEAD_ROWS)
        trial = Trial(lengths, vocab, adapters=model.needs.adapters, has_states=model.needs.has_states)
        trial.sequences[0].whole_runs = (range(min(STEPS[0][0], lengths[0], 2 * KV_BLOCK + 5)),)
        bounds = Bounds(max(sum(lengths), max_tokens), len(lengths), len(lengths), max(lengths))
        self._runner = GpuRunner(model, bounds, trial.sizes)
        firsts = dict(zip(trial.sequences, itertools.accumulate([0, *lengths]), strict=False))
        self._steps: list[tuple[list[Span], torch.Tensor, Shape | None]] = []  # with its rows of the twin's one step
        for spans in filter(None, trial.steps(STEPS)):
            rows = [firsts[span.sequence] + span.position + torch.arange(len(span.tokens)) for span in spans]
            self._steps.append((spans, torch.cat(rows), None))
        # Each of many experts meets few tokens, so only the padding of far larger steps calls for their larger tiles.
        sizes = {size for size in (min(1024, max_tokens), max_tokens) if size > sum(lengths)}
        self._steps += [(*self._steps[0][:2], Shape(size, True)) for size in sorted(sizes)]
        self._owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        self._tensors.row_adapters = torch.tensor([sequence.adapter for sequence in trial.sequences])[self._owners]
        tokens = torch.tensor([token for sequence in trial.sequences for token in sequence.tokens])
        embeddings = self._tensors.look_up(description.embedding, tokens) * description.embedding_scale
        self._whole, self._random = twin.Step(trial.whole(), tokens, embeddings), torch.Generator().manual_seed(0)
        rounds_inputs = any(slot.weight.quantization == "fp8" for slot in parts.weights.slots)
        self._allowed = 0.2 if rounds_inputs else 0.001 if self._card.dtype == torch.float32 else 0.08

    def confirm(self) -> None:
        """Raise UnsuitedError, which names the kernel, unless all agree. No rank stops before the others."""
        faults = list(self._faults())
        if faults:
            raise UnsuitedError(faults[0])

    def _faults(self) -> Iterator[str]:
        model, weights = self._model, self._model.parts.weights
        yield from self._compare("embedding", self._whole.embeddings, lambda _, step: _embedded(model, step))
        loaded = {
            branch.block: (block, branch.norm)
            for residual in model.residuals
            for branch, block in zip(residual.described.branches, residual.blocks, strict=True)
        }
        # The last of each kind: a model's first layer often has outliers that sixteen bits blur.
        for block in {_kind(block, weights): block for block in loaded}.values():
            feeds = (a for a in model.description.attentions if isinstance(block, Attention) and a.cache == block.cache)
            chain = list(dict.fromkeys([next(feeds, block), block]))  # with the block whose keys it reads
            yield from self._block_faults({each: loaded[each][0] for each in chain}, loaded[block][1])
        sums = {
            (_kind(replace(each.described, branches=()), weights), len(each.blocks)): index
            for index, each in enumerate(model.residuals)
        }
        for index in sums.values():
            yield from self._sum_faults(index, model.residuals[index])
        if model.has_head and model.description.head:
            yield from self._head_faults(model.description.head)

    def _block_faults(self, chain: dict[Block, LoadedBlock], norm: Norm | None) -> Iterator[str]:
        stream = self._noise()
        x = self._rounded(self._tensors.norm(norm, stream))
        plain = twin.Blocks(self._tensors)
        *_, expected = [plain.run(block, x, stream, self._whole) for block in chain]

        def compute(own: Callable[[torch.Tensor], torch.Tensor], step: Step) -> torch.Tensor:
            self._model.embed(step)
            return [run_block(block, own(x), own(stream), step) for block in chain.values()][-1]

        last = list(chain)[-1]
        yield from self._compare(type(last).__name__, expected, compute, has_outliers=isinstance(last, Experts))

    def _sum_faults(self, index: int, residual: LoadedResidual) -> Iterator[str]:
        model = self._model
        stream, *outs = (self._noise() for _ in range(1 + len(residual.blocks)))
        plain = _Given(self._tensors)
        plain.results = iter(outs)
        total = plain.add(residual.described, stream, self._whole) * residual.total_scale
        following = [each.described.branches[0].norm for each in model.residuals[index + 1 :]]
        normed = self._tensors.norm([*following, model.description.final_norm][0], total)

        def compute(own: Callable[[torch.Tensor], torch.Tensor], step: Step) -> torch.Tensor:
            new, fused = residual.add(own(stream), list(map(own, outs)), model.next_norms[index])
            return torch.cat([new, fused, rms_norm(new, model.next_norms[index])], 1)

        yield from self._compare("norm", torch.cat([total, normed, normed], 1), compute)

    def _head_faults(self, head: Matrix) -> Iterator[str]:
        x, description, rows = self._noise(), self._model.description, min(head.outputs, _HEAD_ROWS)
        bias = self._model.parts.weights.bias(head)
        logits = F.linear(x, self._tensors.rows(head, 0, rows), None if bias is None else torch.tensor(bias[:rows]))
        logits *= description.logit_scale
        if cap := description.logit_softcap:
            logits = cap * torch.tanh(logits / cap)
        yield from self._compare(
            "head", logits, lambda own, _: self._model.logits(own(x)[:_MOST_LOGITS], None)[:, :rows]
        )

    def _compare(
        self,
        name: str,
        expected: torch.Tensor,
        compute: Callable[[Callable[[torch.Tensor], torch.Tensor], Step], torch.Tensor],
        *,
        has_outliers: bool = False,
    ) -> Iterator[str]:
        """`compute` gets what picks a step's own rows of a tensor. A near tie may send a row to another expert."""
        sizes = expected.norm(dim=1).clamp(min=max(1e-20, expected.norm(dim=1).median()))
        by_kind: dict[str, list[torch.Tensor]] = {}
        for spans, rows, padded in self._steps:
            shape, _ = self._runner.prepare(spans, None, padded)

            def own(whole: torch.Tensor, rows: torch.Tensor = rows, shape: Shape = shape) -> torch.Tensor:
                return F.pad(whole[rows], (0, 0, 0, shape.tokens - len(rows))).to(self._card.device, self._card.dtype)

            got = compute(own, Step(self._runner.buffers, shape, self._runner.caches))[: len(rows)].float().cpu()
            errors = ((got - expected[rows]).norm(dim=1) / sizes[rows]).nan_to_num(torch.inf)
            for span, own_errors in zip(spans, errors.split([len(span.tokens) for span in spans]), strict=True):
                size = "single tokens" if len(span.tokens) == 1 else f"a step of {shape.tokens} tokens"
                where = f"{size} of a {'long' if len(span.sequence.tokens) > LEAST_SPLIT else 'short'} sequence"
                by_kind.setdefault(where, []).append(own_errors)
        for where, parts in by_kind.items():
            errors = torch.cat(parts)
            is_blurred = has_outliers or self._card.dtype != torch.float32
            error = errors.median() if is_blurred and errors.isfinite().all() else errors.max()
            if error > self._allowed:
                yield f"its {name} kernels differ from the plain twin by {error:.1%} on {where}"

    def _noise(self) -> torch.Tensor:
        return self._rounded(torch.randn(len(self._owners), self._model.description.hidden, generator=self._random))

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self._card.dtype).float()


def _embedded(model: GpuModel, step: Step) -> torch.Tensor:
    model.embed(step)
    return step.embeddings


def _kind(part: object, weights: DescribedWeights) -> object:
    """All of a part that decides which kernels run, and none of the names that tell layers apart."""
    match part:
        case Parameter():
            return part.shape, weights.slot(part).weight.format
        case Matrix():
            return part.layout, bool(part.bias), _kind(part.weight, weights)
        case Vector():
            return part.size
        case Attention(cache=cache) if cache:
            return _kind(replace(part, cache=0), weights)
        case LayerInput(first_column=column) if column:
            return _kind(replace(part, first_column=0), weights)
    if is_dataclass(part) and not isinstance(part, Rope):
        return type(part), *(_kind(getattr(part, field.name), weights) for field in fields(part))
    return part


class GraphCheck:
    """Runs a step of every shape, which compiles its kernels, and keeps the results for the graphs to give too."""

    def __init__(self, runner: GpuRunner, max_length: int) -> None:
        self._runner, needs, bounds = runner, runner.model.needs, runner.packer.bounds
        lengths = [min(length, max_length) for length in (70, 41, 23)][: min(bounds.sequences, bounds.logits)]
        self._trial = Trial(lengths, runner.vocab_size, adapters=needs.adapters, has_states=needs.has_states)
        self.sizes = self._trial.sizes
        self._expected: list[torch.Tensor] = []

    def run_plainly(self) -> None:
        self._expected = list(self._results())

    @property
    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self._expected)

    def confirm(self) -> None:
        results = zip(self._runner.packer.shapes, list(self._results()), self._expected, strict=True)
        for shape, got, expected in results:
            if not (error := (got - expected).norm() / expected.norm().clamp(min=1e-20)) <= 0.1:
                raise UnsuitedError(f"the graph for {shape.tokens} tokens differs from its own kernels by {error:.1%}")

    def _results(self) -> Iterator[torch.Tensor]:
        runner, shapes, sequences = self._runner, self._runner.packer.shapes, len(self._trial.sequences)
        counts = (
            [max(1, min(19, shape.tokens - 2)) if shape.is_mixed else 1, 1, 1][: min(sequences, shape.tokens)]
            for shape in shapes
        )
        for shape, spans in zip(shapes, self._trial.steps(counts), strict=True):
            runner.prepare(spans, None, shape)
            hidden = runner.compute(shape)
            if runner.model.has_head:  # for its kernels to be compiled too
                rows = hidden[: min(shape.tokens, len(hidden))]
                runner.model.logits(rows, runner.buffers.section(shape, "adapted_logits"))
            yield hidden[: len(spans)].float().cpu().clone()
