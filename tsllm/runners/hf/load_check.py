"""The check at load: a runner must give what the model's own eager forward gives."""

from array import array
from collections.abc import Callable

import torch

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import Runner
from tsllm.runners.hf.modeling.decoder import Decoder, failure_as_unsuited
from tsllm.scheduling.sequence import Sequence, Span

# For each step, the tokens that each of three sequences adds. They sit side by side in changing order,
# continue in chunks and by single tokens, and cross the edge of a block.
_STEPS = ((7, 3, 0), (4, 11, 2), (1, 1, 1), (1, 1, 1), (0, 1, 1), (1, 0, 0), (2, 1, 3))
_BLOCKS_EACH = 2
NUM_BLOCKS = _BLOCKS_EACH * len(_STEPS[0])


class LoadCheck:
    """Make it before anything is switched on in the decoder."""

    def __init__(self, decoder: Decoder, max_positions: int, kv_format: str) -> None:
        self._decoder = decoder
        narrow = decoder.placement.dtype != torch.float32
        self._allowed = 0.1 if narrow else 0.01 if kv_format == "float16" or decoder.is_quantized else 0.001
        random = torch.Generator().manual_seed(0)
        # Special tokens, which some models treat apart, are at the ends of a vocabulary.
        low, high = decoder.vocab_size // 8, decoder.vocab_size // 2 + 1
        lengths = [min(sum(counts), max_positions) for counts in zip(*_STEPS, strict=True)]
        self._tokens = [torch.randint(low, high, (length,), generator=random) for length in lengths]
        with decoder.running(), decoder.precise():
            self._expected = [self._eager(ids.to(decoder.device)) for ids in self._tokens]

    @property
    def is_finite(self) -> bool:
        return all(logits.isfinite().all() for logits in self._expected)

    def confirm(self, runner: Runner) -> None:
        """The runner's cache needs NUM_BLOCKS blocks. Raises UnsuitedError."""
        with failure_as_unsuited(), self._decoder.precise():
            errors = self._errors(runner.run)
        # A near tie may send a token to another expert, so a few rows may differ; a fault shows in most.
        if not (gap := errors.nan_to_num(torch.inf).quantile(0.75, interpolation="lower").item()) <= self._allowed:
            raise UnsuitedError(f"its logits differ from those of the model's own forward by {gap:.1%}")

    def _eager(self, ids: torch.Tensor) -> torch.Tensor:
        return self._decoder(ids, torch.arange(len(ids), device=ids.device), use_cache=False)[0].float().cpu()

    def _errors(self, run: Callable[[list[Span]], object]) -> torch.Tensor:
        sequences = [Sequence(ids.tolist()) for ids in self._tokens]
        for index, sequence in enumerate(sequences):
            sequence.blocks = array("i", range(index, NUM_BLOCKS, len(sequences)))[::-1]
            assert len(sequence.tokens) <= _BLOCKS_EACH * KV_BLOCK
        errors = []
        for number, counts in enumerate(_STEPS):
            spans, expected = [], []
            for index in sorted(range(len(sequences)), reverse=bool(number % 2)):
                sequence, start = sequences[index], sequences[index].num_computed_tokens
                if tokens := sequence.tokens[start : start + counts[index]]:
                    end = sequence.num_computed_tokens = start + len(tokens)
                    spans.append(Span(sequence, start, tokens, min(len(tokens), 2)))
                    expected.append(self._expected[index][end - spans[-1].num_logits : end])
            if spans:
                got, wanted = torch.as_tensor(run(spans)).float().cpu(), torch.cat(expected)
                errors.append((got - wanted).std(-1) / wanted.std(-1).clamp(min=1e-6))
        for sequence in sequences:
            del sequence.blocks[:]
        return torch.cat(errors)
