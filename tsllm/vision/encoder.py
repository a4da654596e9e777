"""Puts a conversation's images into its prompt, and keeps their embeddings for the turns that follow."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tsllm.engine.input_processor import ImagePrompt, InputProcessor
from tsllm.errors import ModelError, RequestError
from tsllm.models.multimodal import Sight
from tsllm.scheduling.sequence import Insert
from tsllm.settings import Settings
from tsllm.sizes import MIB
from tsllm.text.images import ImagePart

if TYPE_CHECKING:
    from tsllm.vision.pictures import Picture
    from tsllm.vision.processor import ImageProcessor
    from tsllm.vision.tower import Tower


def image_cache_bytes(settings: Settings) -> int:
    return 256 * MIB if settings.image_cache_bytes is None else settings.image_cache_bytes


@dataclass(frozen=True)
class EncodedImage:
    key: bytes
    text: str  # which replaces its marker
    num_tokens: int  # of those in the text that get embeddings
    columns: int
    embeddings: np.ndarray | None  # None if its tokens were only counted


class ImageEncoder:
    """Any thread may use it. Images are decoded and encoded one at a time, on a thread that is not the engine's.

    `longest_run` is the most tokens that may see each other, or 0 in a model whose attention never looks ahead.
    """

    def __init__(
        self,
        processor: "ImageProcessor",
        tower: "Tower",
        sight: Sight,
        longest_run: int,
        inputs: InputProcessor,
        settings: Settings,
    ) -> None:
        self._processor, self._tower, self._sight, self._longest_run = processor, tower, sight, longest_run
        self._inputs, self._settings = inputs, settings
        self.token = str(inputs.require_tokenizer().backend.id_to_token(tower.token_id))
        self._worker = ThreadPoolExecutor(1, "tsllm-images")
        self._lock = threading.Lock()
        self._cache: OrderedDict[bytes, EncodedImage] = OrderedDict()  # the least recently used first
        self._cached_bytes = 0
        self.num_encoded = 0

    def check_count(self, count: int) -> None:
        if count > (limit := self._settings.limit_mm_per_prompt):
            message = f"The conversation has {count} images, and this server's limit_mm_per_prompt is {limit}."
            raise RequestError(message, "messages", code="too_many_images")

    def prompt(self, text: str, parts: Sequence[ImagePart], *, only_ids: bool = False) -> ImagePrompt:
        """`text` has a marker for each part. Whatever can be refused is refused before the tower runs on it."""
        from tsllm.vision.pictures import Picture

        self.check_count(len(parts))
        pieces = text.split(self._processor.marker)
        if len(pieces) != len(parts) + 1 or any(self.token in piece for piece in pieces):
            raise RequestError(
                f"The prompt has places for {len(pieces) - 1} of its {len(parts)} images. The chat template leaves "
                f"some out, or a tool's description or arguments spell {self.token}.",
                "messages",
            )
        length = len(self._inputs.encode("".join(pieces), add_special_tokens=False))
        self._inputs.check_length(0 if only_ids else length, 1)
        images = []
        for picture in [Picture(part, self._settings.allowed_media_domains or ()) for part in parts]:
            image = self._cached(picture.key) or self._worker.submit(self._encode, picture, length, only_ids).result()
            images.append(image)
            length += image.num_tokens
        whole = "".join(piece + image.text for piece, image in zip(pieces, images, strict=False)) + pieces[-1]
        ids = self._inputs.encode(whole, add_special_tokens=False)
        return ImagePrompt(ids) if only_ids else self._with_inserts(np.array(ids), images)

    def _with_inserts(self, ids: np.ndarray, images: list[EncodedImage]) -> ImagePrompt:
        places = np.flatnonzero(ids == self._tower.token_id)
        if len(places) != sum(image.num_tokens for image in images):
            raise RequestError(f"This model's tokenizer does not keep {self.token} whole.", status=500)
        if self._sight.pads or self._tower.token_id >= self._inputs.vocab_size:
            ids[places] = self._tower.padding_id
        inserts = []
        for image, own in zip(
            images, np.split(places, np.cumsum([image.num_tokens for image in images])), strict=False
        ):
            assert image.embeddings is not None
            starts = [0, *(np.flatnonzero(np.diff(own) > 1) + 1).tolist()]  # text may stand between an image's tiles
            for first, end in zip(starts, [*starts[1:], len(own)], strict=True):
                start, key = int(own[first]), b"%s %d" % (image.key, first)
                inserts.append(Insert(start, start + end - first, key, image.embeddings[first:end], image.columns))
        prompt = ImagePrompt(ids.tolist())
        prompt.inserts = tuple(inserts)
        if self._longest_run:
            prompt.whole_runs = tuple(range(insert.start, insert.end) for insert in inserts)
            if (longest := max(map(len, prompt.whole_runs))) > self._longest_run:
                raise RequestError(
                    f"An image has {longest} tokens, and this model takes {self._longest_run}.", "messages"
                )
        return prompt

    def _cached(self, key: bytes) -> EncodedImage | None:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _encode(self, picture: "Picture", tokens_before: int, only_count: bool) -> EncodedImage:
        if meanwhile := self._cached(picture.key):
            return meanwhile
        pixels = picture.pixels()
        with picture.explained():
            text, inputs = self._processor(pixels)
        del pixels
        count, columns = text.count(self.token), self._tower.columns(inputs) if self._sight.sections else 0
        if only_count:
            return EncodedImage(picture.key, text, count, columns, None)
        self._inputs.check_length(tokens_before + count, 1)
        embeddings = self._tower.embed(inputs)
        self.num_encoded += 1
        if len(embeddings) != count or not count:
            raise ModelError(f"The processor gives an image {count} tokens, and the vision tower {len(embeddings)}.")
        image = EncodedImage(picture.key, text, count, columns, embeddings)
        with self._lock:
            self._cache[image.key] = image
            self._cached_bytes += embeddings.nbytes
            while self._cached_bytes > image_cache_bytes(self._settings):
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.embeddings.nbytes if oldest.embeddings is not None else 0
        return image
