"""Whether a model will take images, and with what."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import SettingsError, UnsuitedError, shown
from tsllm.loading.ledger import Claim
from tsllm.models.multimodal import VISION_CONFIGS, VisionConfig
from tsllm.models.weights import DescribedWeights
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.vision.native.tower import NativeTower
from tsllm.vision.processor import ImageProcessor
from tsllm.vision.tower import Tower

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vision:
    """What a vision-language model needs for its images. The tower's weights are not read yet."""

    vision_config: VisionConfig
    processor: ImageProcessor
    tower: Tower


def has_tower(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.config.get("vision_config") or checkpoint.why_no_mmproj)


@contextlib.contextmanager
def _reserved(nbytes: int) -> Iterator[bool]:
    with contextlib.closing(Claim()) as claim:
        yield claim.add(nbytes)


def open_vision(
    checkpoint: Checkpoint,
    task: str,
    tokenizer: Tokenizer | None,
    settings: Settings,
    check_runner: Callable[[VisionConfig], None],
    native_decoder: DescribedWeights | None,
) -> Vision:
    """Raises UnsuitedError with the reason why the model takes text only, as `check_runner` does.

    `native_decoder` has the decoder's weights if the C++ core runs them. It then runs a described tower too.
    """
    model_type = str(checkpoint.config.get("model_type"))
    if not checkpoint.config.get("vision_config") or task != "generate":
        raise UnsuitedError(checkpoint.why_no_mmproj or "it has no vision tower")
    if not settings.limit_mm_per_prompt:
        raise UnsuitedError("limit_mm_per_prompt is 0")
    if not (vision_config := VISION_CONFIGS.get(model_type)):
        raise UnsuitedError(f"the images of {shown(model_type)} models are not supported")
    if settings.tensor_parallel_size > 1:
        raise UnsuitedError("images do not work with tensor_parallel_size")
    check_runner(vision_config)
    if not tokenizer or not any(checkpoint.folder.glob("*processor_config.json")):
        raise UnsuitedError("it lacks a tokenizer or preprocessor_config.json")
    try:
        from PIL import Image

        tower = _open_tower(checkpoint, settings, native_decoder)
        processor = _open_processor(checkpoint, tokenizer, settings, tower)
        text, token = processor(Image.new("RGB", (64, 64))).text, tokenizer.backend.id_to_token(tower.token_id)
    except (SettingsError, UnsuitedError):
        raise
    except Exception as error:  # transformers' code runs on whatever the files hold, and the text still works
        raise UnsuitedError(
            f"its vision tower or processor does not load: {' '.join(str(error).split())[:300]}"
        ) from error
    if not token or token not in text:
        raise UnsuitedError("its processor and its config.json name different tokens for images")
    return Vision(vision_config, processor, tower)


def _open_tower(checkpoint: Checkpoint, settings: Settings, native_decoder: DescribedWeights | None) -> Tower:
    if native_decoder:
        try:
            return NativeTower(checkpoint, _reserved, native_decoder, settings)
        except UnsuitedError as error:
            logger.info("The vision tower runs on transformers' modules: %s", error)
    from tsllm.vision.hf_tower import HfTower  # torch and transformers take seconds to import

    return HfTower(checkpoint, _reserved)


def _open_processor(checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, tower: Tower) -> ImageProcessor:
    options = settings.mm_processor_kwargs or {}
    if isinstance(tower, NativeTower):
        from tsllm.vision.native.processors import open_processor

        try:
            return open_processor(checkpoint, tokenizer, options)
        except UnsuitedError as error:
            logger.info("The image processor is transformers' own: %s", error)
    from tsllm.vision.hf_processor import HfImageProcessor

    return HfImageProcessor(checkpoint, tokenizer, options)
