"""A model that is ready to serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tsllm.disk_cache.transfers import Transfers
from tsllm.engine.embedder import Embedder
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.errors import RequestError
from tsllm.loading.lora_manager import LoraManager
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
    loras: LoraManager
    thread_limits: Sequence[Callable[[int], object]]  # one for each part that has threads
    embedder: Embedder | None = None  # of a model that embeds, reranks or classifies
    image_encoder: ImageEncoder | None = None
    why_text_only: str = ""  # without an image_encoder
    disk_cache: Transfers | None = None  # with prefix_cache_dir

    def load_adapter(self, name: str, path: str | Path, source: str = "") -> None:
        """Serve the PEFT adapter in this folder under a new name, or raise RequestError and change nothing.

        Call it on any thread but the engine's. The files are read on that thread, and only the switch is made on the
        engine's, between two steps. `source` is the model's hub id, if its folder does not show that.
        """
        self.loras.load(name, Path(path), source)

    def unload_adapter(self, name: str) -> None:
        """Requests for it that have not started fail. Running ones finish, and then its memory is freed.

        Call it on any thread but the engine's. It waits for one step at most.
        """
        self.loras.unload(name)

    def set_threads(self, count: int) -> None:
        """Use only so many of the threads that it loaded with. Any thread may call this, and it never waits."""
        for limit in self.thread_limits:
            limit(max(1, count))

    def finish_writes(self) -> None:
        """Before a stop: give the prefixes that are on their way to disk a few seconds. Any thread may call this."""
        if self.disk_cache:
            self.disk_cache.finish_writes()

    def require_embedder(self, *tasks: str) -> Embedder:
        self.input_processor.require_task(*tasks)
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
