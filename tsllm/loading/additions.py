"""What a model may have beside its own weights: adapters, a vision tower, and an embedder's last layers."""

from dataclasses import dataclass, field, replace

from tsllm.checkpoints.lora import Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.loading.loras import Lora
from tsllm.loading.vision import Vision
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.adapters import adapter_bytes
from tsllm.settings import Settings
from tsllm.utils.findings import Finding
from tsllm.utils.sizes import MIB
from tsllm.vision.encoder import image_cache_bytes

_TOWER_WORKING_BYTES = 1536 * MIB  # for images that are being decoded and encoded; vision/decoder.py keeps to it


@dataclass(frozen=True)
class Additions:
    """Each is checked against the model, and the large ones are not read yet."""

    loras: list[Lora] = field(default_factory=list)
    vision: Vision | None = None
    why_text_only: str = "it has no vision tower"  # a clause, for a model without `vision`
    warnings: list[Finding] = field(default_factory=list)
    pooling_config: PoolingConfig | None = None  # of an embedder or a reranker

    @property
    def changes(self) -> list[Changes]:
        return [lora.changes for lora in self.loras]

    def added_to(self, size: Footprint, weights: Weights, settings: Settings) -> Footprint:
        weight_bytes, working_bytes = sum(adapter_bytes(each, weights) for each in self.changes), 0
        if self.vision:
            weight_bytes += self.vision.tower.weight_bytes
            working_bytes = _TOWER_WORKING_BYTES + image_cache_bytes(settings)
        return replace(
            size, weight_bytes=size.weight_bytes + weight_bytes, working_bytes=size.working_bytes + working_bytes
        )
