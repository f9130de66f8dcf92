"""The form in which a model that sees saves a block of KV."""

import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from sdcpd.protocol import codec
from sdcpd.protocol.messages import ImageSpan

Buffer = bytes | bytearray | memoryview

_HEADER_SIZE = struct.Struct(">I")


class BlockHeader(Struct, frozen=True):
    """What comes before a block's parts, each of which is a sequence as llama.cpp saves it.

    If the block begins or ends inside a grid, its cells of that grid are a part of their own.
    """

    part_sizes: list[int]
    # The spans that begin in the block, and the `digest_of` those that began earlier.
    spans: list[ImageSpan]
    earlier: bytes


def digest_of(spans: Iterable[ImageSpan]) -> bytes:
    return sha256(b"".join(span.name for span in spans)).digest()


def write_block(header: BlockHeader, parts: Sequence[Buffer]) -> bytes:
    encoded = codec.encode(header)
    return b"".join((_HEADER_SIZE.pack(len(encoded)), encoded, *parts))


def read_block(data: Buffer) -> tuple[BlockHeader, list[memoryview]]:
    view = memoryview(data)
    offset = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(view)[0]
    header = codec.decode(bytes(view[_HEADER_SIZE.size : offset]), BlockHeader)
    parts = []
    for size in header.part_sizes:
        parts.append(view[offset : offset + size])
        offset += size
    return header, parts


def without_first_part(data: Buffer) -> bytes:
    """Returns a block that began inside a grid as if it began where that ends."""
    header, parts = read_block(data)
    return write_block(replace(header, part_sizes=header.part_sizes[1:]), parts[1:])
