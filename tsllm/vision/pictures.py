"""An image of a request, checked from its header, and its pixels as a viewer shows them."""

import contextlib
import hashlib
import io
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tsllm.errors import RequestError, shown
from tsllm.text.images import ImagePart
from tsllm.vision.urls import MAX_IMAGE_BYTES, check_size, read_url

MAX_PIXELS = 1 << 26  # a phone's 50 million fit
MAX_SIDE = 1 << 15
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


class Picture:
    """Making one decodes nothing. `key` is the same only for the same content."""

    def __init__(self, part: ImagePart, hosts: Collection[str]) -> None:
        self.param, source = part.param, part.source
        with self.explained():
            if isinstance(source, Image.Image):
                self._source: Image.Image | bytes = source
                _check_pixels(source)
                seen = source.mode, source.size, source.getpalette(), source.info, dict(source.getexif())
                content = repr(seen).encode() + source.tobytes()
            else:
                content = self._source = _bytes_of(source, hosts)
                _check_pixels(self._open())
        self.key = hashlib.sha256(content).digest()

    def pixels(self) -> Image.Image:
        """Upright and in sRGB, on white where it is transparent. Of an animation, the first frame."""
        with self.explained():
            image = ImageOps.exif_transpose(self._open())
            if image.mode.startswith("I;16"):
                image = image.point(lambda value: value / 257 + 0.5).convert("L")
            if not image.has_transparency_data:
                return _in_srgb(image, image.info.get("icc_profile"))
            layered = image.convert("RGBA")
            colours = _in_srgb(layered.convert("RGB"), image.info.get("icc_profile"))
            return Image.composite(colours, Image.new("RGB", image.size, "white"), layered)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Makes whatever goes wrong with this image an error that names its place."""
        start = f"The image in {self.param}"
        try:
            yield
        except RequestError as error:
            raise RequestError(
                f"{start} {error}", self.param, status=error.status, code=error.code or "invalid_image"
            ) from None
        except Image.DecompressionBombError:
            raise RequestError(
                f"{start} is over the limit of {MAX_PIXELS} pixels.", self.param, code="invalid_image"
            ) from None
        except UnidentifiedImageError:
            raise RequestError(
                f"{start} is not a {', '.join(_FORMATS)} file.", self.param, code="invalid_image"
            ) from None
        except (OSError, ValueError, SyntaxError, EOFError, ArithmeticError) as error:
            raise RequestError(
                f"{start} cannot be used: {str(error)[:200]}.", self.param, code="invalid_image"
            ) from None

    def _open(self) -> Image.Image:
        return (
            Image.open(io.BytesIO(self._source), formats=_FORMATS) if isinstance(self._source, bytes) else self._source
        )


def _bytes_of(source: object, hosts: Collection[str]) -> bytes:
    """A text is a URL. Only a path object, which no JSON can hold, names a file."""
    if isinstance(source, str):
        return read_url(source, hosts)
    if isinstance(source, os.PathLike):
        with Path(source).open("rb") as file:
            source = file.read(MAX_IMAGE_BYTES + 1)
    if not isinstance(source, bytes | bytearray):
        raise RequestError(f"is {shown(source)}, not a URL.")
    check_size(len(source))
    return bytes(source)


def _check_pixels(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        size = f"{image.width} x {image.height}"
        raise RequestError(f"has {size} pixels, and the limit is {MAX_PIXELS} in all and {MAX_SIDE} on a side.")


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """As in a browser, a profile that is damaged or for other channels is passed over."""
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):
            own = image.convert("RGB") if image.mode == "P" else image
            return (
                ImageCms.profileToProfile(own, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or own
            )
    return image.convert("RGB")
