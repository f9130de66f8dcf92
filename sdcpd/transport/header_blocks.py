"""HPACK (RFC 7541), with a short cut for the plain form that we write.

Compressing a hundred octets costs far more time than sending them. So we write each field as a
literal that touches no table, which every decoder must take. Blocks in that form are read here,
and any other goes to the hpack package.
"""

import functools
from collections.abc import Mapping

import hpack

MAX_HEADER_BYTES = 64 << 10
# Says that our table is empty, which a peer that has limited its size must be told.
EMPTY_TABLE = b"\x20"
# Begins a literal field with a new name, which is added to no table.
_LITERAL = 0
# A string's first octet is its length if it is below this. Its top bit would mean Huffman coding.
_LONG = 0x7F
# Most exchanges of a round repeat their headers exactly.
_REMEMBERED_BLOCKS = 64

Headers = tuple[tuple[str, str], ...]


@functools.lru_cache(_REMEMBERED_BLOCKS)
def write_block(headers: Headers) -> bytes:
    return b"".join([b"\0" + _string(name) + _string(value) for name, value in headers])


@functools.lru_cache(_REMEMBERED_BLOCKS)
def _string(text: str) -> bytes:
    data = text.encode()
    if len(data) < _LONG:
        return bytes([len(data)]) + data
    octets, rest = [_LONG], len(data) - _LONG
    while rest > 0x7F:
        octets.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*octets, rest]) + data


class BlockReader:
    """Reads one connection's header blocks. It must see all of them, in their order."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)

    def read(self, block: bytes) -> Mapping[str, str]:
        """Returns a block's fields. Raises ValueError, after which no block can be read."""
        headers = _read_plain(block)
        if headers is not None:
            return headers
        try:
            fields = self._decoder.decode(block, raw=True)
        except hpack.HPACKError as error:
            raise ValueError(f"a header block cannot be read: {error}") from None
        return {str(name, "latin-1"): str(value, "latin-1") for name, value in fields}


@functools.lru_cache(_REMEMBERED_BLOCKS)
def _read_plain(block: bytes) -> Mapping[str, str] | None:
    """Returns the fields of a whole block of short literals, and None for any other block."""
    text = block.decode("latin-1")
    headers = {}
    start = 0
    try:
        while start < len(block):
            middle = start + 2 + block[start + 1]
            if block[start] != _LITERAL or block[start + 1] >= _LONG or block[middle] >= _LONG:
                return None
            end = middle + 1 + block[middle]
            headers[text[start + 2 : middle]] = text[middle + 1 : end]
            start = end
    except IndexError:
        return None
    return headers if start == len(block) else None
