"""Keeps the rows of encoded images in the same tiers as saved KV, and under the same rules."""

import logging
from functools import partial

from sdcpd.prefix_cache.blocks import Block, block_name, checksum, root_name
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.prefix_cache.server.threads import CacheThreads
from sdcpd.protocol.images import PIECE_BYTES, num_pieces
from sdcpd.protocol.problems import Problem, to_base64url

# No worker has this role, so none can reach these blocks through the cache's routes.
ROLE = "images"
# Encoding takes seconds, so even a slow disk is worth this wait.
READ_WAIT_S = 8.0

log = logging.getLogger(__name__)


class SavedRows:
    """Saves each piece of a tile as a block. Whatever goes wrong, the tile is encoded again."""

    def __init__(self, index: PrefixIndex, threads: CacheThreads) -> None:
        self._index = index
        self._threads = threads

    async def save(self, scope: bytes, name: bytes, rows: bytes) -> bool:
        """Returns whether the cache has taken all of the rows."""
        root = _root(scope, name)

        def add(piece: int) -> None:
            data = rows[piece * PIECE_BYTES : (piece + 1) * PIECE_BYTES]
            crc = checksum(block_name(root, (piece,)), data)
            block = Block(parent=root, tokens=(piece,), size=len(data), checksum=crc)
            self._index.add(block, data, root, ROLE, to_base64url(scope))

        for piece in range(num_pieces(len(rows))):
            if self._index.disk.is_behind and not self._index.memory.has_room(PIECE_BYTES):
                await self._threads.catch_up()
            try:
                await self._threads.on_index(partial(add, piece))
            except Problem:
                return False
        return self.has(scope, name, len(rows))

    def has(self, scope: bytes, name: bytes, num_bytes: int) -> bool:
        root, entries = _root(scope, name), self._index.tree.entries
        return all(block_name(root, (piece,)) in entries for piece in range(num_pieces(num_bytes)))

    async def read(self, scope: bytes, name: bytes, piece: int) -> bytes | None:
        block = block_name(_root(scope, name), (piece,))
        try:
            entry = self._index.entry(block, ROLE, to_base64url(scope))
            data = await self._threads.read(entry, READ_WAIT_S)
        except Problem:
            return None

        def note_use_if_sound() -> bool:
            if is_sound := checksum(block, data) == entry.block.checksum:
                self._index.note_use(block)
            else:
                log.warning("The saved rows of an image were damaged, and it is encoded again.")
                self._index.discard(block)
            return is_sound

        return data if await self._threads.on_index(note_use_if_sound) else None


def _root(scope: bytes, name: bytes) -> str:
    return root_name(ROLE, name, to_base64url(scope))
