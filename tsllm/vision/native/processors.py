"""The usual image processors on Pillow and NumPy, with the same pixel values and texts as transformers' Pillow ones.

Each key of a processor's configuration is read or known to be harmless. Any other leaves the work to transformers.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import UnsuitedError, shown
from tsllm.models.config import Config, checked_size
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.files import read_json
from tsllm.vision.processor import ImageProcessor, Processed

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_SQUARE = {"height": 224, "width": 224}
_IDEFICS = _HALVES | {"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
_QWEN = _CLIP | {"resample": 3, "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}}
_CROPPING = _CLIP | {"resample": 3, "size": {"shortest_edge": 224}, "do_center_crop": True, "crop_size": _SQUARE}
# What each class of transformers assumes.
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "CLIP": _CROPPING,
    "Gemma3": _HALVES | {"resample": 2, "size": _SQUARE},
    "Idefics3": _IDEFICS | {"do_image_splitting": True},
    "Llava": _CROPPING,
    "Qwen2VL": _QWEN | {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2},
    "Siglip": _HALVES | {"resample": 3, "size": _SQUARE},
    "SmolVLM": _IDEFICS | {"do_image_splitting": True},
}
_MOST_IDEFICS_EDGE = 4096


class _Processor:
    """`c` has the image processor's keys, and `outer` those of the processor around it."""

    classes: tuple[str, ...]  # of transformers' image processors that it stands for
    options: tuple[str, ...]  # that mm_processor_kwargs may change

    def __init__(self, c: Config, outer: Config, tokens: Mapping[str, str]) -> None:
        for key in ("do_resize", "do_rescale", "do_normalize"):
            c.require(key, True)
        c.require("data_format", "channels_first")
        c.ignore("image_processor_type", "processor_class", "do_convert_rgb", "default_to_square", "image_seq_length")
        self._resample = Image.Resampling(c.size("resample", least=0))
        levels = (np.arange(256) * c.number("rescale_factor", 1 / 255)).astype(np.float32)
        mean, deviation = (np.array(c.get(key), np.float32).reshape(3, 1) for key in ("image_mean", "image_std"))
        self._values = (levels - mean) / deviation  # by channel and level
        self.marker = tokens.get("image_token", "<image>")

    def _resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        return image.resize((width, height), self._resample)

    def _normalized(self, images: Sequence[Image.Image]) -> np.ndarray:
        """[images, channels, height, width]"""
        result = np.empty((len(images), 3, images[0].height, images[0].width), np.float32)
        for image, channels in zip(images, result, strict=True):
            for band, values, out in zip(image.split(), self._values, channels, strict=True):
                values.take(np.asarray(band), out=out, mode="clip")
        return result


class _Idefics3(_Processor):
    """Square tiles that cover the image, and then all of it in one more."""

    classes, options = ("Idefics3", "SmolVLM"), ("size", "max_image_size", "do_image_splitting")

    def __init__(self, c: Config, outer: Config, tokens: Mapping[str, str]) -> None:
        super().__init__(c, outer, tokens)
        c.ignore("do_pad", "return_row_col_info", "video_sampling")  # an image's tiles all have one size
        (self._edge,), (self._side,) = (_sizes(c, key, "longest_edge") for key in ("size", "max_image_size"))
        self._splits, self.marker = c.flag("do_image_splitting"), "<image>"
        self._tile = self.marker * outer.size("image_seq_len", 169)

    def __call__(self, image: Image.Image) -> Processed:
        side, border, tiles, text = self._side, "<fake_token_around_image>", [], ""
        image = self._resized(image, *self._scaled(image.size))
        if self._splits:
            longer = math.ceil(max(image.size) / side) * side
            width, height = (math.ceil(each / side) * side for each in _with_longer_side(image.size, longer))
            image = self._resized(image, width, height)
        if self._splits and max(image.size) > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{border}<row_{row}_col_{column}>{self._tile}"
                text += "\n"
            text += "\n"
        pixels = self._normalized([*tiles, self._resized(image, side, side)])
        return Processed(f"{text}{border}<global-img>{self._tile}{border}", {"pixel_values": pixels[None]})

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = _with_longer_side(size, self._edge)
        width, height = (width, height + height % 2) if size[0] >= size[1] else (width + width % 2, height)
        size = max(width, 1), max(height, 1)
        width, height = _with_longer_side(size, _MOST_IDEFICS_EDGE) if max(size) > _MOST_IDEFICS_EDGE else size
        return max(width, 1), max(height, 1)


class _OneTile(_Processor):
    """The image stretched to a fixed size, or the middle of it."""

    options: tuple[str, ...] = ("size", "crop_size")

    def __init__(self, c: Config, outer: Config, tokens: Mapping[str, str]) -> None:
        super().__init__(c, outer, tokens)
        c.require("do_pad", False)
        c.ignore("crop_size")
        self._crop = _sizes(c, "crop_size", "width", "height") if c.flag("do_center_crop") else None
        keeps_shape = self._crop and "shortest_edge" in c.get("size")
        self._size = _sizes(c, "size", *(("shortest_edge",) if keeps_shape else ("width", "height")))
        self._tile = self._crop or self._size
        if max(self._tile) > min(self._size) and self._crop:
            raise UnsuitedError("its crop_size is larger than its size")
        self._text = ""

    def __call__(self, image: Image.Image) -> Processed:
        size = self._size
        if len(size) == 1:
            size = tuple(int(size[0] * each / min(image.size)) for each in image.size)
        image = self._resized(image, *size)
        if self._crop:
            (width, height), left, top = self._crop, *((a - b) // 2 for a, b in zip(size, self._crop, strict=True))
            image = image.crop((left, top, left + width, top + height))
        return Processed(self._text, {"pixel_values": self._normalized([image])})


class _Llava(_OneTile):
    classes = ("CLIP", "Llava", "Siglip")

    def __init__(self, c: Config, outer: Config, tokens: Mapping[str, str]) -> None:
        super().__init__(c, outer, tokens)
        self.marker = tokens.get("image_token") or str(outer.get("image_token", "<image>"))
        count = math.prod(each // outer.size("patch_size") for each in self._tile)
        count += outer.size("num_additional_image_tokens", 0, least=0)
        self._text = self.marker * (count - (outer.get("vision_feature_select_strategy") == "default"))


class _Gemma3(_OneTile):
    classes, options = ("Gemma3",), ("size",)

    def __init__(self, c: Config, outer: Config, tokens: Mapping[str, str]) -> None:
        c.require("do_center_crop", False)
        c.require("do_pan_and_scan", False)
        super().__init__(c, outer, tokens)
        self.marker, inner = tokens["boi_token"], tokens["image_token"] * outer.size("image_seq_length", 256)
        self._text = f"\n\n{self.marker}{inner}{tokens['eoi_token']}\n\n"


class _Qwen(_Processor):
    """The image at about its own size, in whole tokens, as a row for each patch."""

    classes, options = ("Qwen2VL",), ("size", "min_pixels", "max_pixels")

    def __init__(self, c: Config, outer: Config, tokens: Mapping[str, str]) -> None:
        super().__init__(c, outer, tokens)
        self._least, self._most = _sizes(c, "size", "shortest_edge", "longest_edge")
        self._patch, self._merge, self._frames = map(c.size, ("patch_size", "merge_size", "temporal_patch_size"))
        self.marker = tokens.get("image_token", "<|image_pad|>")

    def __call__(self, image: Image.Image) -> Processed:
        patch, merge, (columns, rows) = self._patch, self._merge, self._tokens(image.size)
        pixels = self._normalized([self._resized(image, columns * merge * patch, rows * merge * patch)])
        patches = pixels.reshape(3, 1, rows, merge, patch, columns, merge, patch).transpose(2, 5, 3, 6, 0, 1, 4, 7)
        frames = np.broadcast_to(patches, (*patches.shape[:5], self._frames, patch, patch))
        inputs = {
            "pixel_values": frames.reshape(rows * columns * merge**2, -1),
            "image_grid_thw": np.array([[1, rows * merge, columns * merge]]),
        }
        return Processed(self.marker * (rows * columns), inputs)

    def _tokens(self, size: tuple[int, int]) -> list[int]:
        unit, area = self._patch * self._merge, math.prod(size)
        tokens = [round(each / unit) for each in size]
        if math.prod(tokens) * unit**2 > self._most:
            return [max(1, math.floor(each / math.sqrt(area / self._most) / unit)) for each in size]
        if math.prod(tokens) * unit**2 < self._least:
            return [math.ceil(each * math.sqrt(self._least / area) / unit) for each in size]
        return tokens


# By the wrapper's model_type.
_PROCESSORS: dict[str, type[_Idefics3 | _Llava | _Gemma3 | _Qwen]] = {
    "gemma3": _Gemma3,
    "idefics3": _Idefics3,
    "llava": _Llava,
    "smolvlm": _Idefics3,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _Qwen),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _Qwen),
}


def open_processor(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Mapping[str, Any]) -> ImageProcessor:
    """Raises UnsuitedError for a processor, a key or an option that only transformers knows."""
    kind = _PROCESSORS.get(checkpoint.config["model_type"])
    outer = read_json(checkpoint.folder / "processor_config.json", optional=True)
    stored = outer.get("image_processor") or read_json(checkpoint.folder / "preprocessor_config.json", optional=True)
    try:
        name = re.sub("ImageProcessor(Fast|Pil)?$", "", str(stored.get("image_processor_type")))
        if not kind or name not in kind.classes:
            raise UnsuitedError(f"its image_processor_type is {shown(stored.get('image_processor_type'))}")
        if others := options.keys() - set(kind.options):
            raise UnsuitedError(f"mm_processor_kwargs has {shown(min(others))}")
        given = dict(_DEFAULTS[name])
        for changes in ({key: value for key, value in stored.items() if value is not None}, options):
            given = _with_pixel_limits(given | dict(changes)) if kind is _Qwen else given | dict(changes)
        if None in options.values():
            raise UnsuitedError("mm_processor_kwargs has a null")
        processor = kind(c := Config(given, {}), Config(outer, {}), tokenizer.named_tokens)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UnsuitedError(f"its configuration has a value that is missing or unusual: {error}") from None
    if unknown := c.unknown_keys():
        raise UnsuitedError(f"it has keys that tsllm does not know: {shown(unknown)}")
    return processor


def _with_pixel_limits(given: dict[str, Any]) -> dict[str, Any]:
    """Qwen's min_pixels and max_pixels take the places of the two parts of its size."""
    size = dict(given["size"])
    for key, part in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if key in given:
            size[part] = given.pop(key)
            size.pop(key, None)
    return given | {"size": size}


def _sizes(c: Config, key: str, *parts: str) -> tuple[int, ...]:
    given = {part: value for part, value in c.get(key).items() if value is not None}
    if given.keys() != set(parts):
        raise UnsuitedError(f"its {key} is {shown(given)}")
    return tuple(checked_size(key, given[part], most=1 << 40) for part in parts)


def _with_longer_side(size: tuple[int, int], longer: int) -> tuple[int, int]:
    ratio = size[0] / size[1]
    return (longer, int(longer / ratio)) if size[0] >= size[1] else (int(longer * ratio), longer)
