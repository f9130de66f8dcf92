"""Saved KV, as both the store and workers describe it.

A sequence is saved in blocks of a few megabytes. A block's name is a hash of its tokens and of the
block before it, so conversations that begin alike share blocks, and one that grows only adds some.
The first hash covers the role, the scope and the worker's KV fingerprint, which is a hash of all
else that KV depends on: the model, the engine and the kernels.

A recurrent model's checkpoint is saved in pieces, which are blocks too. The first follows the last
whole block before the checkpoint, and has the tokens between the two. Each ends in a number that is
no token, so a search for KV never goes into them.
"""

import struct
import zlib
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated

from msgspec import Meta, field

from sdcpd.protocol.messages import Hash, Message, Tokens, Uint32, Uri
from sdcpd.protocol.references import Reference

MAX_BLOCK_BYTES = 8 << 20
MAX_BLOCK_TOKENS = 128
PIECE = 0xFFFF_FFFE
LAST_PIECE = 0xFFFF_FFFF

Name = Annotated[str, Meta(pattern=r"^kv\.[0-9a-f]{32}\Z")]
BlockTokens = Annotated[tuple[Uint32, ...], Meta(min_length=1, max_length=MAX_BLOCK_TOKENS + 1)]


class Block(Message, frozen=True, kw_only=True):
    """Describes the KV of `tokens`, computed after the tokens of `parent` and its ancestors."""

    parent: Name
    tokens: BlockTokens
    size: Uint32
    checksum: Uint32

    @property
    def name(self) -> str:
        return block_name(self.parent, self.tokens)


class Search(Message, frozen=True, kw_only=True):
    """Asks for the chain of blocks that holds the longest saved prefix of `tokens`."""

    kv_fingerprint: Hash = field(name="binding")
    tokens: Tokens


class Offer(Message, frozen=True, kw_only=True):
    """Asks the store to keep a block whose parent it already has."""

    kv_fingerprint: Hash = field(name="binding")
    block: Block
    # An object that holds the block's bytes for the moment.
    data: Uri


class Lease(Message, frozen=True, kw_only=True):
    """The store's promise not to move or evict a block while a worker reads it."""

    # Where the block lies in the shared-memory tier, if it could be brought there.
    pages: tuple[Uint32, ...] | None = None
    # How long the disk took to bring it there.
    waited_us: Uint32 = 0


def is_piece(block: Block) -> bool:
    """Returns whether the block is a piece of a checkpoint."""
    return block.tokens[-1] >= PIECE


def root_name(role: str, kv_fingerprint: bytes, scope: str) -> str:
    """Names the parent of a first block. The role keeps drafters' blocks from verifiers."""
    return _name(b"\0".join((b"sdcpd-kv-1", role.encode(), kv_fingerprint, scope.encode())))


def block_name(parent: str, tokens: Sequence[int]) -> str:
    return _name(parent.encode() + struct.pack(f">{len(tokens)}I", *tokens))


def _name(content: bytes) -> str:
    return f"kv.{sha256(content).hexdigest()[:32]}"


def checksum(name: str, data: bytes | bytearray) -> int:
    """Returns the CRC-32 of a block's name and bytes, so that no other block's pass for them."""
    return zlib.crc32(data, zlib.crc32(name.encode()))


def route_of(block: Reference) -> str:
    return f"cache/kv/{block.key}"
