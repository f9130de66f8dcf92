"""Writes a JSON reply that holds one long array, without holding up the event loop."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec
from aiohttp import web

from sdcpd.api.streams import WRITE_LIMIT_S
from sdcpd.prompting.request import Json

# Encoding this much takes about a millisecond. A reply that is no longer goes out in one piece.
PIECE_BYTES = 256 << 10


async def reply_in_pieces(
    request: web.Request, fields: Json, name: str, items: Iterable[object]
) -> web.StreamResponse:
    """Sends `fields`, and `items` under `name`. A generator's items are made as they are sent."""
    opening = msgspec.json.encode(fields | {name: []}).removesuffix(b"]}")
    return await _send(request, _pieces(opening, items, b"]}"))


async def array_in_pieces(request: web.Request, items: Iterable[object]) -> web.StreamResponse:
    """Does what `reply_in_pieces` does, for a reply that is only the array."""
    return await _send(request, _pieces(b"[", items, b"]"))


async def _send(request: web.Request, pieces: Iterator[bytes]) -> web.StreamResponse:
    first = next(pieces)
    if len(first) < PIECE_BYTES:
        return web.Response(body=first, content_type="application/json", charset="utf-8")
    response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
    try:
        await response.prepare(request)
        for piece in chain([first], pieces):
            async with asyncio.timeout(WRITE_LIMIT_S):
                await response.write(piece)
            await asyncio.sleep(0)  # a write to a quick reader does not yield by itself
    except (TimeoutError, ConnectionError):
        # An orderly end would pass for a whole reply.
        if request.transport:
            request.transport.abort()
    return response


def _pieces(opening: bytes, items: Iterable[object], closing: bytes) -> Iterator[bytes]:
    """Yields the JSON in pieces. Only the last can be shorter than PIECE_BYTES."""
    encoder = msgspec.json.Encoder()
    piece = bytearray(opening)
    for index, item in enumerate(items):
        if index:
            piece += b","
        encoder.encode_into(item, piece, -1)
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece + closing)
