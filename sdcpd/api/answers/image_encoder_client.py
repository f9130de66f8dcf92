"""Asks a model's image encoder for the layouts of images, and for their rows tile by tile."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from sdcpd.api.answers.encoder_queue import REPLY_WAIT_S, CallQueue
from sdcpd.api_errors import ApiError
from sdcpd.errors import InvariantBroken
from sdcpd.planning.projector_placement import MAX_OPEN_IMAGES
from sdcpd.processes.image_encoder_wire import EncodeTile, ImageCall, ImageReply, LayOut
from sdcpd.processes.image_wire import EncodedTile, ImageLayout, Pixels

MAX_WAITING_IMAGES = 256
MAX_REMEMBERED_LAYOUTS = 1024

ImageQueue = CallQueue[ImageCall, ImageReply]
Encode = Callable[[int], Awaitable[EncodedTile]]


class ImageEncoderClient:
    """One model's image encoder. Its methods raise ApiError, and stop if cancelled.

    Each call is for one tile, so requests take turns, and one that has left costs nothing more.
    """

    def __init__(self, name: str, queue: ImageQueue) -> None:
        self._name = name
        self._queue = queue
        # By width and height, the oldest first. All have the fingerprint that was last seen.
        self._layouts: dict[LayOut, ImageLayout] = {}
        self._fingerprint = b""
        self._places = asyncio.Semaphore(MAX_OPEN_IMAGES)
        self._open_keys: list[bytes] = []
        self.num_waiting = 0
        self.num_encoded_tiles = 0

    async def lay_out(self, width: int, height: int) -> ImageLayout:
        """Says what stands for an image of this size in a prompt. It waits for one tile at most."""
        call = LayOut(width, height)
        if layout := self._layouts.get(call):
            return layout
        if (layout := (await self._queue.call(call, is_urgent=True)).layout) is None:
            raise InvariantBroken("the image encoder gave no layout")
        self._note_fingerprint(layout.fingerprint)
        self._layouts[call] = layout
        if len(self._layouts) > MAX_REMEMBERED_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return layout

    @contextlib.asynccontextmanager
    async def opened(
        self, key: bytes, pixels: Callable[[], Awaitable[Pixels]]
    ) -> AsyncIterator[Encode]:
        """Gives a function that encodes the image's tile with some index. Do not nest two.

        `key` stands for the image's content. `pixels` is called for the first tile, and again
        whenever the worker has been restarted, so that `serve` need not keep them.
        """
        were_sent = False

        async def encode(index: int) -> EncodedTile:
            nonlocal were_sent
            tile = await self._tile(key, index, None) if were_sent else None
            tile = tile or await self._tile(key, index, await pixels())
            if tile is None:
                raise InvariantBroken("the image encoder gave no rows")
            were_sent = True
            return tile

        await self._wait_for_place()
        self._open_keys.append(key)
        try:
            yield encode
        finally:
            self._open_keys.remove(key)
            self._places.release()

    async def _wait_for_place(self) -> None:
        if self.num_waiting >= MAX_WAITING_IMAGES:
            raise ApiError(f"{MAX_WAITING_IMAGES} images are waiting for {self._name}.", status=429)
        self.num_waiting += 1
        try:
            async with asyncio.timeout(REPLY_WAIT_S):
                await self._places.acquire()
        except TimeoutError:
            message = f"Other images have kept {self._name} busy for {REPLY_WAIT_S} s."
            raise ApiError(message, status=503) from None
        finally:
            self.num_waiting -= 1

    async def _tile(self, key: bytes, index: int, pixels: Pixels | None) -> EncodedTile | None:
        reply = await self._queue.call(EncodeTile(key, index, pixels, frozenset(self._open_keys)))
        if reply.tile:
            self._note_fingerprint(reply.tile.fingerprint)
            self.num_encoded_tiles += 1
        return reply.tile

    def _note_fingerprint(self, fingerprint: bytes) -> None:
        if fingerprint != self._fingerprint:
            self._fingerprint = fingerprint
            self._layouts.clear()
