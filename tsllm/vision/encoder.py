"""Puts a conversation's images into its prompt, and keeps their embeddings for the turns that follow."""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tsllm.engine.input_processor import ImagePrompt, InputProcessor
from tsllm.errors import ModelError, RequestError
from tsllm.models.multimodal import VisionConfig
from tsllm.scheduling.sequence import MultimodalEmbedding
from tsllm.settings import Settings
from tsllm.text.templates.images import ImagePart
from tsllm.utils.sizes import MIB
from tsllm.vision.processor import ImageProcessor
from tsllm.vision.tower import Tower
from tsllm.work.cancellation import Stage, StageName, check_cancelled, postpone
from tsllm.work.lanes import Lane

if TYPE_CHECKING:
    from tsllm.vision.pictures import Picture

T = TypeVar("T")

# Parts of the memory plan's allowance for images. The rest is for decoding and the processor.
_TOWER_BYTES = 1024 * MIB
_MOST_HELD_BYTES = 128 * MIB  # of inputs that wait for the tower; others are made again when their turn comes
_MOST_USUAL_PIXELS = 1 << 22  # for a processor that keeps an image's size, and takes some 60 bytes for a pixel


def image_cache_bytes(settings: Settings) -> int:
    return 256 * MIB if settings.image_cache_bytes is None else settings.image_cache_bytes


@dataclass(eq=False)
class EncodedImage:
    key: bytes
    text: str  # which replaces its marker
    num_tokens: int  # of those in the text that get embeddings
    columns: int
    inputs: dict[str, Any] | None  # for the tower, until it has run
    embeddings: np.ndarray | None = None  # once it has


@dataclass(frozen=True)
class _Rows:
    """An image's embeddings from one token on. They are read only once the tower has made them."""

    image: EncodedImage
    first: int

    def __getitem__(self, rows: slice) -> np.ndarray:
        assert self.image.embeddings is not None
        return self.image.embeddings[self.first :][rows]


class _Worker:
    """Runs calls in turn on one thread, since torch and malloc keep threads and memory for each that calls them."""

    def __init__(self, stage: StageName) -> None:
        self._stage, self._lane, self._thread = stage, Lane(1), ThreadPoolExecutor(1, f"tsllm-{stage}")

    def run(self, function: Callable[[], T]) -> T:
        with self._lane.turn(self._stage):
            return self._thread.submit(contextvars.copy_context().run, function).result()


class ImageEncoder:
    """Any thread may use it. One image is decoded and one encoded at a time, and requests take turns image by image.

    `longest_run` is the most tokens that may see each other, or 0 in a model whose attention never looks ahead.
    """

    def __init__(
        self,
        processor: ImageProcessor,
        tower: Tower,
        vision_config: VisionConfig,
        longest_run: int,
        inputs: InputProcessor,
        settings: Settings,
    ) -> None:
        from tsllm.vision.decoder import ImageDecoder

        self._processor, self._tower, self._vision_config, self._longest_run = (
            processor,
            tower,
            vision_config,
            longest_run,
        )
        self._inputs, self._settings = inputs, settings
        self.token = str(inputs.require_tokenizer().backend.id_to_token(tower.token_id))
        self._decoder, self._decoding, self._encoding = ImageDecoder(), _Worker("decode"), _Worker("tower")
        self._held = weakref.WeakSet[EncodedImage]()  # those with inputs; only for the thread that decodes
        self._lock = threading.Lock()
        self._cache: OrderedDict[bytes, EncodedImage] = OrderedDict()  # the least recently used first
        self._cached_bytes = 0
        self.num_encoded = 0

    def check_count(self, count: int) -> None:
        if count > (limit := self._settings.limit_mm_per_prompt):
            message = f"The conversation has {count} images, and this server's limit_mm_per_prompt is {limit}."
            raise RequestError(message, "messages", code="too_many_images")

    def prompt(self, text: str, parts: Sequence[ImagePart], *, only_ids: bool = False) -> ImagePrompt:
        """`text` has a marker for each part. The tower's work is postponed, so that a request is refused before it."""
        self.check_count(len(parts))
        pieces = text.split(self._processor.marker)
        if len(pieces) != len(parts) + 1 or any(self.token in piece for piece in pieces):
            raise RequestError(
                f"The prompt has places for {len(pieces) - 1} of its {len(parts)} images. The chat template leaves "
                "some out.",
                "messages",
            )
        length = len(self._inputs.encode("".join(pieces), add_special_tokens=False))
        self._inputs.check_length(0 if only_ids else length, 1)
        with Stage("decode"):
            images = self._images(parts, length, only_ids=only_ids)
        whole = "".join(piece + image.text for piece, image in zip(pieces, images, strict=False)) + pieces[-1]
        ids = self._inputs.encode(whole, add_special_tokens=False)
        return ImagePrompt(ids) if only_ids else self._with_mm_embeddings(np.array(ids), images)

    def _images(self, parts: Sequence[ImagePart], length: int, *, only_ids: bool) -> list[EncodedImage]:
        from tsllm.vision.pictures import Picture

        pictures = []
        for part in parts:
            check_cancelled()
            pictures.append(Picture(part, self._settings.allowed_media_domains or ()))
        known = {picture.key: image for picture in pictures if (image := self._cached(picture.key))}
        if len(new := [picture for picture in pictures if picture.key not in known]) > 1:
            for picture in new:
                self._decoding.run(functools.partial(picture.check_header, self._decoder))
        for picture in pictures:
            if picture.key not in known:
                known[picture.key] = self._prepare_anywhere(picture, only_count=only_ids)
            length += known[picture.key].num_tokens
            self._inputs.check_length(0 if only_ids else length, 1)
        for picture in [] if only_ids else new:
            postpone(functools.partial(self._fill, picture, known[picture.key]))
        return [known[picture.key] for picture in pictures]

    def _with_mm_embeddings(self, ids: np.ndarray, images: list[EncodedImage]) -> ImagePrompt:
        places = np.flatnonzero(ids == self._tower.token_id)
        if len(places) != sum(image.num_tokens for image in images):
            raise RequestError(f"This model's tokenizer does not keep {self.token} whole.", status=500)
        if self._vision_config.pads or self._tower.token_id >= self._inputs.vocab_size:
            ids[places] = self._tower.padding_id
        mm_embeddings = []
        for image, own in zip(
            images, np.split(places, np.cumsum([image.num_tokens for image in images])), strict=False
        ):
            starts = [0, *(np.flatnonzero(np.diff(own) > 1) + 1).tolist()]  # text may stand between an image's tiles
            for first, end in zip(starts, [*starts[1:], len(own)], strict=True):
                start, key = int(own[first]), b"%s %d" % (image.key, first)
                rows = _Rows(image, first) if image.embeddings is None else image.embeddings[first:end]
                mm_embeddings.append(MultimodalEmbedding(start, start + end - first, key, rows, image.columns))
        prompt = ImagePrompt(ids.tolist())
        prompt.mm_embeddings = tuple(mm_embeddings)
        if self._longest_run:
            prompt.whole_runs = tuple(range(embedding.start, embedding.end) for embedding in mm_embeddings)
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

    def _prepare_anywhere(self, picture: "Picture", *, only_count: bool) -> EncodedImage:
        """An image that needs much memory waits for the tower's turn too, and has its memory."""
        from tsllm.vision.decoder import NeedsRoomError

        def prepare(*, has_room: bool) -> EncodedImage:
            image = self._cached(picture.key) or self._prepare(picture, has_room=has_room)
            if image.inputs and not only_count:
                with self._memory_for(picture, image.inputs):  # to be refused now, if at all
                    self._held.add(image)
            if only_count or sum(_size(each.inputs) for each in self._held) > _MOST_HELD_BYTES:
                image.inputs = None
            return image

        try:
            return self._decoding.run(lambda: prepare(has_room=False))
        except NeedsRoomError:
            pass
        return self._encoding.run(lambda: self._decoding.run(lambda: prepare(has_room=True)))

    def _prepare(self, picture: "Picture", *, has_room: bool) -> EncodedImage:
        from tsllm.vision.decoder import NeedsRoomError

        pixels = picture.pixels(self._decoder, has_room=has_room)
        if self._vision_config.sections and pixels.width * pixels.height > _MOST_USUAL_PIXELS and not has_room:
            raise NeedsRoomError
        with picture.explained():
            text, inputs = self._processor(pixels)
        columns = self._tower.columns(inputs) if self._vision_config.sections else 0
        return EncodedImage(picture.key, text, text.count(self.token), columns, inputs)

    @contextlib.contextmanager
    def _memory_for(self, picture: "Picture", inputs: dict[str, Any]) -> Iterator[None]:
        """Some processors keep so many pixels that a plan for their largest image would leave small hosts no cache."""
        excess = self._tower.host_bytes(inputs) - _TOWER_BYTES
        with self._tower.reserved(excess) if excess > 0 else contextlib.nullcontext(True) as is_free:
            if not is_free:
                raise RequestError(
                    f"The image in {picture.param} needs about {excess // MIB} MiB more in the vision tower than are "
                    "planned, and they are not free. Send a smaller one, or lower the size in mm_processor_kwargs.",
                    picture.param,
                    code="invalid_image",
                )
            yield

    def _fill(self, picture: "Picture", image: EncodedImage) -> None:
        if image.embeddings is None:
            self._encoding.run(lambda: self._encode(picture, image))

    def _encode(self, picture: "Picture", image: EncodedImage) -> None:
        inputs, image.inputs = image.inputs, None
        if meanwhile := self._cached(image.key):
            image.embeddings = meanwhile.embeddings
            return
        inputs = inputs or self._decoding.run(lambda: self._prepare(picture, has_room=True)).inputs
        assert inputs
        with self._memory_for(picture, inputs):
            embeddings, count = self._tower.embed(inputs), image.num_tokens
        self.num_encoded += 1
        if len(embeddings) != count or not count:
            raise ModelError(f"The processor gives an image {count} tokens, and the vision tower {len(embeddings)}.")
        image.embeddings = embeddings
        with self._lock:
            self._cache[image.key] = image
            self._cached_bytes += embeddings.nbytes
            while self._cached_bytes > image_cache_bytes(self._settings):
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.embeddings.nbytes if oldest.embeddings is not None else 0


def _size(inputs: dict[str, Any] | None) -> int:
    return sum(getattr(value, "nbytes", 0) for value in (inputs or {}).values())
