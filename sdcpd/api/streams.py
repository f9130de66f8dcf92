"""Streamed responses: server-sent events, and JSON lines."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from aiohttp import web

from sdcpd.api_errors import ApiError, internal_error
from sdcpd.prompting.request import Json

# Some clients and proxies give up on a stream that is silent during a long queue or prefill.
KEEP_ALIVE_S = 10
# A reader that takes nothing for this long is dropped. Its session never waits for it.
WRITE_LIMIT_S = 120

EVENTS = "text/event-stream"
JSON_LINES = "application/x-ndjson"

log = logging.getLogger(__name__)


class Stream:
    """A response that is written piece by piece, and is never silent for long."""

    def __init__(self, content_type: str) -> None:
        self.response = web.StreamResponse(
            headers={
                "Content-Type": content_type,
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )
        self._spell = _as_event if content_type == EVENTS else as_line
        self._is_silent = True

    async def send(self, value: Json) -> None:
        await self.write(self._spell(value))

    async def write(self, text: str) -> None:
        self._is_silent = False
        try:
            async with asyncio.timeout(WRITE_LIMIT_S):
                await self.response.write(text.encode())
        except TimeoutError:
            raise ConnectionError("the client stopped reading") from None

    @contextlib.asynccontextmanager
    async def opened(
        self,
        request: web.Request,
        failure: Callable[[ApiError], Json],
        filler: Callable[[], Json] | None = None,
    ) -> AsyncIterator[None]:
        """Keeps the response open for the block. `filler`, or else a comment, breaks its silences.

        `failure` words an error, since a stream that merely ended would pass for finished.
        """

        async def keep_alive() -> None:
            await (self.send(filler()) if filler else self.write(": waiting\n\n"))

        if early := request.get(EARLY_STREAM):
            self.response = early.response
        await self.response.prepare(request)
        self._heartbeat = asyncio.create_task(self._break_silences(keep_alive))
        try:
            try:
                yield
            except ApiError as error:
                await self.send(failure(error))
            except ConnectionError:
                raise
            except Exception:
                log.exception("A stream failed")
                await self.send(failure(internal_error()))
        except ConnectionError:
            if request.transport:
                request.transport.abort()
        finally:
            self.stop_filling()

    def stop_filling(self) -> None:
        """Lets silences be, for a stream whose last event is made some time before it is sent."""
        self._heartbeat.cancel()

    async def _break_silences(self, keep_alive: Callable[[], Awaitable[None]]) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                self._is_silent = True
                await asyncio.sleep(KEEP_ALIVE_S / 2)
                if self._is_silent:
                    await keep_alive()


def _as_event(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {as_line(event)}\n"


def as_line(value: Json) -> str:
    # ASCII only: some clients would take a raw U+2028 for the end of the line.
    return json.dumps(value) + "\n"


class EarlyStream(Stream):
    """Keeps a request alive while its model loads. The answer's own stream then takes it over.

    It begins only after a long wait, because until then a failure can still have its own status.
    """

    def __init__(self, content_type: str, filler: str, failure: Callable[[ApiError], Json]) -> None:
        super().__init__(content_type)
        self._filler = filler
        self._failure = failure

    @contextlib.contextmanager
    def waiting(self, request: web.Request) -> Iterator[None]:
        """Writes filler whenever the block takes long, which is what begins the response."""

        async def keep_alive() -> None:
            request[EARLY_STREAM] = self
            await self.response.prepare(request)
            await self.write(self._filler)

        heartbeat = asyncio.create_task(self._break_silences(keep_alive))
        try:
            yield
        finally:
            heartbeat.cancel()

    async def fail(self, error: ApiError) -> web.StreamResponse:
        with contextlib.suppress(ConnectionError):
            await self.send(self._failure(error))
        return self.response


EARLY_STREAM = web.RequestKey("early_stream", EarlyStream)
