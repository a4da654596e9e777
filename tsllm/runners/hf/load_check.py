"""The check at load: a runner must give what the model's own eager forward gives."""

import contextlib
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import Runner, RunnerOutput
from tsllm.runners.hf.modeling.decoder import Decoder, failure_as_unsuited
from tsllm.runners.hf.routing import HeldRouting
from tsllm.scheduling.sequence import Sequence, Span

# For each step, the tokens that each of three sequences adds. They sit side by side in changing order, and cross
# the edges of blocks both within a chunk and by a single token. Over half of the rows lie past the first block.
_STEPS = (
    *((7, 3, 0), (4, 11, 2), (1, 1, 1), (6, 1, 12), (1, 1, 1), (0, 1, 1)),
    *((1, 0, 0), (11, 12, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1), (3, 2, 3)),
)
_BLOCKS_EACH = 3
_LOGITS_EACH = 3  # of a span
_WORST_ROW = 5  # times what is allowed of most rows
_NOISE_MARGIN = 2.5  # times what rounding alone does to the model's own forward
_LOST_ROW = 0.9  # never allowed: a row of zeros has an error of 1
_MOST_REROUTED = 0.25  # of all choices of an expert; rounding changes a few in a hundred
NUM_BLOCKS = _BLOCKS_EACH * len(_STEPS[0])


class _Row(NamedTuple):
    error: float  # relative to the spread of its logits
    kinds: tuple[str, ...]  # the sets of rows that it is one of


class LoadCheck:
    """The model's own logits for a few short sequences. Make it before anything is switched on in the decoder."""

    def __init__(self, decoder: Decoder, max_positions: int, kv_format: str) -> None:
        self._decoder = decoder
        narrow = decoder.placement.dtype != torch.float32
        rounded = kv_format == "float16" or decoder.is_quantized
        self._allowed = 0.1 if narrow else 0.01 if rounded else 0.001
        routed = any(re.search("expert|moe", name) for name, _ in decoder.model.named_modules())
        self._routing = HeldRouting(decoder) if routed else None
        random = torch.Generator().manual_seed(0)
        # Special tokens, which some models treat apart, are at the ends of a vocabulary.
        low, high = decoder.vocab_size // 8, decoder.vocab_size // 2 + 1
        lengths = [min(sum(counts), max_positions) for counts in zip(*_STEPS, strict=True)]
        self._tokens = [torch.randint(low, high, (length,), generator=random) for length in lengths]
        with decoder.running(), decoder.precise():
            self._expected = list(map(self._recorded, range(len(lengths))))
            noise = self._noise() if narrow else torch.zeros(1)
        # In sixteen bits, rounding alone moves a quarter of SmolLM2's rows by 10%, and one by half.
        worst = max(_WORST_ROW * self._allowed, _NOISE_MARGIN * float(noise.max()))
        self._allowed_worst = min(worst, _LOST_ROW)
        self._allowed = max(self._allowed, min(_NOISE_MARGIN * float(noise.quantile(0.75)), _LOST_ROW / 3))

    @property
    def is_finite(self) -> bool:
        return all(logits.isfinite().all() for logits in self._expected)

    def confirm(self, runner: Runner) -> None:
        """Raise UnsuitedError unless the runner gives those logits. Its cache needs NUM_BLOCKS blocks."""
        sequences = [Sequence(ids.tolist()) for ids in self._tokens]
        with failure_as_unsuited(), self._decoder.precise(), self._holding(sequences):
            rows = self._compare(runner.run, sequences)
        if not all(math.isfinite(row.error) for row in rows):
            raise UnsuitedError("some of its logits are not finite")
        errors = sorted(row.error for row in rows)
        gaps = {"a quarter of the rows": errors[(len(errors) - 1) * 3 // 4]}
        # A small fault in paging or batching may spare most rows, but not most of those of the kind that it concerns.
        by_kind = defaultdict(list)
        for row in rows:
            for kind in row.kinds:
                by_kind[kind].append(row.error)
        gaps |= {kind: statistics.median_low(own) for kind, own in by_kind.items()}
        if errors[-1] > self._allowed_worst:
            gaps["one row"] = errors[-1]
        for where, gap in gaps.items():
            if gap > self._allowed:
                raise UnsuitedError(f"its logits differ from those of the model's own forward by {gap:.1%} in {where}")
        if self._routing and (share := self._routing.changed_share) > _MOST_REROUTED:
            raise UnsuitedError(f"{share:.0%} of its choices of experts differ from those of the model's own forward")

    def _eager(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.to(self._decoder.device)
        return self._decoder(ids, torch.arange(len(ids), device=ids.device), use_cache=False)[0].float().cpu()

    def _recorded(self, number: int) -> torch.Tensor:
        with self._routing.recording(number) if self._routing else contextlib.nullcontext():
            return self._eager(self._tokens[number])

    def _holding(self, sequences: list[Sequence]) -> contextlib.AbstractContextManager[None]:
        return self._routing.holding(sequences) if self._routing else contextlib.nullcontext()

    def _noise(self) -> torch.Tensor:
        """Each row's error when some embeddings change in their last bit, after which everything rounds otherwise."""
        decoder, random, errors = self._decoder, torch.Generator().manual_seed(0), []

        def nudge(module: object, given: object, x: torch.Tensor) -> torch.Tensor:
            factors = 1 + torch.finfo(x.dtype).eps / 4 * torch.randn(x.shape, generator=random)
            return (x * factors.to(x.device)).to(x.dtype)

        sequences = [Sequence(ids.tolist()) for ids in self._tokens]
        with decoder.model.get_input_embeddings().register_forward_hook(nudge), self._holding(sequences):
            for sequence, ids, expected in zip(sequences, self._tokens, self._expected, strict=True):
                decoder.spans = [Span(sequence, 0, sequence.tokens, len(ids))]
                errors.append(_errors(self._eager(ids), expected))
        decoder.spans = []
        return torch.cat(errors).nan_to_num(0, 0)

    def _compare(self, run: Callable[[list[Span]], RunnerOutput], sequences: list[Sequence]) -> list[_Row]:
        for index, sequence in enumerate(sequences):
            sequence.use_blocks(reversed(range(index, NUM_BLOCKS, len(sequences))))
            assert len(sequence.tokens) <= _BLOCKS_EACH * KV_BLOCK
        rows: list[_Row] = []
        for number, counts in enumerate(_STEPS):
            spans, expected, kinds = [], [], []
            for index in sorted(range(len(sequences)), reverse=bool(number % 2)):
                sequence, start = sequences[index], sequences[index].num_computed_tokens
                if tokens := sequence.tokens[start : start + counts[index]]:
                    end = sequence.num_computed_tokens = start + len(tokens)
                    spans.append(Span(sequence, start, tokens, min(len(tokens), _LOGITS_EACH)))
                    expected.append(self._expected[index][end - spans[-1].num_logits : end])
                    size = "single tokens" if len(tokens) == 1 else "chunks"
                    positions = range(end - spans[-1].num_logits, end)
                    kinds += [(f"sequence {index}", f"KV block {at // KV_BLOCK}", size) for at in positions]
            if spans:
                errors = _errors(torch.as_tensor(run(spans).logits).float().cpu(), torch.cat(expected))
                rows += map(_Row, errors.tolist(), kinds)
        for sequence in sequences:
            del sequence.blocks[:]
        return rows


def _errors(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    return (got - wanted).std(-1) / wanted.std(-1).clamp(min=1e-6)
