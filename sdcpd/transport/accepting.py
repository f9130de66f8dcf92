"""Accepts connections within a limit, so that they never use up the process's descriptors."""

import asyncio
import contextlib
import fcntl
import logging
import resource
import socket
import ssl
import termios
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from sdcpd.clock import now

# The soft limit of open files that a process raises its own to, and the most that it counts on.
WANTED_DESCRIPTORS = 8192
# A new connection keeps its place for this long, in which to say what it wants.
GRACE_S = 1.0
HANDSHAKE_TIMEOUT_S = 10
RETRY_S = 0.05
WARNING_PERIOD_S = 600

P = TypeVar("P", bound=asyncio.BaseProtocol)

log = logging.getLogger(__name__)


def raise_descriptor_limit() -> None:
    """Raises this process's soft limit, which its children inherit, as far as it may and must."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _usable(soft) < _usable(hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_usable(hard), hard))


def _usable(limit: int) -> int:
    return WANTED_DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit, WANTED_DESCRIPTORS)


def share_of_descriptors(share: float) -> int:
    return round(share * _usable(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def _is_sending(connection: socket.socket) -> bool:
    """Says whether the kernel holds bytes that the peer has not acknowledged."""
    return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))


@dataclass(eq=False)
class _Accepted(Generic[P]):
    socket: socket.socket
    kept_until: float
    # Known once any TLS handshake has ended.
    connection: tuple[asyncio.Transport, P] | None = None


class Acceptor(Generic[P]):
    """Serves a listening socket, with at most `limit` connections and one that waits for a place.

    At the limit, a newcomer takes the place of the connection that has been idle longest. If none
    is idle it waits, and those behind it stay in the kernel's queue, where they cost no descriptor.
    `idle_from` says from what time a connection counts as idle, which is never while it is in use.
    """

    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], P],
        tls: ssl.SSLContext | None,
        limit: int,
        idle_from: Callable[[P], float],
    ) -> None:
        self._listener = listener
        self._new_protocol = new_protocol
        # It may be replaced, as for a renewed certificate.
        self.tls = tls
        self._limit = limit
        self._idle_from = idle_from
        # Those that have closed are removed when the next one comes.
        self._accepted: list[_Accepted[P]] = []
        self._handshakes: set[asyncio.Task[None]] = set()
        self._warn_at = 0.0
        self._is_accepting = True
        self._wake = asyncio.Event()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Accepts during the block, and then closes the listener, but no established connection."""
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())
        try:
            yield
        finally:
            tasks = [self._accepting, *self._handshakes]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._listener.close()

    def stop_accepting(self) -> None:
        """Leaves later connections in the kernel's queue, for whoever has the listener next."""
        self._is_accepting = False
        self._wake.set()

    async def drain(self) -> None:
        """After `stop_accepting`, closes each connection once it is idle, until none is left."""
        await asyncio.wait([self._accepting])
        while self._num_open():
            for accepted in list(self._accepted):
                # Only the kernel can tell: a TLS transport does not count what it has encrypted.
                if _is_sending(accepted.socket):
                    accepted.kept_until = now() + GRACE_S
                elif self._expendable_from(accepted) <= now():
                    self._close(accepted)
            await asyncio.sleep(RETRY_S)

    async def _accept(self) -> None:
        while self._is_accepting:
            try:
                newcomer, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                await self._until_readable()
                continue
            except OSError as error:
                self._warn(f"Connections cannot be accepted: {error}.")
                await asyncio.sleep(RETRY_S)
                continue
            with contextlib.ExitStack() as on_cancel:
                on_cancel.enter_context(newcomer)
                await self._make_room()
                on_cancel.pop_all()
            accepted = _Accepted[P](newcomer, now() + GRACE_S)
            self._accepted.append(accepted)
            handshake = asyncio.create_task(self._connect(accepted))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
            # The new task takes charge of its socket, and a flood cannot hold up the event loop.
            await asyncio.sleep(0)

    async def _until_readable(self) -> None:
        loop = asyncio.get_running_loop()
        self._wake.clear()
        descriptor = self._listener.fileno()
        loop.add_reader(descriptor, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            loop.remove_reader(descriptor)

    async def _connect(self, accepted: _Accepted[P]) -> None:
        with contextlib.suppress(OSError):  # The peer left, or failed its handshake.
            accepted.connection = await asyncio.get_running_loop().connect_accepted_socket(
                self._new_protocol,
                accepted.socket,
                ssl=self.tls,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S if self.tls else None,
            )

    async def _make_room(self) -> None:
        while self._num_open() >= self._limit:
            self._warn(f"All {self._limit} connections are taken, so idle ones are closed.")
            idlest = min(self._accepted, key=self._expendable_from)
            if self._expendable_from(idlest) > now():
                await asyncio.sleep(RETRY_S)
            else:
                self._close(idlest)

    def _close(self, accepted: _Accepted[P]) -> None:
        if accepted.connection:
            accepted.connection[0].abort()
        else:
            with contextlib.suppress(OSError):  # The peer has just left.
                accepted.socket.shutdown(socket.SHUT_RDWR)
        # Its descriptor is closed within a few turns of the loop.
        self._accepted.remove(accepted)

    def _num_open(self) -> int:
        self._accepted = [each for each in self._accepted if each.socket.fileno() >= 0]
        return len(self._accepted)

    def _expendable_from(self, accepted: _Accepted[P]) -> float:
        idle_from = self._idle_from(accepted.connection[1]) if accepted.connection else 0
        return max(accepted.kept_until, idle_from)

    def _warn(self, message: str) -> None:
        if now() >= self._warn_at:
            self._warn_at = now() + WARNING_PERIOD_S
            log.warning("Port %d: %s", self._listener.getsockname()[1], message)
