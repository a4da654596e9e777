"""What a model may have beside its own weights: adapters, a vision tower, and an embedder's last layers."""

from dataclasses import dataclass, field, replace

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter, Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.errors import SettingsError, UnsuitedError
from tsllm.loading.loras import Lora, open_loras
from tsllm.loading.merging import check_no_adapter_beside, merge_the_rest
from tsllm.loading.pooling import sentence_model
from tsllm.loading.vision import Vision, has_tower, open_vision
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.adapters import adapter_bytes
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.findings import Finding
from tsllm.utils.sizes import MIB
from tsllm.vision.encoder import image_cache_bytes

_TOWER_WORKING_BYTES = 1536 * MIB  # for images that are being decoded and encoded; vision/decoder.py keeps to it


@dataclass(frozen=True)
class Additions:
    """Each is checked against the model, and the large ones are not read yet."""

    loras: list[Lora] = field(default_factory=list)
    vision: Vision | None = None
    why_blind: str = "it has no vision tower"  # a clause, for a model without `vision`
    warnings: list[Finding] = field(default_factory=list)
    pooling_config: PoolingConfig | None = None  # of an embedder or a reranker

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        weights: Weights,
        tokenizer: Tokenizer | None,
        settings: Settings,
        merged: Adapter | None = None,
    ) -> "Additions":
        """`merged` is the adapter that `weights` have merged in."""
        loras, pooling_config = open_loras(checkpoint, weights, settings), None
        adapters = [*(lora.adapter for lora in loras), *([merged] if merged else ())]
        if not any(adapter.folder.samefile(checkpoint.folder) for adapter in adapters):
            check_no_adapter_beside(checkpoint)
        if weights.task != "generate":
            if loras and not isinstance(weights, DescribedWeights):
                raise SettingsError("--lora works on an embedder or a reranker only with the native runner.")
            assert tokenizer
            pooling_config = sentence_model(checkpoint, weights, tokenizer, settings, adapters)
        vision, why_blind, warnings = None, "", []
        try:
            vision = open_vision(checkpoint, weights, tokenizer, settings)
        except UnsuitedError as error:
            why_blind = str(error) if weights.task == "generate" else "it embeds or reranks only text"
            if has_tower(checkpoint) and settings.limit_mm_per_prompt:
                message = f"This model will refuse images, because {why_blind}."
                warnings.append(
                    Finding("images", "warning", message, "Set limit_mm_per_prompt to 0 if text is enough.")
                )
        if merged:
            merge_the_rest(merged, weights, vision, why_blind, settings)
        return cls(loras, vision, why_blind, warnings, pooling_config)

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
