"""Converts a decoded image to what a viewer would show, at a size and aspect ratio that every processor accepts."""

import contextlib
import io
import math

from PIL import ExifTags, Image, ImageCms

MAX_SHOWN_PIXELS = 1 << 24  # the most that any family's processor keeps by default
MAX_ASPECT_RATIO = 200  # Qwen's processors refuse more, and LLaVA's would scale the short side up without bound
_SLACK = 0.75  # of a side. Shrinking by a whole factor is much cheaper, and may overshoot by this much.
_BAND_PIXELS = 1 << 20
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation(image: Image.Image) -> Image.Transpose | None:
    """The transpose that makes the image upright, if any. As in a viewer, unreadable metadata is ignored."""
    with contextlib.suppress(Exception):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def reduction(size: tuple[int, int]) -> int:
    """The whole factor by which an image of this size may be shrunk before `fitted` gets it."""
    return max(1, int(1 / (_SLACK * _scale(size))))


def flattened(image: Image.Image) -> Image.Image:
    """Convert to sRGB on a white background, and shrink. It works in bands of rows, to avoid a full-size copy."""
    factor, (width, height) = reduction(image.size), image.size
    result = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA", "I;16") else "RGB"
    to_srgb, rows = _colour_transform(image, mode), factor * math.ceil(_BAND_PIXELS / width / factor)
    for top in range(0, height, rows):
        band, alpha = _without_alpha(image.crop((0, top, width, min(top + rows, height))), mode)
        band = to_srgb.apply(band) if to_srgb else band.convert("RGB")
        if alpha:
            band = Image.composite(band, Image.new("RGB", band.size, "white"), alpha)
        result.paste(band.reduce(factor), (0, top // factor))
    return result


def fitted(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    """Shrink to MAX_SHOWN_PIXELS, rotate upright, and pad with white if the aspect ratio is over MAX_ASPECT_RATIO."""
    if (scale := _scale(image.size)) < 1:
        image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    if turn is not None:
        image = image.transpose(turn)
    if (size := _padded(image.size)) == image.size:
        return image
    canvas = Image.new("RGB", size, "white")
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def _padded(size: tuple[int, int]) -> tuple[int, int]:
    least = math.ceil(max(size) / MAX_ASPECT_RATIO)
    return max(size[0], least), max(size[1], least)


def _scale(size: tuple[int, int]) -> float:
    return min(1, math.sqrt(MAX_SHOWN_PIXELS / math.prod(_padded(size))))


def _colour_transform(image: Image.Image, mode: str) -> ImageCms.ImageCmsTransform | None:
    """As in a browser, a profile that is damaged or for other channels is passed over."""
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError, TypeError):
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _without_alpha(image: Image.Image, mode: str) -> tuple[Image.Image, Image.Image | None]:
    if image.mode.startswith("I;16"):  # which Pillow's conversions would clip at 255
        wide, key = image.convert("I"), image.info.get("transparency")
        alpha = None if key is None else wide.point([255 * (value != key) for value in range(1 << 16)], "L")
        return wide.point(lambda value: value / 257 + 0.5).convert("L").convert(mode), alpha
    if not image.has_transparency_data:
        return image.convert(mode), None
    layered = image.convert("RGBA")
    return layered.convert(mode), layered.getchannel("A")
