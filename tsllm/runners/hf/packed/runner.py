"""The packed runner: one forward of the whole model for each step, with all of the step's tokens in one row."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from tsllm.runners.base import RunnerOutput
from tsllm.runners.hf.modeling.decoder import Decoder
from tsllm.runners.hf.packed.attention import PagedAttention
from tsllm.runners.hf.packed.batch import Batch
from tsllm.runners.hf.packed.layers import PAGED, AttentionCall
from tsllm.scheduling.sequence import Span


class PackedForward:
    """The decoder, with our attention in place of its own."""

    def __init__(self, decoder: Decoder, num_layers: int) -> None:
        self._decoder, self._num_layers = decoder, num_layers
        decoder.use_attention(PAGED)

    def __call__(
        self,
        spans: list[Span],
        tokens: torch.Tensor,
        positions: torch.Tensor,
        keep: torch.Tensor,
        attention: Callable[..., torch.Tensor],
    ) -> torch.Tensor:
        """The logits of the rows in `keep`. `attention` takes a layer's number, queries, keys, values and sinks."""
        calls = itertools.count()

        def attend(query: Any, key: Any, value: Any, attention_mask: Any = None, s_aux: Any = None, **_: Any) -> Any:
            tensors = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
            return attention(next(calls), *tensors, s_aux)[None]

        self._decoder.spans = spans
        logits, _ = self._decoder(tokens, keep, position_ids=positions[None], use_cache=False, tsllm_attend=attend)
        if (count := next(calls)) != self._num_layers:
            raise RuntimeError(f"The model called attention {count} times, and {self._num_layers} times at load.")
        return logits


class PackedRunner:
    """With the native core's attention, or plain torch's. gpu_runner.py has the one with Triton's."""

    def __init__(self, decoder: Decoder, layers: list[AttentionCall], attention: PagedAttention) -> None:
        self.vocab_size, self.decoder = decoder.vocab_size, decoder
        self._model, self._attention = PackedForward(decoder, len(layers)), attention

    def run(self, spans: list[Span]) -> RunnerOutput:
        with self.decoder.running():
            batch = Batch.of(spans, self.decoder.device)
            attention = functools.partial(self._attention, batch)
            logits = self._model(spans, batch.tokens, batch.positions, batch.keep, attention)
        return RunnerOutput(logits[: sum(span.num_logits for span in spans)])
