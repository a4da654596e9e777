"""What the backends of the native runners share: the model is a description, on any device."""

from dataclasses import replace

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.checkpoints.pooling.layers import Linear
from tsllm.loading.backends.base import Backend
from tsllm.loading.draft import Draft, open_draft
from tsllm.loading.kv_format import described_kv_format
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
        return self.weights.description.hidden

    def longest_run(self, length: int) -> int:
        return min(self.weights.description.longest_run, length)

    def with_score_head(self, config: PoolingConfig) -> PoolingConfig:
        weights, description = self.weights, self.weights.description
        scorer = [
            Linear(
                weights.floats(each.weight).reshape(-1, description.hidden),
                weights.floats(each.bias) if each.bias else None,
                np.tanh if each.tanh else None,
            )
            for each in description.scorer
        ]
        config = replace(config, layers=(*scorer, *config.layers))
        if description.is_encoder:
            return replace(config, modes=("cls",))
        return replace(config, modes=("lasttoken",), unscored_token=self.checkpoint.config.get("pad_token_id"))

    def check_loras(self) -> None:
        """Every described model takes them."""

    def check_vision(self, config: VisionConfig) -> None:
        """Descriptions cover every way in which images enter a model."""
