"""Images in a conversation. While messages are edited and normalized, each image is a placeholder in the text."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tsllm.text.templates.chat_template import ChatTemplate, Message

# A placeholder is U+FFFC (the object replacement character), random digits that no user can predict, the image's
# number, and U+FFFC again.
_KEY = f"\ufffc{secrets.randbelow(10**18):018}"
_PLACEHOLDER = re.compile(f"{_KEY}([0-9]{{1,6}})\ufffc")
_IMAGE_TYPES = ("image", "image_url", "input_image")


class ImagePart(NamedTuple):
    source: Any  # a URL; or from Python a file's bytes, its Path or a PIL image
    param: str  # its place in the request


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def with_placeholders(parts: Sequence[dict[str, Any]], images: list[ImagePart], param: str) -> str:
    """The parts of a content as one text. Its images, in OpenAI's form or in transformers', are added to `images`."""
    pieces: list[str] = []
    for index, part in enumerate(parts):
        if is_image(part):
            source = next((part[key] for key in ("image_url", "image", "url") if part.get(key) is not None), None)
            pieces.append(f"{_KEY}{len(images)}\ufffc")
            images.append(ImagePart(source.get("url") if isinstance(source, dict) else source, f"{param}.{index}"))
        else:
            follows_text = index > 0 and not is_image(parts[index - 1])
            pieces.append("\n" * follows_text + part.get("text", ""))
    return "".join(pieces)


@dataclass(frozen=True)
class ImageMarkup:
    """How a model's prompts hold images."""

    marker: str  # which the processor expands, once for each image
    reserved: tuple[str, ...]  # the marker and the images' own token, which a user's text must not spell
    takes_parts: bool  # the template writes the marker for an image part of a user
    text: str  # what stands for an image where the template does not write it

    @classmethod
    def probe(cls, template: ChatTemplate, marker: str, token: str) -> "ImageMarkup":
        parts = [{"type": "text", "text": "probe1x"}, {"type": "image"}, {"type": "text", "text": "probe2x"}]
        try:
            rendered = template.render([{"role": "user", "content": parts}])
        except ValueError:
            rendered = ""
        between = rendered.partition("probe1x")[2].partition("probe2x")[0]
        return cls(
            marker, (marker, token), rendered.count(marker) == 1, between if between.count(marker) == 1 else marker
        )

    def shown(self, messages: list[Message], count: int) -> tuple[list[Message], list[int]]:
        """The messages as the template takes them, and the numbers of their images in order. There are `count`."""
        order: list[int] = []

        def parts_of(text: str) -> list[dict[str, str]]:
            parts: list[dict[str, str]] = []
            for index, piece in enumerate(_PLACEHOLDER.split(text)):
                if index % 2 and int(piece) < count:
                    order.append(int(piece))
                    parts.append({"type": "image"})
                elif piece:
                    parts.append({"type": "text", "text": piece})
            return parts

        def show(message: Message) -> Message:
            content = message.get("content") or ""
            texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
            parts = [part for text in texts for part in parts_of(text)]
            if self.takes_parts and message.get("role") == "user" and any(map(is_image, parts)):
                return message | {"content": parts}
            text = "".join(part.get("text", self.text) for part in parts)
            return message | {"content": text if isinstance(content, str) else [{"type": "text", "text": text}]}

        return list(map(show, messages)), order
