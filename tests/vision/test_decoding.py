"""Files that viewers show although they are damaged, odd or huge, and the bounds on decoding them."""

import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from support.pictures import FLAG, GREEN, plain_webp
from support.torchserve import wait_for
from support.vision_models import encoded, noise
from tsllm.errors import RequestError
from tsllm.text.templates.images import ImagePart
from tsllm.vision import decoder, pixels
from tsllm.vision.decoder import ImageDecoder, NeedsRoomError
from tsllm.vision.pictures import Picture
from tsllm.work.cancellation import RequestCancelled, Work

DECODER = ImageDecoder()
ON_ITS_SIDE = FLAG.transpose(Image.Transpose.ROTATE_90)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(source, *, has_room=False):
    return Picture(ImagePart(source, "here"), ()).pixels(DECODER, has_room=has_room)


def distance(image, expected):
    assert image.size == expected.size
    return np.abs(np.asarray(image).astype(int) - np.asarray(expected)).mean()


def exif(*entries):
    """Each entry is a tag, a type, a count and a value."""
    fields = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


TURN = (0x0112, 3, 1, 6)


def jpeg_with(marker, content):
    data = encoded(ON_ITS_SIDE, "JPEG", exif=exif(TURN))
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + data[2:]


def png_with(kind, content, *, checksum=None, is_last=False):
    data = encoded(ON_ITS_SIDE, exif=exif(TURN))
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum or zlib.crc32(kind + content))
    at = -12 if is_last else 33
    return data[:at] + chunk + data[at:]


def animated(form):
    return encoded(FLAG, form, save_all=True, append_images=[noise(64, 32)])


def with_much_text():
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    return encoded(FLAG, pnginfo=info)


def avif_with_broken_exif():
    (tags := Image.Exif()).update({0x0112: 6, 0x010F: "A camera"})
    return encoded(ON_ITS_SIDE, "AVIF", exif=tags).replace(b"MM\0*", b"????")


BROKEN_EXIF = {
    "an offset past the end": exif(TURN, (0x8769, 4, 1, 99_999)),
    "a text as a fraction": exif((0x010F, 5, 1, 8), TURN),
    "a number as a text": exif(TURN, (0x011A, 2, 3, 0x6261)),
    "a negative width": exif((0x0100, 9, 1, 0xFFFFFFFF), TURN),
    "a count past the end": exif(TURN, (0x9286, 7, 1 << 30, 8)),
}
ODD_FILES = {
    **{
        f"{form} whose EXIF has {name}": lambda form=form, tags=tags: encoded(ON_ITS_SIDE, form, exif=tags)
        for form in ("JPEG", "PNG", "WEBP")
        for name, tags in BROKEN_EXIF.items()
    },
    **{
        f"{form} with {name}": lambda form=form, options=options: encoded(FLAG, form, **options)
        for form in ("JPEG", "PNG", "WEBP")
        for name, options in {
            "junk as EXIF": {"exif": b"Exif\0\0junk"},
            "EXIF that is cut": {"exif": exif(TURN)[:12]},
            "no such orientation": {"exif": exif((0x0112, 3, 2, 0x00090009))},
            "junk as XMP": {"xmp": b"\xff\0<x"},
            "half a profile": {"icc_profile": SRGB[:300]},
        }.items()
    },
    "JPEG with a short JFIF": lambda: jpeg_with(0xE0, b"JFIF"),
    "JPEG with a short profile": lambda: jpeg_with(0xE2, b"ICC_PROFILE\0"),
    "JPEG with a short Adobe segment": lambda: jpeg_with(0xEE, b"Adobe"),
    "JPEG with short Photoshop data": lambda: jpeg_with(0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
    "JPEG with a broken MPO index": lambda: jpeg_with(0xE2, b"MPF\0II*\0\x08\0\0\0\x09\0"),
    "JPEG with a video behind it": lambda: encoded(FLAG, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(9999),
    "PNG with much text": with_much_text,
    "PNG with a bomb of text": lambda: png_with(b"zTXt", b"a\0\0" + zlib.compress(bytes(20 << 20))),
    "PNG with that behind its pixels": lambda: png_with(
        b"zTXt", b"a\0\0" + zlib.compress(bytes(20 << 20)), is_last=True
    ),
    "PNG with a wrong checksum": lambda: png_with(b"tEXt", b"a\0b", checksum=1),
    "PNG with a short pHYs": lambda: png_with(b"pHYs", b"\0"),
    "PNG with a profile that is not deflated": lambda: png_with(b"iCCP", b"a\0\x07junk"),
    "PNG with a broken animation": lambda: png_with(b"fcTL", b"\0"),
    "AVIF with broken EXIF": avif_with_broken_exif,
    "AVIF with half a profile": lambda: encoded(FLAG, "AVIF", icc_profile=SRGB[:300]),
    **{f"{form} with two frames": lambda form=form: animated(form) for form in ("MPO", "PNG", "GIF", "WEBP", "AVIF")},
    "JPEG without its end marker": lambda: encoded(FLAG, "JPEG")[:-2],
    **{
        f"progressive JPEG without {count} bytes": lambda count=count: encoded(FLAG, "JPEG", progressive=True)[:-count]
        for count in (5, 12, 20, 30)
    },
    "PNG without its last chunk": lambda: encoded(FLAG)[:-14],
    "GIF without its trailer": lambda: encoded(FLAG, "GIF")[:-2],
    "WebP whose metadata is cut": lambda: encoded(FLAG, "WEBP", xmp=b"x" * 99)[:-50],
    "WebP whose second frame is cut": lambda: animated("WEBP")[:-50],
}


@pytest.mark.parametrize("name", ODD_FILES)
def test_an_odd_file_shows_its_picture_upright(name):
    assert distance(shown(ODD_FILES[name]()), FLAG) < 4


@pytest.mark.parametrize(("form", "missing"), [("JPEG", 0.3), ("PNG", 0.3), ("GIF", 0.3), ("WEBP", 0.01)])
def test_a_file_that_is_cut_shows_what_it_has(form, missing):
    data, top = encoded(noise(128, 128), form, interlace=False), (0, 0, 128, 64)
    whole = Image.open(io.BytesIO(data)).convert("RGB")
    assert distance(shown(data[: -int(missing * len(data))]).crop(top), whole.crop(top)) == 0


def test_damage_anywhere_gives_a_picture_or_a_400():
    chance, outcomes = random.Random(0), set()
    for form in ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP"):
        data = encoded(noise(16, 16), form, exif=exif(TURN), icc_profile=SRGB)
        for _ in range(25):
            damaged = bytearray(data[: chance.choice([len(data), chance.randrange(1, len(data))])])
            for _ in range(3):
                damaged[chance.randrange(len(damaged))] = chance.randrange(256)
            try:
                outcomes.add(shown(bytes(damaged)).mode)
            except RequestError as error:
                outcomes.add(error.status)
            except NeedsRoomError:
                pass
    assert outcomes == {"RGB", 400}


def test_a_thin_image_gets_white_margins():
    image = shown(encoded(Image.new("RGB", (1000, 1), GREEN)))
    assert np.asarray(image)[:, 0].tolist() == [[255] * 3] * 2 + [list(GREEN)] + [[255] * 3] * 2
    tall = shown(encoded(Image.new("L", (1, 250_000))))
    assert tall.width * tall.height < 1.01 * pixels.MAX_SHOWN_PIXELS and tall.height <= 200 * tall.width


@pytest.mark.parametrize("side", [101, 140, 200, 333])
def test_a_large_image_is_shrunk_in_bands(side, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_SHOWN_PIXELS", 20_000)
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 1000)
    image = Image.radial_gradient("L").resize((2 * side, side))
    small = shown(image)
    assert 75 <= small.height <= 100 and abs(small.width - 2 * small.height) <= 1
    assert distance(small, image.convert("RGB").resize(small.size)) < 2


def test_a_phones_200_megapixels_need_no_more_than_the_usual_memory():
    """The picture is one row of blocks, repeated between restart markers."""
    data = bytearray(encoded(Image.new("RGB", (16_320, 16), GREEN), "JPEG", restart_marker_rows=1))
    struct.pack_into(">H", data, data.index(b"\xff\xc0") + 5, 12_240)
    row = data[data.index(b"\xff\xda") + 14 : -2]
    data[-2:-2] = b"".join(bytes([0xFF, 0xD0 + number % 8]) + row for number in range(12_240 // 16 - 1))
    assert distance(shown(bytes(data)), Image.new("RGB", (4080, 3060), GREEN)) < 2


def test_a_tiny_file_of_many_pixels_is_decoded_within_the_plan_or_not_at_all(monkeypatch):
    with pytest.raises(NeedsRoomError):
        shown(plain_webp(8192, 8192))
    assert shown(plain_webp(8192, 8192), has_room=True).getcolors() == [(4096 * 4096, GREEN)]
    assert DECODER._process is None
    monkeypatch.setattr(decoder, "MOST_BYTES", 100 << 20)
    progressive = encoded(Image.new("L", (8000, 8000), 99), "JPEG", progressive=True)
    for data in (plain_webp(4000, 4000), progressive):
        with pytest.raises(RequestError, match="needs over the 100 MiB that decoding may take"):
            shown(data, has_room=True)


def test_a_decoder_ends_with_its_request_and_a_dead_one_is_replaced():
    shown(data := encoded(FLAG))
    (child := psutil.Process(DECODER._process.pid)).suspend()
    with ThreadPoolExecutor(1) as pool:
        decoding = pool.submit((work := Work()).run, lambda: shown(data))
        wait_for(lambda: work._on_cancel)
        work.cancel()
        assert isinstance(decoding.exception(30), RequestCancelled) and not child.is_running()
    assert distance(shown(data), FLAG) == 0
    DECODER._process.kill()
    DECODER._process.wait()
    assert distance(shown(data), FLAG) == 0
