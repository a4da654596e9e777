"""What a model may have beside its own weights: adapters, a vision tower, and an embedder's last layers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter, Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.sentences import Linear, SentenceModel, read_sentence_model
from tsllm.errors import SettingsError, UnsuitedError
from tsllm.findings import Finding
from tsllm.loading.loras import Lora, open_loras
from tsllm.loading.sight import Vision, has_tower, open_vision
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.adapters import adapter_bytes
from tsllm.settings import Settings
from tsllm.sizes import MIB
from tsllm.text.tokenizer import Tokenizer
from tsllm.vision.encoder import image_cache_bytes

if TYPE_CHECKING:
    from tsllm.runners.hf.modeling.parameters import HfWeights

_TOWER_WORKING_BYTES = 1536 * MIB  # for images that are being decoded and encoded; vision/decoder.py keeps to it


@dataclass(frozen=True)
class Additions:
    """Each is checked against the model, and the large ones are not read yet."""

    loras: list[Lora] = field(default_factory=list)
    vision: Vision | None = None
    why_blind: str = "it has no vision tower"  # a clause, for a model without `vision`
    warnings: list[Finding] = field(default_factory=list)
    sentences: SentenceModel | None = None  # of an embedder or a reranker

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        weights: Weights,
        tokenizer: Tokenizer | None,
        settings: Settings,
        merged: Adapter | None = None,
    ) -> "Additions":
        loras, warnings = open_loras(checkpoint, weights, settings), list(_pooling_findings(checkpoint, weights))
        if loras and weights.task != "generate" and not isinstance(weights, DescribedWeights):
            raise SettingsError("--lora works on an embedder or a reranker only with the native runner.")
        sentences = None if weights.task == "generate" else sentence_model(checkpoint, weights)
        try:
            return cls(loras, open_vision(checkpoint, weights, tokenizer, settings), "", warnings, sentences)
        except UnsuitedError as error:
            if has_tower(checkpoint) and settings.limit_mm_per_prompt:
                message = f"This model will refuse images, because {error}."
                warnings.append(
                    Finding("images", "warning", message, "Set limit_mm_per_prompt to 0 if text is enough.")
                )
            return cls(loras, None, str(error), warnings, sentences)

    @property
    def changes(self) -> list[Changes]:
        return [lora.changes for lora in self.loras]

    def added_to(self, size: Footprint, weights: Weights, settings: Settings) -> Footprint:
        weight_bytes, working_bytes = sum(adapter_bytes(each, weights) for each in self.changes), 0
        if self.vision:
            weight_bytes += 4 * self.vision.tower.num_parameters
            working_bytes = _TOWER_WORKING_BYTES + image_cache_bytes(settings)
        return replace(
            size, weight_bytes=size.weight_bytes + weight_bytes, working_bytes=size.working_bytes + working_bytes
        )


def _pooling_findings(checkpoint: Checkpoint, weights: Weights) -> Iterator[Finding]:
    if weights.task == "embed" and not (checkpoint.folder / "modules.json").exists():
        message = (
            "The model has no files of sentence-transformers, so its pooling is a guess and nothing is normalised."
        )
        yield Finding("model", "warning", message, "If it was not trained to embed, its vectors will be poor.")


def sentence_model(checkpoint: Checkpoint, weights: Weights) -> SentenceModel:
    """All that follows the runner in an embedder or a reranker."""
    if not isinstance(weights, DescribedWeights):
        if weights.task == "rerank":  # transformers' own head gives the score
            return replace(read_sentence_model(checkpoint, 1), modes=("lasttoken",), layers=())
        return read_sentence_model(checkpoint, cast("HfWeights", weights).architecture.text_config.hidden_size)
    description = weights.description
    read = read_sentence_model(checkpoint, description.hidden)
    if weights.task == "embed":
        return read
    layers = [
        Linear(
            weights.floats(each.weight).reshape(-1, description.hidden),
            weights.floats(each.bias) if each.bias else None,
            np.tanh if each.tanh else None,
        )
        for each in description.scorer
    ]
    return replace(read, modes=("cls" if description.is_encoder else "lasttoken",), layers=tuple(layers))
