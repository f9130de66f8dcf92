"""What the front end knows of each client's connection: whose it is, and whether it is in use."""

import math
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from aiohttp import web

from sdcpd.clock import now
from sdcpd.serve.socket_owners import SocketOwners

# For this long after an answer, its end may be on its way, or the client's next request.
KEPT_S = 1.0
# Names for cache scopes. No header can hold a NUL, so none of these is an API key.
OWN_USER = ""
OTHER_USER = "\0user {}"
OTHER_MACHINE = "\0elsewhere"


@dataclass
class _Client:
    request: web.Request | None = None
    last_used: float = 0
    name: str | None = None
    # The bytes that had arrived of a body, and were unsent of an answer, at the last look.
    progress: tuple[int, int] = (0, 0)


class ClientConnections:
    """Follows the front end's connections through their requests, as its outermost middleware."""

    def __init__(self) -> None:
        # It is set once users are to be told apart, which keys make needless.
        self.owners: SocketOwners | None = None
        self.keeps_alive = True
        self._clients: WeakKeyDictionary[object, _Client] = WeakKeyDictionary()

    def close(self) -> None:
        if self.owners:
            self.owners.close()

    def _client(self, connection: web.RequestHandler) -> _Client:
        if connection.transport is None:  # It has closed.
            return _Client()
        return self._clients.setdefault(connection.transport, _Client())

    @web.middleware
    async def note_use(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        client = self._client(request.protocol)
        client.request, client.last_used = request, now()
        try:
            return await handler(request)
        finally:
            client.request, client.last_used = None, now()

    async def announce_closing(self, _: web.Request, response: web.StreamResponse) -> None:
        """Tells the client to connect anew, once connections are no longer kept alive."""
        if not self.keeps_alive:
            response.force_close()
            response.headers["Connection"] = "close"

    def idle_from(self, connection: web.RequestHandler) -> float:
        """Says when the connection may be closed for another. A stalled transfer holds no place."""
        client = self._client(connection)
        if client.request is not None and client.request.content.is_eof():
            return math.inf
        received = client.request.content.total_bytes if client.request else 0
        unsent = connection.transport.get_write_buffer_size() if connection.transport else 0
        if (received, unsent) != client.progress:
            client.progress, client.last_used = (received, unsent), now()
        return client.last_used + KEPT_S

    def user_of(self, request: web.Request) -> str:
        """Names the user of this machine who sent the request. It is asked once a connection."""
        client = self._client(request.protocol)
        if client.name is None:
            client.name = self._name(request)
        return client.name

    def _name(self, request: web.Request) -> str:
        if self.owners is None:
            return OWN_USER
        theirs, ours = (request.get_extra_info(name) for name in ("peername", "sockname"))
        user = self.owners.owner(theirs, ours) if theirs and ours else None
        if user is None:
            return OTHER_MACHINE
        return OWN_USER if user == os.geteuid() else OTHER_USER.format(user)
