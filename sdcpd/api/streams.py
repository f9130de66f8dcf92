"""Server-sent events."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web

from sdcpd.api.errors import ApiError, internal_error
from sdcpd.api.request import Json

# Some clients and proxies give up on a stream that is silent during a long queue or prefill.
KEEP_ALIVE_S = 10
# A reader that takes nothing for this long is dropped. Its session never waits for it.
WRITE_LIMIT_S = 120

log = logging.getLogger(__name__)


class EventStream:
    def __init__(self) -> None:
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )
        self._is_silent = True

    async def write(self, text: str) -> None:
        self._is_silent = False
        try:
            async with asyncio.timeout(WRITE_LIMIT_S):
                await self.response.write(text.encode())
        except TimeoutError:
            raise ConnectionError("the client stopped reading") from None

    async def send(self, event: Json, is_named: bool = False) -> None:
        name = f"event: {event['type']}\n" if is_named else ""
        # ASCII only: some clients would take a raw U+2028 for the end of the line.
        await self.write(f"{name}data: {json.dumps(event)}\n\n")

    @contextlib.asynccontextmanager
    async def opened(
        self,
        request: web.Request,
        keep_alive: Callable[[], Awaitable[None]],
        report: Callable[[ApiError], Awaitable[None]],
    ) -> AsyncIterator[None]:
        """`report` sends a failure, since a stream that merely ended would pass for finished."""
        await self.response.prepare(request)
        heartbeat = asyncio.create_task(self._break_silences(keep_alive))
        try:
            try:
                yield
            except ApiError as error:
                await report(error)
            except ConnectionError:
                raise
            except Exception:
                log.exception("A stream failed")
                await report(internal_error())
        except ConnectionError:
            if request.transport:
                request.transport.abort()
        finally:
            heartbeat.cancel()

    async def _break_silences(self, keep_alive: Callable[[], Awaitable[None]]) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                self._is_silent = True
                await asyncio.sleep(KEEP_ALIVE_S / 2)
                if self._is_silent:
                    await keep_alive()
