"""What the backends of the native runners share: the model is a description, on any device."""

from collections.abc import Iterator
from dataclasses import replace

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.checkpoints.pooling.layers import ACTIVATIONS, Layer, Linear, layer_norm, softcap
from tsllm.loading.backends.base import Backend
from tsllm.loading.draft import Draft, open_draft
from tsllm.loading.kv_format import described_kv_format
from tsllm.models.blocks import Dense
from tsllm.models.multimodal import VisionConfig
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.footprint import footprint
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer


class DescribedBackend(Backend):
    weights: DescribedWeights

    def __init__(self, checkpoint: Checkpoint, settings: Settings, weights: DescribedWeights) -> None:
        super().__init__(checkpoint, settings)
        self.weights, description = weights, weights.description
        self.calibratable = weights if weights.task == "generate" else None
        self.has_experts, self.reads_whole_texts = description.has_experts, description.is_encoder
        self.has_segments = bool(description.segments and description.segments.size > description.hidden)

    def open_draft(self, tokenizer: Tokenizer | None) -> Draft | None:
        return open_draft(self.checkpoint, self.weights.description, tokenizer, self.settings)

    def cpu_footprint(self, threads: int) -> Footprint:
        kv_format = described_kv_format(self.settings, self.weights)
        return footprint(self.weights, kv_format, self.step_limits(threads).on_threads(threads))

    @property
    def hidden_size(self) -> int:
        description = self.weights.description
        return description.projection.outputs if description.projection else description.hidden

    def longest_run(self, length: int) -> int:
        return min(self.weights.description.longest_run, length)

    def with_score_head(self, config: PoolingConfig) -> PoolingConfig:
        description = self.weights.description
        scorer = [layer for dense in description.scorer for layer in self._layers(dense)]
        cap = [softcap(description.logit_softcap)] if description.logit_softcap else []  # of an LM head's rows
        mode = description.scorer_pooling if description.is_encoder else "lasttoken"
        unscored = self.checkpoint.config.get("pad_token_id") if mode == "lasttoken" else None
        return replace(config, layers=(*scorer, *cap, *config.layers), modes=(mode,), unscored_token=unscored)

    def _layers(self, dense: Dense) -> Iterator[Layer]:
        floats, hidden = self.weights.floats, self.weights.description.hidden
        bias = floats(dense.bias) if dense.bias else None
        yield Linear(floats(dense.weight).reshape(-1, hidden), bias, ACTIVATIONS[dense.activation])
        if norm := dense.norm:
            yield layer_norm(floats(norm.weight), floats(norm.bias), norm.eps)

    def check_loras(self) -> None:
        """Every described model takes them."""

    def check_vision(self, config: VisionConfig) -> None:
        """Descriptions cover every way in which images enter a model."""
