"""Messages between our own processes: each is a pickle, after its length.

Both ends run the same code as the same user, over a socket pair that nobody else holds, so pickles
give neither end any power that it lacks.
"""

import asyncio
import socket
import struct

LENGTH = struct.Struct("!Q")


def framed(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


async def receive_frame(reader: asyncio.StreamReader) -> bytes:
    """Waits for the next message. Raises EOFError if the other end has closed or died."""
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return await reader.readexactly(length)
    except ConnectionError:
        raise EOFError from None


def read_frame(connection: socket.socket) -> bytearray:
    """Does the same as `receive_frame` in a process without a loop. It never reads ahead."""
    (length,) = LENGTH.unpack(_read_exactly(connection, LENGTH.size))
    return _read_exactly(connection, length)


def _read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    unfilled = memoryview(data)
    while unfilled:
        if not (num_read := connection.recv_into(unfilled)):
            raise EOFError
        unfilled = unfilled[num_read:]
    return data
