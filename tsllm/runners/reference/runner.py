"""Runs a described model one block and one span at a time."""

import numpy as np
import torch

from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.reference.blocks import Blocks, Step
from tsllm.runners.reference.tensors import LoadedTensors
from tsllm.scheduling.sequence import Span


class ReferenceRunner:
    """Everything is float32. Quantized weights are widened once, and activations are never rounded."""

    def __init__(self, weights: DescribedWeights, runtime: Runtime | None = None) -> None:
        self.vocab_size = weights.vocab_size
        self._description = weights.description
        self._tensors = LoadedTensors(weights, runtime)
        self._blocks = Blocks(self._tensors)

    def run(self, spans: list[Span]) -> np.ndarray:
        model, tensors = self._description, self._tensors
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        x = tensors.look_up(model.embedding, tokens) * model.embedding_scale
        step = Step(spans, tokens, x)
        for layer in model.layers:
            for residual in layer.residuals:
                x = self._blocks.add(residual, x, step)
            if layer.scale:
                x = x * tensors.vector(layer.scale)

        wanted = [rows[len(rows) - span.num_logits :] for span, rows in step.split(x)]
        logits = tensors.linear(model.head, tensors.norm(model.final_norm, torch.cat(wanted))) * model.logit_scale
        if cap := model.logit_softcap:
            logits = cap * torch.tanh(logits / cap)
        return np.array(logits.numpy())
