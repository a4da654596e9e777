"""Runs a model's transformers processor on one image, to get the tower's inputs and the image's text in the prompt."""

import inspect
from collections.abc import Mapping
from typing import Any

import tokenizers
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import SettingsError, shown
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.files import read_json
from tsllm.vision.processor import Processed

_SAME_FOR_IMAGES = {"smolvlm": "idefics3"}  # whose own processor needs a further package, for videos


class HfImageProcessor:
    """The parts for video and sound are left out, since they need torchvision and more."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        model_type = checkpoint.config["model_type"]
        kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[_SAME_FOR_IMAGES.get(model_type, model_type)])
        lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        keywords = inspect.signature(kind.__init__).parameters
        stored = read_json(checkpoint.folder / "processor_config.json", optional=True)
        arguments = {key: value for key, value in stored.items() if key in keywords}
        arguments |= dict.fromkeys(keywords.keys() & {"video_processor", "feature_extractor"})
        images = AutoImageProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if unknown := options.keys() - images.valid_kwargs.__annotations__.keys():
            known = ", ".join(sorted(images.valid_kwargs.__annotations__))
            raise SettingsError(f"mm_processor_kwargs has {shown(min(unknown))}. This model's processor takes {known}.")
        self._processor = lenient(**arguments | {"image_processor": images, "tokenizer": _speller(tokenizer)})
        self._options = dict(options)
        self.marker: str = self._processor.image_token

    def __call__(self, image: Image.Image) -> Processed:
        inputs = dict(
            self._processor(
                images=[image], text=[self.marker], add_special_tokens=False, return_tensors="pt", **self._options
            )
        )
        text = self._processor.tokenizer.backend_tokenizer.decode(inputs.pop("input_ids")[0].tolist(), False)
        return Processed(text, inputs)


def _speller(tokenizer: Tokenizer) -> Any:
    """A tokenizer of bytes and the model's added tokens. Its ids give back exactly the text that a processor wrote.

    That text is tokenized with the rest of the prompt, because its line breaks may join those around it.
    """
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(tokenizer.added_ids))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.named_tokens)
