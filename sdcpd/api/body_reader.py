"""Receives requests' bodies and has them parsed, without holding up anything else."""

import asyncio
import contextlib
import gc
import importlib
import pickle
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

from aiohttp import web

from sdcpd.api_errors import ApiError
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.processes.forking.limits import Activity, doing, extra_time
from sdcpd.processes.forking.pool import ProcessPool
from sdcpd.processes.large_frames import PIECE_BYTES
from sdcpd.prompting.request import Image

MAX_BODY_BYTES = 8 << 20
# For a route that takes images. What is kept of a body beside them still has the limit above.
MAX_BODY_WITH_IMAGES_BYTES = 256 << 20
# For the large bodies with images of all running requests. Reading one takes up to three times its
# size. Text is not counted, so that no batch of photos shuts it out.
MAX_HELD_BYTES = 320 << 20
BODY_TIMEOUT_S = 120
# Parsing this much takes about a millisecond, and some tens of them at worst.
SMALL_BODY_BYTES = 128 << 10
# A body full of images may need more than the time limit, so work at this pace is not counted.
PARSING_S_PER_BYTE = 30e-9
# Whatever is kept of a body has to be built again inside `serve`, one object after another.
MAX_OBJECTS = 500_000

_HELD_BYTES = web.RequestKey("held_bytes", int)

T = TypeVar("T")


class BodyReader:
    """Parses small bodies at once, and large ones in forked children, which start when needed.

    They are not a `PreparerClient`'s, because only the parsed body says which model it is for.
    """

    def __init__(self, memory: CallMemory, parsers: str) -> None:
        """`parsers` names a module that imports all the parsers which `read` will be given."""
        service = f"{__name__}:BodyParser"
        self._pool = ProcessPool(service, lambda: contextlib.nullcontext((parsers,)), memory)
        self._held_bytes = 0

    @contextlib.contextmanager
    def holding(self, request: web.Request) -> Iterator[None]:
        """Counts a request's body until the block ends, since its images are kept that long."""
        request[_HELD_BYTES] = 0
        try:
            yield
        finally:
            self._held_bytes -= request[_HELD_BYTES]

    async def read(
        self, request: web.Request, parse: Callable[[bytes], T], takes_images: bool = False
    ) -> T:
        """Receives a body and parses it, within the block of `holding`. Raises ApiError.

        `parse` and its result must pickle.
        """
        return await self.parse(parse, await self.receive(request, takes_images), request)

    async def receive(self, request: web.Request, takes_images: bool) -> bytes:
        limit = MAX_BODY_WITH_IMAGES_BYTES if takes_images else MAX_BODY_BYTES
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                return await self._receive(request, limit)
        except TimeoutError:
            message = f"The body did not arrive within {BODY_TIMEOUT_S} s."
            raise ApiError(message, status=408) from None
        except web.RequestPayloadError:
            raise ApiError("The body's encoding cannot be read.") from None

    async def parse(
        self, parse: Callable[[bytes], T], data: bytes, request: web.Request | None = None
    ) -> T:
        """Parses a body, whose images count as held by the `request` if there is one."""
        if len(data) <= SMALL_BODY_BYTES:
            return parse(data)
        parsed: T
        parsed, has_images = await self._pool.call("parse", parse, data)
        if request is not None:
            self._hold(request, len(data) if has_images else 0)
        return parsed

    def keep(self, request: web.Request, num_bytes: int) -> None:
        """Counts unparsed bodies that a request keeps, if they are large. Raises ApiError."""
        if num_bytes > MAX_BODY_BYTES:
            self._hold(request, num_bytes)

    async def compute(self, work: Callable[[], bytes], num_bytes: int) -> bytes:
        """Makes one body from others. `work` must pickle, and goes through so much JSON at most."""
        if num_bytes <= SMALL_BODY_BYTES:
            return work()
        return bytes(await self._pool.call("compute", work, num_bytes))

    async def _receive(self, request: web.Request, limit: int) -> bytes:
        _check_size(request.content_length or 0, limit)
        pieces: list[bytes] = []
        latest = bytearray()
        size = 0
        while chunk := await request.content.readany():
            size += len(chunk)
            _check_size(size, limit)
            if size > MAX_BODY_BYTES:
                self._hold(request, size)
            latest += chunk
            if len(latest) >= PIECE_BYTES:
                pieces.append(bytes(latest))
                latest.clear()
                await asyncio.sleep(0)  # reading a compressed body may not yield by itself
        if not pieces:
            return bytes(latest)
        # Joining large `bytes` lets other threads run.
        return await asyncio.to_thread(b"".join, [*pieces, bytes(latest)])

    def _hold(self, request: web.Request, size: int) -> None:
        """Counts what has arrived, so a client that only announces a body takes no room."""
        self._held_bytes += size - request[_HELD_BYTES]
        request[_HELD_BYTES] = size
        if size and self._held_bytes > MAX_HELD_BYTES:
            held = f"{MAX_HELD_BYTES >> 20} MiB"
            raise ApiError(f"The server is busy: its requests' images hold {held}.", status=429)

    async def close(self) -> None:
        await self._pool.close()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"The body is larger than {limit >> 20} MiB.", status=413)


class BodyParser:
    """The service in the child processes."""

    def __init__(self, parsers: str) -> None:
        # Or each new child would, which takes ten times as long as parsing a photo.
        importlib.import_module(parsers)
        # Searching millions of new lists for cycles would take longer than parsing them. JSON has
        # no cycles, and a child that grows is replaced.
        gc.disable()

    def parse(self, parse: Callable[[bytes], object], data: bytes) -> tuple[object, bool]:
        """Returns what `parse` does, and whether that holds images."""
        with doing(Activity.PARSING), extra_time(PARSING_S_PER_BYTE * len(data)):
            parsed = parse(data)
            gauge = _Gauge()
            gauge.dump(parsed)
        if len(data) > MAX_BODY_BYTES and sum(gauge.sizes) > MAX_BODY_BYTES:
            message = f"The body holds more than {MAX_BODY_BYTES >> 20} MiB besides its images."
            raise ApiError(message, status=413)
        # A pickler notes every string and container that it has written.
        if len(gauge.memo.copy()) > MAX_OBJECTS:
            raise ApiError(
                f"The request holds more than {MAX_OBJECTS:,} strings, arrays and objects."
            )
        return parsed, gauge.has_images

    def compute(self, work: Callable[[], bytes], num_bytes: int) -> bytes:
        time_s = PARSING_S_PER_BYTE * min(num_bytes, 2 * MAX_BODY_WITH_IMAGES_BYTES)
        with doing(Activity.PARSING), extra_time(time_s):
            body = work()
        _check_size(len(body), MAX_BODY_WITH_IMAGES_BYTES)
        return body


class _Gauge(pickle.Pickler):
    """Measures what is kept of a body, without its images, by pickling it to nowhere."""

    def __init__(self) -> None:
        self.sizes = sizes = list[int]()
        self.has_images = False
        super().__init__(SimpleNamespace(write=lambda data: sizes.append(len(data))))

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Image):
            return NotImplemented
        self.has_images = True
        return object, ()
