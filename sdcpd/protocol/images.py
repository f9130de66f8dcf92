"""How a prompt stands for images: each tile's rows are a run of ids that no vocabulary has.

The ids are made from the tile's name, so digests, the commit log and the search for a cached prefix
need to know nothing of images. One id holds only 30 bits of that name, though, and a common prefix
may end after the first. So KV is used only once the whole name has been compared too.
"""

from collections.abc import Sequence
from hashlib import shake_128

import numpy as np

from sdcpd.protocol.messages import ImageSpan

FIRST_IMAGE_ID = 1 << 31
# The ids above these are left to the prefix cache, which marks checkpoints with some.
NUM_IMAGE_IDS = 1 << 30
# A tile's rows travel, and are saved, in pieces of this size.
PIECE_BYTES = 8 << 20


def ids_of(name: bytes, num_rows: int) -> tuple[int, ...]:
    """Returns the run of ids that stands for a tile."""
    words = np.frombuffer(shake_128(name).digest(4 * num_rows), ">u4")
    return tuple((FIRST_IMAGE_ID + words.astype(np.int64) % NUM_IMAGE_IDS).tolist())


def text_of(tokens: Sequence[int]) -> list[int]:
    """Returns the tokens without the ids that stand for images."""
    return [token for token in tokens if token < FIRST_IMAGE_ID]


def text_around(spans: Sequence[ImageSpan], prompt: Sequence[int]) -> list[int]:
    """Returns the prompt's tokens outside the spans. Raises ValueError if those are not its own."""
    text: list[int] = []
    start = 0
    for span in spans:
        # The first answer's logits come from the prompt's last row, which must be a token's.
        if span.start < start or span.end >= len(prompt):
            raise ValueError("images must be in order, and end before the prompt does")
        if tuple(prompt[span.start : span.end]) != ids_of(span.name, span.num_rows):
            raise ValueError("an image's ids do not come from its name")
        text += prompt[start : span.start]
        start = span.end
    return [*text, *prompt[start:]]


def pass_rows_for(spans: Sequence[ImageSpan]) -> int:
    """Returns the `x_image_rows` that a worker needs for a prompt with these images."""
    return max((1 if span.is_causal else span.num_rows for span in spans), default=0)


def num_pieces(num_bytes: int) -> int:
    return -(-num_bytes // PIECE_BYTES)
