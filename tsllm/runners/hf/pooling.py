"""Embedders, rerankers and classifiers with no description, on transformers' modules. Each span is a whole text."""

import inspect
from collections.abc import Iterator

import numpy as np
import torch

from tsllm.runners.base import RunnerOutput
from tsllm.runners.hf.modeling.decoder import Decoder
from tsllm.scheduling.sequence import Span

_LEAST_FILL = 0.8  # of a row of a padded batch


class PoolingRunner:
    """Gives hidden states, or for a model with a head each text's scores as its one state."""

    def __init__(self, decoder: Decoder) -> None:
        self.vocab_size, self._decoder, model = decoder.vocab_size, decoder, decoder.model
        self._scores, self._answers = decoder.architecture.task != "embed", decoder.architecture.task == "tokens"
        self._padding = getattr(model.config, "pad_token_id", None)
        # An LM head is read at the last position, and BART's head needs as many end tokens in every row.
        self._is_batched = self._padding is not None and not (
            self._answers or (self._scores and getattr(model.config, "is_encoder_decoder", False))
        )
        self._keywords = inspect.signature(model.forward).parameters
        self._has_segments = "token_type_ids" in self._keywords and getattr(model.config, "type_vocab_size", 0) > 1
        if (
            model._supports_sdpa
            and model._can_set_attn_implementation()
            and not getattr(model.config, "attn_logit_softcapping", None)
        ):
            decoder.use_attention("sdpa")

    def run(self, spans: list[Span]) -> RunnerOutput:
        results = {}
        with self._decoder.running():
            for batch in self._batches(spans):
                for span, rows in zip(batch, self._forward(batch), strict=True):
                    end = len(span.tokens)
                    results[span.sequence] = rows[None] if self._scores else rows[end - span.num_logits : end]
        return RunnerOutput(hidden_states=np.concatenate([results[span.sequence] for span in spans]))

    def _batches(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Texts of like length, the longest first."""
        batch: list[Span] = []
        for span in sorted(spans, key=lambda span: -len(span.tokens)):
            if batch and (not self._is_batched or len(span.tokens) < _LEAST_FILL * len(batch[0].tokens)):
                yield batch
                batch = []
            batch.append(span)
        yield batch

    def _forward(self, batch: list[Span]) -> np.ndarray:
        ids = torch.full((len(batch), len(batch[0].tokens)), self._padding or 0)
        mask, segments = torch.zeros_like(ids), torch.zeros_like(ids)
        for row, span in enumerate(batch):
            end = len(span.tokens)
            ids[row, :end], mask[row, :end] = torch.tensor(span.tokens), 1
            segments[row, span.sequence.second_text or end : end] = 1
        inputs = {"input_ids": ids, "attention_mask": mask} | (
            {"token_type_ids": segments} if self._has_segments else {}
        )
        wanted = {"use_cache": False, "logits_to_keep": 1}
        options = {name: value for name, value in wanted.items() if name in self._keywords}
        output = self._decoder.model(**{name: x.to(self._decoder.device) for name, x in inputs.items()}, **options)
        rows = output.logits[:, -1] if self._answers else output.logits if self._scores else output.last_hidden_state
        return np.asarray(rows.float().cpu().numpy())
