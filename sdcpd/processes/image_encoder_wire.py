"""What passes between `serve` and an image encoder's worker.

Once the worker has loaded the projector, it sends the name of its kernels. Then each list of calls
gets a list of replies.
"""

from msgspec import Struct

from sdcpd.api_errors import ApiError
from sdcpd.processes.image_wire import EncodedTile, ImageLayout, Pixels


class LayOut(Struct, frozen=True):
    width: int
    height: int


class EncodeTile(Struct, frozen=True):
    key: bytes
    # It counts the image's tiles only.
    index: int
    # They are left out if the worker should still have the image open.
    pixels: Pixels | None
    # The worker closes every other image.
    open_keys: frozenset[bytes]


class ImageReply(Struct, frozen=True):
    """One of its members is set, or none if the call must come again with its pixels."""

    layout: ImageLayout | None = None
    tile: EncodedTile | None = None
    refusal: ApiError | None = None


ImageCall = LayOut | EncodeTile
