"""Sends requests over lasting connections: one to each peer, and more if it allows few streams."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from sdcpd.transport.certificates import Credentials
from sdcpd.transport.exchange import Request, Response
from sdcpd.transport.frames import MAX_STREAM_ID
from sdcpd.transport.header_blocks import Headers
from sdcpd.transport.http2 import Connection
from sdcpd.transport.identity import BaseUri

# A host that lost power sends no reset, so a connection this silent is replaced.
SILENCE_LIMIT_S = 20
MAX_CONNECTIONS_TO_A_PEER = 32


class _ClientConnection(Connection):
    def __init__(self, base: BaseUri) -> None:
        super().__init__(client_side=True)
        self._base_path = base.path
        self._origin = ((":scheme", "https"), (":authority", base.authority))
        self._waiting: dict[int, asyncio.Future[Response]] = {}
        self._unanswered_since: float | None = None
        self._is_draining = False
        # Set once the peer has said how many streams it allows, or has gone.
        self.is_settled = asyncio.Event()

    @property
    def has_free_stream(self) -> bool:
        has_room = len(self.streams) < self.peer_max_streams
        return self.is_open and not self._is_draining and has_room

    async def exchange(self, request: Request) -> Response:
        loop = self.loop
        path = self._base_path + request.path
        headers: Headers = ((":method", request.method), *self._origin, (":path", path))
        if request.media_type:
            headers += (("content-type", request.media_type),)
        stream = self.begin_stream()
        self.send(stream, headers, request.body)
        if stream == MAX_STREAM_ID:
            self._is_draining = True
        self._unanswered_since = self._unanswered_since or loop.time()
        self._waiting[stream] = loop.create_future()
        try:
            return await self._waiting[stream]
        except asyncio.CancelledError:
            self.reset(stream)
            if self._unanswered_since and loop.time() - self._unanswered_since > SILENCE_LIMIT_S:
                self.close()
            raise
        finally:
            del self._waiting[stream]
            if self._is_draining and not self._waiting:
                self.close()

    def on_peer_settings(self) -> None:
        self.is_settled.set()

    def on_graceful_goaway(self, last_stream: int) -> None:
        self._is_draining = True
        for stream in self._waiting:
            if stream > last_stream:
                self._fail(stream, "the peer is closing the connection")
        if not self._waiting:
            self.close()

    def on_message(self, stream: int, headers: Mapping[str, str], body: bytes) -> None:
        self._unanswered_since = None
        status = headers.get(":status", "")
        if not (status.isascii() and status.isdigit() and len(status) == 3):
            self._fail(stream, "the response has no valid status")
        elif (answer := self._waiting.get(stream)) and not answer.done():
            answer.set_result(Response(int(status), body, headers.get("content-type", "")))

    def on_oversized(self, stream: int) -> None:
        self.reset(stream)
        self._fail(stream, "the response is too large")

    def on_reset(self, stream: int) -> None:
        self._fail(stream, "the stream was reset")

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.is_settled.set()
        for stream in self._waiting:
            self._fail(stream, f"the connection was lost ({error or 'closed by the peer'})")

    def _fail(self, stream: int, reason: str) -> None:
        if (answer := self._waiting.get(stream)) and not answer.done():
            answer.set_exception(ConnectionError(reason))


class Client:
    """The Network of a real process: HTTP/2 over mutual TLS."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._connections: defaultdict[str, list[_ClientConnection]] = defaultdict(list)
        self._connecting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def send(self, base_uri: str, request: Request) -> Response:
        connection = self._free_connection(base_uri) or await self._add_connection(base_uri)
        return await connection.exchange(request)

    def _free_connection(self, base_uri: str) -> _ClientConnection | None:
        for connection in self._connections[base_uri]:
            if connection.has_free_stream:
                return connection
        return None

    async def _add_connection(self, base_uri: str) -> _ClientConnection:
        """Opens one more connection to a peer, unless a stream has come free meanwhile.

        Queueing for a stream would let long polls hold up the rounds that they wait for.
        """
        async with self._connecting[base_uri]:
            if connection := self._free_connection(base_uri):
                return connection
            connections = self._connections[base_uri]
            connections[:] = [each for each in connections if each.is_open]
            if len(connections) >= MAX_CONNECTIONS_TO_A_PEER:
                raise ConnectionError("every stream that the peer allows is in use")
            connections.append(await self._connect(base_uri))
            return connections[-1]

    async def _connect(self, base_uri: str) -> _ClientConnection:
        try:
            base = BaseUri.parse(base_uri)
        except ValueError as error:
            raise ConnectionError(str(error)) from None
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _ClientConnection(base),
            base.host,
            base.port,
            ssl=self._credentials.client_context,
        )
        try:
            await connection.is_settled.wait()
        except asyncio.CancelledError:
            connection.close()
            raise
        # Instances on one host share its name, so the host name check alone proves nothing.
        if not connection.is_open or connection.peer.uri != str(base):
            connection.close()
            raise ConnectionError(
                "the server's certificate names another instance, or it lacks HTTP/2"
            )
        return connection

    def close(self) -> None:
        for connections in self._connections.values():
            for connection in connections:
                connection.close()
