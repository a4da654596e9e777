"""One forward of the whole model for each step."""

import itertools
from typing import Any

import torch

from tsllm.runners.base import RunnerOutput
from tsllm.runners.hf.modeling.decoder import Decoder
from tsllm.runners.hf.packed.attention import PagedAttention
from tsllm.runners.hf.packed.batch import Batch
from tsllm.runners.hf.packed.layers import PAGED, AttentionCall
from tsllm.scheduling.sequence import Span


class PackedRunner:
    def __init__(self, decoder: Decoder, layers: list[AttentionCall], attention: PagedAttention) -> None:
        self.vocab_size, self.decoder = decoder.vocab_size, decoder
        self._num_layers = len(layers)
        self._attention = attention
        decoder.use_attention(PAGED)

    def run(self, spans: list[Span]) -> RunnerOutput:
        with self.decoder.running():
            logits = self.forward(Batch.of(spans, self.decoder.device))
        return RunnerOutput(logits[: sum(span.num_logits for span in spans)])

    def forward(self, batch: Batch) -> torch.Tensor:
        calls = itertools.count()

        def attend(query: Any, key: Any, value: Any, attention_mask: Any = None, s_aux: Any = None, **_: Any) -> Any:
            tensors = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
            return self._attention(batch, next(calls), *tensors, s_aux)[None]

        options = {"position_ids": batch.positions[None], "use_cache": False, "tsllm_attend": attend}
        self.decoder.spans = batch.spans
        logits, _ = self.decoder(batch.tokens, batch.keep, **options)
        if (count := next(calls)) != self._num_layers:
            raise RuntimeError(f"The model called attention {count} times, and {self._num_layers} times at load.")
        return logits
