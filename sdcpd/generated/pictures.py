"""Generated pictures."""

from io import BytesIO

import numpy as np
from PIL import Image

# Unlike noise, blocks still differ after a resize. This size lines up with no patch's edges.
BLOCK_PIXELS = 11


def picture(width: int = 96, height: int = 64, seed: int = 0) -> bytes:
    """Returns a PNG file of blocks in random colours."""
    blocks = (height // BLOCK_PIXELS + 1, width // BLOCK_PIXELS + 1, 3)
    colours = np.random.default_rng(seed).integers(0, 256, blocks, np.uint8)
    pixels = colours.repeat(BLOCK_PIXELS, axis=0).repeat(BLOCK_PIXELS, axis=1)[:height, :width]
    file = BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
