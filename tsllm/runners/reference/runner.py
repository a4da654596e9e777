"""Runs a described model one block and one span at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from tsllm.checkpoints.lora import Changes
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.base import RunnerOutput
from tsllm.runners.details import given_embeddings, token_details
from tsllm.runners.reference.hyper_connections import mixed_streams
from tsllm.runners.reference.ops import Blocks, ReferenceStep
from tsllm.runners.reference.tensors import LoadedTensors
from tsllm.scheduling.sequence import Span


class ReferenceRunner:
    """Everything is float32. Quantized weights are widened once, and activations are never rounded."""

    def __init__(
        self, weights: DescribedWeights, runtime: Runtime | None = None, adapters: Sequence[Changes] = ()
    ) -> None:
        self.vocab_size = weights.vocab_size
        self._description = weights.description
        self._tensors = self.adapters = LoadedTensors(weights, runtime, adapters)
        self._blocks = Blocks(self._tensors)

    def run(self, spans: list[Span]) -> RunnerOutput:
        model, tensors = self._description, self._tensors
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        tensors.row_adapters = torch.tensor([span.sequence.adapter for span in spans for _ in span.tokens])
        given = [(rows, torch.tensor(embeddings)) for rows, embeddings in given_embeddings(spans)]
        x = tensors.look_up(model.embedding, tokens) * model.embedding_scale
        for rows, embeddings in given:
            x[rows] = embeddings[:, 0]
        step = ReferenceStep(spans, tokens, x)
        if model.segments:
            x = x + tensors.vector(model.segments).view(-1, model.hidden)[token_details(spans)["segment"].tolist()]
        if model.positions:
            x = x + tensors.vector(model.positions).view(-1, model.hidden)[model.first_position + step.positions]
        x = tensors.layer_norm(model.embedding_norm, x).repeat(1, model.streams)
        for number, layer in enumerate(model.layers, 1):
            for residual in layer.residuals:
                x = self._blocks.add(residual, x, step)
            for rows, embeddings in given if number <= model.image_layers else ():
                x[rows] += embeddings[:, number]
            if layer.scale:
                x = x * tensors.vector(layer.scale)
        if model.stream_mixer:
            x = mixed_streams(tensors, model.stream_mixer, x)

        wanted = torch.cat([own[len(own) - span.num_logits :] for span, own in step.split(torch.arange(len(x)))])
        x, tensors.row_adapters = tensors.norm(model.final_norm, x[wanted]), tensors.row_adapters[wanted]
        if not model.head:
            x = tensors.linear(model.projection, x) if model.projection else x
            return RunnerOutput(hidden_states=np.array(x.numpy()))
        logits = tensors.linear(model.head, x) * model.logit_scale
        if cap := model.logit_softcap:
            logits = cap * torch.tanh(logits / cap)
        return RunnerOutput(np.array(logits.numpy()))
