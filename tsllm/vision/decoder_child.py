"""The program of the process that decodes images. decoder.py starts it, and says why there is one.

It reads a DecodeJob as a line of JSON and then the file. It writes a DecodeResult likewise, and then the RGB pixels.
"""

import io
import itertools
import json
import math
import resource
import signal
import sys
import time
from typing import NamedTuple

from PIL import AvifImagePlugin, Image, ImageFile, PngImagePlugin

from tsllm.errors import RequestError
from tsllm.utils.sizes import MIB
from tsllm.vision.formats import FORMATS, check_pixels
from tsllm.vision.pixels import fitted, flattened, orientation, reduction

_MOST_BYTES_PER_PIXEL = 24  # that any decoder takes, with the copies that follow it


class DecodeJob(NamedTuple):
    format: str
    length: int  # of the file
    only_header: bool
    memory_bytes: int
    cpu_seconds: int
    is_last_try: bool  # there will be none with more memory


class DecodeResult(NamedTuple):
    size: tuple[int, int] = (0, 0)
    error: str = ""  # has no subject; the caller puts "The image in ..." in front
    may_need_memory: bool = False  # libraries report a failed allocation as they do a damaged file


class _ImageReader:
    """Tries the file as it is, then each repaired form, and last decodes as much of a truncated image as there is."""

    def __init__(self, job: DecodeJob) -> None:
        self._job, self._format = job, FORMATS[job.format]
        self.may_need_memory = False

    def read(self, data: bytes) -> Image.Image | None:
        errors = []
        for is_lenient in (False, True):
            ImageFile.LOAD_TRUNCATED_IMAGES = is_lenient
            for content in itertools.chain([data], self._format.repairs(data)):
                try:
                    return self._decode(content)
                except RequestError:
                    raise
                except Image.DecompressionBombError:
                    raise RequestError(
                        f"is over the limit of {self._format.max_pixels} pixels for {self._job.format}."
                    ) from None
                except Exception as error:
                    self.may_need_memory |= isinstance(error, MemoryError)
                    errors.append("its header is damaged" if "cannot identify" in str(error) else str(error)[:200])
            if self.may_need_memory and not self._job.is_last_try:
                break
        memory = f"it needs over the {self._job.memory_bytes // MIB} MiB that decoding may take"
        raise RequestError(f"cannot be used: {', or '.join(filter(None, (errors[0], memory * self.may_need_memory)))}.")

    def _decode(self, content: bytes) -> Image.Image | None:
        Image.MAX_IMAGE_PIXELS = self._format.max_pixels // 2  # Pillow refuses twice this, before it allocates
        try:
            image = Image.open(io.BytesIO(content), formats=[self._job.format])
        except OSError:
            self.may_need_memory |= self._job.format == "WEBP"  # whose canvases are allocated here
            raise
        check_pixels(image.size, self._format.max_pixels)
        if self._job.only_header:
            return None
        self.may_need_memory |= _MOST_BYTES_PER_PIXEL * math.prod(image.size) > self._job.memory_bytes
        if (factor := reduction(image.size)) > 1:  # JPEG's decoder can skip the detail
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        image.load()
        if ImageFile.LOAD_TRUNCATED_IMAGES and not image.im.getbbox(False):
            raise ValueError("it has no pixels")
        turn, flat = orientation(image), flattened(image)
        del image
        return fitted(flat, turn)


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _answer(job: DecodeJob) -> None:
    _limit(resource.RLIMIT_DATA, job.memory_bytes)
    _limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + job.cpu_seconds)
    reader, data = _ImageReader(job), sys.stdin.buffer.read(job.length)
    try:
        image = reader.read(data)
        result = DecodeResult(image.size) if image else DecodeResult()
    except RequestError as error:
        image, result = None, DecodeResult(error=str(error), may_need_memory=reader.may_need_memory)
    except MemoryError:
        image, result = (
            None,
            DecodeResult(error="cannot be used: it is damaged, and too large to mend.", may_need_memory=True),
        )
    sys.stdout.buffer.write(json.dumps(result).encode() + b"\n")
    if image:
        rows = math.ceil(MIB / image.width)
        for top in range(0, image.height, rows):
            sys.stdout.buffer.write(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
    sys.stdout.buffer.flush()


def main() -> None:
    """Ends when its input does, as with its parent's death."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB  # which also bounds a colour profile
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    while line := sys.stdin.buffer.readline():
        _answer(DecodeJob(*json.loads(line)))


if __name__ == "__main__":
    main()
