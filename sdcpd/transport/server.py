"""Serves one instance's routes to peers that hold a certificate of our authority."""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Mapping

from sdcpd.protocol.problems import Code, Problem
from sdcpd.transport.accepting import Acceptor, share_of_descriptors
from sdcpd.transport.certificates import Credentials
from sdcpd.transport.exchange import MAX_BODY_BYTES, Handler, Request, Response
from sdcpd.transport.header_blocks import Headers
from sdcpd.transport.http2 import MAX_STREAMS, Connection
from sdcpd.transport.identity import BaseUri

BACKLOG = 1024
DESCRIPTOR_SHARE = 1 / 8
# A peer that has shown its certificate may lose its place only after this long without a request.
IDLE_S = 60
# Counted apart from streams, because a handler outlives a stream that the peer resets.
MAX_HANDLERS = 4 * MAX_STREAMS


def listen(host: str, port: int) -> socket.socket:
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    return socket.create_server((host, port), family=family, backlog=BACKLOG)


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, credentials: Credentials, handler: Handler
) -> AsyncIterator[None]:
    """Answers requests on `listener`. Leaving it closes all connections and cancels handlers."""
    shared = _Shared(handler, BaseUri.parse(credentials.identity.uri).path)
    acceptor = Acceptor(
        listener,
        lambda: _ServerConnection(shared),
        credentials.server_context,
        share_of_descriptors(DESCRIPTOR_SHARE),
        _ServerConnection.idle_from,
    )
    try:
        async with acceptor.running():
            yield
    finally:
        for connection in list(shared.connections):
            connection.close()
        for task in shared.handlers:
            task.cancel()
        await asyncio.gather(*shared.handlers, return_exceptions=True)


class _Shared:
    def __init__(self, handler: Handler, base_path: str) -> None:
        self.handler = handler
        self.base_path = base_path
        self.connections: set[Connection] = set()
        self.handlers: set[asyncio.Task[None]] = set()


class _ServerConnection(Connection):
    def __init__(self, shared: _Shared) -> None:
        super().__init__(client_side=False)
        self._shared = shared
        self._num_answering = 0
        self._answered_at = 0.0

    def idle_from(self) -> float:
        return math.inf if self._num_answering else self._answered_at + IDLE_S

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # asyncio sets this only on sockets that were made with IPPROTO_TCP. Without it, a reply
        # that follows another waits 40 ms for an acknowledgement.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().connection_made(transport)
        self._shared.connections.add(self)
        self._answered_at = self.loop.time()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._shared.connections.discard(self)

    def on_message(self, stream: int, headers: Mapping[str, str], body: bytes) -> None:
        path = headers.get(":path", "")
        if not path.startswith(self._shared.base_path):
            self._refuse(stream, Code.NOT_FOUND, "the path is outside this base URI")
            return
        if len(self._shared.handlers) >= MAX_HANDLERS:
            self._refuse(stream, Code.UNAVAILABLE, "too many requests are in progress")
            return
        request = Request(
            headers.get(":method", ""),
            path.removeprefix(self._shared.base_path),
            body,
            headers.get("content-type", ""),
        )
        # Never cancelled when the peer goes away: a round that has begun must run to its commit.
        task = self.loop.create_task(self._answer(stream, request))
        self._shared.handlers.add(task)
        task.add_done_callback(self._shared.handlers.discard)

    def on_oversized(self, stream: int) -> None:
        self._refuse(stream, Code.TOO_LARGE, f"a body may hold {MAX_BODY_BYTES} bytes at most")

    async def _answer(self, stream: int, request: Request) -> None:
        self._num_answering += 1
        try:
            self._respond(stream, await self._shared.handler(self.peer, request))
        finally:
            self._num_answering -= 1
            self._answered_at = self.loop.time()

    def _refuse(self, stream: int, code: Code, detail: str) -> None:
        self._respond(stream, Response.refusing(Problem(code, detail)))

    def _respond(self, stream: int, response: Response) -> None:
        headers: Headers = ((":status", str(response.status)), ("cache-control", "no-store"))
        if response.media_type:
            headers += (("content-type", response.media_type),)
        if response.status in (429, 503):
            headers += (("retry-after", "1"),)
        self.send(stream, headers, response.body)
