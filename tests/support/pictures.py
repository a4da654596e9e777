"""Pictures for tests of decoding."""

import struct

import numpy as np
from PIL import Image

from support.vision_models import encoded

# Red on the left and blue on the right.
FLAG = Image.fromarray(np.repeat(np.array([[[200, 30, 30], [30, 30, 200]]], np.uint8), 32, 1).repeat(32, 0))
GREEN = (20, 160, 60)


def plain_webp(width, height):
    """Lossless and all GREEN. Its pixels take no bits, so a few dozen bytes hold any size."""
    data = bytearray(encoded(Image.new("RGB", (1, 1), GREEN), "WEBP", lossless=True))
    data[21:25] = struct.pack("<I", width - 1 | height - 1 << 14)
    return bytes(data)
