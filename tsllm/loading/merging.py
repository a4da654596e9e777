"""What `--adapter` does outside the language model. Each of its tensors is merged, or cannot matter, or is refused."""

import re
from dataclasses import replace

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import ADAPTER_WEIGHTS, Adapter, not_in_base
from tsllm.checkpoints.lora_config import ADAPTER_CONFIG
from tsllm.checkpoints.parameters import Weights
from tsllm.errors import ModelError
from tsllm.loading.vision import Vision
from tsllm.settings import Settings

_POOLER = re.compile(r"(\w+\.)?pooler\.")
_FOR_SOUND = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
_FOR_IMAGES = re.compile(
    r"(model\.)?(vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision|vision_embedder)\."
)
_NESTING = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")  # which differs between transformers' versions


def is_unreachable(name: str, weights: Weights) -> bool:
    """Whether a tensor is in a part that no request passes through: BERT's pooler in an embedder, or one for sound."""
    if _POOLER.match(name) and weights.task != "generate":
        return not any(_POOLER.match(slot.weight.name) for slot in weights.slots)
    return bool(_FOR_SOUND.match(name))


def merge_the_rest(
    adapter: Adapter, weights: Weights, vision: Vision | None, why_text_only: str, settings: Settings
) -> None:
    """Merge into the vision tower, and raise for a tensor that neither it nor `weights` has taken."""
    running = {name for slot in weights.slots for name in slot.names}
    tower = {_NESTING.sub("", weight.name): weight.name for weight in vision.tower.weights} if vision else {}

    def in_tower(key: str) -> str | None:
        return tower.get(_NESTING.sub("", key))

    for key in adapter.names:
        name = weights.adapted_name(key)
        is_stacked = name is not None and ".experts." in name  # the experts' matrices share a slot
        if name in running or is_stacked or in_tower(key) or is_unreachable(key, weights):
            continue
        if vision or not _FOR_IMAGES.match(key):
            raise not_in_base(key)
        if settings.limit_mm_per_prompt:
            raise ModelError(
                f"The adapter changes {key}, and this model will take no images, because {why_text_only}. "
                "If text is enough, set limit_mm_per_prompt to 0."
            )
    if vision:
        merged = adapter.merged_into({weight.name: weight.tensor for weight in vision.tower.weights}, in_tower)
        vision.tower.weights = [replace(weight, tensor=merged[weight.name]) for weight in vision.tower.weights]


def check_no_adapter_beside(checkpoint: Checkpoint) -> None:
    """transformers applies an adapter in a model's own folder. Only the user knows if the weights hold it already."""
    folder = checkpoint.folder
    if (folder / ADAPTER_CONFIG).exists() and any((folder / name).exists() for name in ADAPTER_WEIGHTS):
        raise ModelError(
            f"{folder} holds an adapter beside the model's weights. To apply it, name the folder in --adapter or "
            f"--lora too. If it is merged into them already, remove {ADAPTER_CONFIG}."
        )
