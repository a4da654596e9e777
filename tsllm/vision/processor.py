"""What an image processor does: from one image, it makes the tower's inputs and the image's text in the prompt."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from PIL import Image


class Processed(NamedTuple):
    text: str  # which replaces the marker
    inputs: dict[str, Any]  # for the tower


class ImageProcessor(Protocol):
    marker: str  # what the chat template writes for an image

    def __call__(self, image: "Image.Image") -> Processed: ...
