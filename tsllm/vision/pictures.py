"""An image of a request: its file, and its pixels as a viewer shows them."""

import contextlib
import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from PIL import Image

from tsllm.errors import RequestError, shown
from tsllm.text.templates.images import ImagePart
from tsllm.utils.sizes import MIB
from tsllm.vision.decoder import ImageDecoder, NeedsRoomError
from tsllm.vision.formats import FORMATS, HEAD_BYTES, check_pixels, format_of
from tsllm.vision.pixels import fitted, flattened, orientation
from tsllm.vision.urls import MAX_IMAGE_BYTES, check_size, read_url
from tsllm.work.clients import current_client, salted

_MOST_HELD_BYTES = MIB // 4  # of a file from a URL. Hundreds may be waiting, so the rest lie in temporary files.


class Picture:
    """Making one decodes nothing. `key` is the same only for the same content from the same client."""

    def __init__(self, part: ImagePart, hosts: Collection[str]) -> None:
        self.param, source = part.param, part.source
        self._source: Image.Image | IO[bytes]
        with self.explained():
            if isinstance(source, Image.Image):
                self._source = source
                check_pixels(source.size, FORMATS["PNG"].max_pixels)
                seen = source.mode, source.size, source.getpalette(), source.info, orientation(source)
                digest = hashlib.sha256(repr(seen).encode())
                digest.update(source.tobytes())
            else:
                file = self._source = self._file_of(source, hosts)
                file.seek(0)
                self._format, digest = format_of(head := file.read(HEAD_BYTES)), hashlib.sha256(head)
                while chunk := file.read(MIB):
                    digest.update(chunk)
        self.key = salted(digest.digest(), current_client())

    def check_header(self, decoder: ImageDecoder) -> None:
        if not isinstance(self._source, Image.Image):
            with self.explained():
                decoder.check_header(self._source, self._format)

    def pixels(self, decoder: ImageDecoder, *, has_room: bool) -> Image.Image:
        """Upright and in sRGB, on white where it is transparent. Of an animation, the first frame."""
        with self.explained():
            if isinstance(self._source, Image.Image):
                return fitted(flattened(self._source), orientation(self._source))
            return decoder.decode(self._source, self._format, has_room=has_room)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Makes whatever goes wrong with this image an error that names its place."""
        start = f"The image in {self.param}"
        try:
            yield
        except NeedsRoomError:
            raise
        except RequestError as error:
            raise RequestError(
                f"{start} {error}", self.param, status=error.status, code=error.code or "invalid_image"
            ) from None
        except Exception as error:
            reason = str(error)[:200] or type(error).__name__
            raise RequestError(f"{start} cannot be used: {reason}.", self.param, code="invalid_image") from None

    def _file_of(self, source: object, hosts: Collection[str]) -> IO[bytes]:
        """A text is a URL. Only a path object, which no JSON can hold, names a file."""
        if isinstance(source, str):
            spooled = tempfile.SpooledTemporaryFile(_MOST_HELD_BYTES)  # noqa: SIM115
            weakref.finalize(self, spooled.close)
            read_url(source, hosts, spooled)
            return spooled
        if isinstance(source, os.PathLike):
            with Path(source).open("rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        if not isinstance(source, bytes | bytearray):
            raise RequestError(f"is {shown(source)}, not a URL.")
        check_size(len(source))
        return io.BytesIO(source)
