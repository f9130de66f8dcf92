"""Receives requests' bodies and has them parsed, without holding up anything else."""

import asyncio
import contextlib
import gc
import io
import pickle
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from sdcpd.api_errors import ApiError
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.processes.forking.limits import Activity, doing
from sdcpd.processes.forking.pool import ProcessPool

MAX_BODY_BYTES = 8 << 20
BODY_TIMEOUT_S = 120
# Parsing this much takes about a millisecond, and some tens of them at worst.
SMALL_BODY_BYTES = 128 << 10
# Whatever is kept of a body has to be built again inside `serve`, one object after another.
MAX_OBJECTS = 500_000

T = TypeVar("T")


class BodyReader:
    """Parses small bodies at once, and large ones in forked children, which start when needed.

    They are not a `PreparerClient`'s, because only the parsed body says which model it is for.
    """

    def __init__(self, memory: CallMemory) -> None:
        service = f"{__name__}:BodyParser"
        self._pool = ProcessPool(service, lambda: contextlib.nullcontext(()), memory)

    async def read(self, request: web.Request, parse: Callable[[bytes], T]) -> T:
        """Receives a body and parses it. Raises ApiError. `parse` and its result must pickle."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                data = await request.read()
        except TimeoutError:
            message = f"The body did not arrive within {BODY_TIMEOUT_S} s."
            raise ApiError(message, status=408) from None
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(
                f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413
            ) from None
        except web.RequestPayloadError:
            raise ApiError("The body's encoding cannot be read.") from None
        if len(data) <= SMALL_BODY_BYTES:
            return parse(data)
        parsed: T = pickle.loads(await self._pool.call("parse", parse, data))
        return parsed

    async def close(self) -> None:
        await self._pool.close()


class BodyParser:
    """The service in the child processes."""

    def __init__(self) -> None:
        # Searching millions of new lists for cycles would take longer than parsing them. JSON has
        # no cycles, and a child that grows is replaced.
        gc.disable()

    def parse(self, parse: Callable[[bytes], object], data: bytes) -> bytes:
        pickled = io.BytesIO()
        pickler = pickle.Pickler(pickled)
        with doing(Activity.PARSING):
            pickler.dump(parse(data))
        # A pickler notes every string and container that it has written.
        if len(pickler.memo.copy()) > MAX_OBJECTS:
            raise ApiError(
                f"The request holds more than {MAX_OBJECTS:,} strings, arrays and objects."
            )
        return pickled.getvalue()
