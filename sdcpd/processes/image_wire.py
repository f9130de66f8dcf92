"""What passes between `serve`, a model's preparer and its image encoder."""

from msgspec import Struct


class Pixels(Struct, frozen=True):
    """An upright, opaque picture, as rows of red, green and blue bytes."""

    width: int
    height: int
    rgb: bytes


class Tile(Struct, frozen=True):
    """A part of an image that is encoded by itself, into rows that take the place of tokens."""

    num_rows: int
    # With M-RoPE, the width of the grid in which the rows lie. Otherwise each takes one position.
    columns: int | None = None
    # If not, each row attends to the later ones too, so all must be in one pass.
    is_causal: bool = True


class ImageLayout(Struct, frozen=True):
    """What stands for an image of some size in a prompt: tiles, and the tokens around them."""

    parts: tuple[Tile | int, ...]
    # The count of 32-bit floats in one row.
    row_width: int
    # A hash of all that rows depend on besides the image's file.
    fingerprint: bytes


class EncodedTile(Struct, frozen=True):
    rows: bytes
    # That of the process which computed them. After a restart it may have left the GPU.
    fingerprint: bytes
