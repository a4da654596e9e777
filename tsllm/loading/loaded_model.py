"""A model that is ready to serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from tsllm.engine.embedder import Embedder
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.errors import RequestError
from tsllm.loading.memory import MemoryPlan
from tsllm.text.templates.chat_format import ChatFormat, ChatPrompt
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.templates.images import ImagePart
from tsllm.vision.encoder import ImageEncoder


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    input_processor: InputProcessor
    chat_format: ChatFormat | None  # None without a tokenizer
    plan: MemoryPlan
    runner_name: str
    follow: Callable[[], NoReturn] | None  # on a rank other than 0, which must call this and leave the engine alone
    embedder: Embedder | None = None  # of a model that embeds or reranks
    image_encoder: ImageEncoder | None = None
    why_text_only: str = ""  # without an image_encoder

    def require_embedder(self, task: str) -> Embedder:
        self.input_processor.require_task(task)
        assert self.embedder
        return self.embedder

    def check_images(self, images: Sequence[ImagePart]) -> None:
        """Before a conversation is rendered."""
        if images and not self.image_encoder:
            message = f"{images[0].param} is an image, and this model takes only text: {self.why_text_only}."
            raise RequestError(message, images[0].param, code="images_not_supported")
        if self.image_encoder:
            self.image_encoder.check_count(len(images))

    def encode_chat(self, prompt: ChatPrompt, *, only_ids: bool = False) -> list[int]:
        """The ids of a rendered conversation. They carry its images' embeddings, unless `only_ids`."""
        if prompt.images and self.image_encoder:
            return self.image_encoder.prompt(prompt.text, prompt.images, only_ids=only_ids)
        return self.input_processor.encode(prompt.text, add_special_tokens=False)

    @property
    def chat_template(self) -> ChatTemplate | None:
        return self.chat_format.template if self.chat_format else None
