"""Runs a described model one block and one span at a time."""

import numpy as np
import torch

from tsllm.models.blocks import Branch
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.reference.blocks import Blocks, Step
from tsllm.runners.reference.tensors import Tensors
from tsllm.scheduling.sequence import Span


class ReferenceRunner:
    """Everything is float32. Quantized weights are widened once, and activations are never rounded."""

    def __init__(self, weights: DescribedWeights, runtime: Runtime | None = None) -> None:
        self.vocab_size = weights.vocab_size
        self._description = weights.description
        self._tensors = Tensors(weights, runtime)
        self._blocks = Blocks(self._tensors)

    def run(self, spans: list[Span]) -> np.ndarray:
        model, tensors = self._description, self._tensors
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        x = tensors.matrix(model.embedding)[0][tokens] * model.embedding_scale
        step = Step(spans, tokens, x)
        for layer in model.layers:
            for residual in layer.residuals:
                total = torch.stack([self._branch(branch, x, step) for branch in residual.branches]).sum(0)
                x = x + residual.scale * tensors.norm(residual.post_norm, total)
            if layer.scale:
                x = x * tensors.vector(layer.scale)

        wanted = [rows[len(rows) - span.num_logits :] for span, rows in step.split(x)]
        logits = tensors.linear(model.head, tensors.norm(model.final_norm, torch.cat(wanted))) * model.logit_scale
        if cap := model.logit_softcap:
            logits = cap * torch.tanh(logits / cap)
        return np.array(logits.numpy())

    def _branch(self, branch: Branch, x: torch.Tensor, step: Step) -> torch.Tensor:
        out = self._blocks.run(branch.block, self._tensors.norm(branch.norm, x), x, step)
        return self._tensors.norm(branch.post_norm, out)
