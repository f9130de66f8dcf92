"""Carries messages of many megabytes in the frames of `framing.py`, a piece at a time.

Copying such a message whole would hold up the event loop for about a millisecond a megabyte.
"""

import asyncio
import io
import pickle
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from sdcpd.processes.framing import LENGTH

PIECE_BYTES = 1 << 20


class Pickled:
    """A message, ready to be sent. It shares the large `bytes` in it, and does not copy them."""

    def __init__(self, message: object) -> None:
        self._parts: list[bytes] = []
        # A pickler hands a large `bytes` to its file as it is.
        pickle.dump(message, SimpleNamespace(write=self._parts.append))
        self.num_bytes = sum(map(len, self._parts))

    def frame(self) -> Iterator[bytes | memoryview]:
        """Yields the message's frame in pieces."""
        # The first part is never large, and is all of a small message, which so takes one write.
        yield LENGTH.pack(self.num_bytes) + self._parts[0]
        for part in self._parts[1:]:
            for start in range(0, len(part), PIECE_BYTES):
                yield memoryview(part)[start : start + PIECE_BYTES]

    async def send(self, writer: asyncio.StreamWriter) -> None:
        """Raises EOFError if the other end has closed or died."""
        try:
            for piece in self.frame():
                writer.write(piece)
                await writer.drain()
        except ConnectionError:
            raise EOFError from None


async def receive_message(reader: asyncio.StreamReader) -> Any:
    """Waits for the next message, and unpickles it. Raises EOFError as `receive_frame` does."""
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        if length <= PIECE_BYTES:
            return pickle.loads(await reader.readexactly(length))
        pieces: deque[memoryview] = deque()
        for start in range(0, length, PIECE_BYTES):
            pieces.append(memoryview(await reader.readexactly(min(PIECE_BYTES, length - start))))
    except ConnectionError:
        raise EOFError from None
    return await asyncio.to_thread(pickle.load, io.BufferedReader(_PieceReader(pieces)))


class _PieceReader(io.RawIOBase):
    """A file that uses up its pieces. Between two of them, another thread can have its turn."""

    def __init__(self, pieces: deque[memoryview]) -> None:
        self._pieces = pieces

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pieces:
            return 0
        piece = self._pieces.popleft()
        count = min(len(piece), len(buffer))
        buffer[:count] = piece[:count]
        if count < len(piece):
            self._pieces.appendleft(piece[count:])
        return count
