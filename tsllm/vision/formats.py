"""The formats of images that are read, and repairs for files that viewers show and Pillow refuses."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tsllm.errors import RequestError

MAX_SIDE = 1 << 18
HEAD_BYTES = 64  # by which a format is known

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\x01\xd0-\xd9]")  # of a segment that has a length
_MOST_TABLE_BYTES = 2048  # of the Huffman tables before a scan
_JPEG_KEPT = {0xE0: b"JFIF\0", 0xEE: b"Adobe"}  # which say what the channels mean
_JPEG_WANTED = {0xE1: b"Exif\0\0", 0xE2: b"ICC_PROFILE\0"}
_PNG_KEPT = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_WEBP_METADATA = (b"ICCP", b"EXIF", b"XMP ")
_MOST_MISSING_SHARE = 0.02  # of a WebP's picture, whose decoder makes noise of what is filled in


def _jpeg_repairs(data: bytes) -> Iterator[bytes]:
    """Yield the file with an end marker added, and then with less and less metadata."""
    for late in _JPEG_MARKER.finditer(data, max(0, len(data) - _MOST_TABLE_BYTES)):
        if late[0][1] in (0xC4, 0xDA) and _segment_end(data, late) > len(data):  # cut between two scans
            data = data[: late.start()]
            break
    yield data + b"\xff\xd9"
    for wanted in ((0xE1, 0xE2), (0xE1,), (0xE2,), ()):
        kept, at = bytearray(data[:2]), 2
        while (found := _JPEG_MARKER.search(data, at)) and (kind := found[0][1]) != 0xDA:  # up to the first scan
            at = _segment_end(data, found)
            segment = data[found.start() : at]
            start = _JPEG_WANTED[kind] if kind in wanted else _JPEG_KEPT.get(kind)
            if kind < 0xE0 or (start and segment.startswith(start, 4) and len(segment) >= 16):
                kept += segment
        yield bytes(kept) + data[found.start() if found else at :] + b"\xff\xd9"


def _segment_end(data: bytes, marker: re.Match[bytes]) -> int:
    return marker.end() + max(2, int.from_bytes(data[marker.end() : marker.end() + 2].ljust(2, b"\xff")))


def _png_repairs(data: bytes) -> Iterator[bytes]:
    """Yield the file with less and less metadata. The metadata that is kept gets a correct checksum."""
    for wanted in ((b"tRNS", b"eXIf", b"iCCP"), (b"tRNS", b"eXIf"), (b"eXIf",)):
        kept, at = bytearray(data[:8]), 8
        while at + 8 <= len(data):
            length, kind = struct.unpack_from(">I4s", data, at)
            if kind in _PNG_KEPT:
                kept += data[at : at + length + 12]
            elif kind in wanted and at + length + 8 <= len(data):
                chunk = data[at : at + length + 8]
                kept += chunk + zlib.crc32(chunk[4:]).to_bytes(4)
            at += length + 12
        yield bytes(kept)


def _webp_repairs(data: bytes) -> Iterator[bytes]:
    """Yield the file with only its complete chunks, and a RIFF size that matches them."""
    kept, at, has_picture = bytearray(b"WEBP"), 12, False
    while at + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, at)
        size = 8 + length + length % 2
        chunk = data[at : at + size]
        if size - len(chunk) > (1 if has_picture or kind in _WEBP_METADATA else 1 + _MOST_MISSING_SHARE * size):
            break
        kept += chunk.ljust(size, b"\0")
        at, has_picture = at + size, has_picture or kind in (b"VP8 ", b"VP8L", b"ANMF")
    yield b"RIFF" + struct.pack("<I", len(kept)) + kept


def _avif_repairs(data: bytes) -> Iterator[bytes]:
    """Yield the file with its EXIF and XMP hidden from the decoder. An AVIF stores its orientation elsewhere."""
    head, rest = data[: 1 << 16], data[1 << 16 :]
    yield re.sub(rb"(?s)(infe(?:\x02.{7}|\x03.{9}))(?:Exif|mime)", rb"\1skip", head) + rest


class ImageFormat(NamedTuple):
    start: bytes  # a pattern
    max_pixels: int
    repairs: Callable[[bytes], Iterator[bytes]] = lambda data: iter(())


# By Pillow's names. It holds a pixel in four bytes, and while it decodes WebP or AVIF in sixteen.
FORMATS = {
    "JPEG": ImageFormat(rb"\xff\xd8\xff", 1 << 28, _jpeg_repairs),
    "PNG": ImageFormat(rb"\x89PNG\r\n\x1a\n", 1 << 28, _png_repairs),
    "WEBP": ImageFormat(rb"RIFF....WEBP", 1 << 26, _webp_repairs),
    "AVIF": ImageFormat(rb"....ftyp(....)*avi[fs]", 1 << 26, _avif_repairs),
    "GIF": ImageFormat(rb"GIF8[79]a", 1 << 28),
    "BMP": ImageFormat(rb"BM", 1 << 28),
}
_OTHERS = {
    "HEIC": rb"....ftyp(....)*he[iv][cxms]",
    "TIFF or a camera's raw file": rb"II[*+]\x00|MM\x00[*+]",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "PDF": rb"%PDF",
}


def format_of(head: bytes) -> str:
    """Pillow's name for a file's format. Errors have no subject; the caller puts "The image in ..." in front."""
    for name, each in FORMATS.items():
        if re.match(each.start, head, re.DOTALL):
            return name
    other = next((f", but {name}" for name, start in _OTHERS.items() if re.match(start, head, re.DOTALL)), "")
    raise RequestError(f"is not a {', '.join(FORMATS)} file{other}. Convert it to one of those.")


def check_pixels(size: tuple[int, int], limit: int) -> None:
    if not 0 < size[0] * size[1] <= limit or max(size) > MAX_SIDE:
        raise RequestError(
            f"has {size[0]} x {size[1]} pixels, and the limit is {limit} in all and {MAX_SIDE} on a side."
        )
