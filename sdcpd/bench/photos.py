"""Generates files like a phone's photos. What an encoder costs does not depend on what it sees."""

import io

import numpy as np
from PIL import Image

SIZE = (4032, 3024)
JPEG_QUALITY = 90
# The side in pixels of the patches of colour, and the range of the grain that lies over them.
# Together they give a file of about 4 MB.
PATCH_SIDE = 48
GRAIN_LEVELS = 20


def photo(seed: int) -> bytes:
    """Returns a JPEG file, which differs all over from that of any other seed."""
    randomness = np.random.default_rng(seed)
    width, height = SIZE
    shape = (height // PATCH_SIDE, width // PATCH_SIDE, 3)
    patches = randomness.integers(256 - GRAIN_LEVELS, size=shape, dtype=np.uint8)
    scene = np.asarray(Image.fromarray(patches).resize(SIZE, Image.Resampling.BILINEAR))
    grain = randomness.integers(GRAIN_LEVELS, size=(height, width, 1), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(scene + grain).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
