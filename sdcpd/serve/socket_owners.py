"""Asks Linux which user owns the other end of a TCP connection, as sock_diag(7) describes."""

import logging
import socket
import struct
import sys
from typing import Any

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
ANY_STATE = NO_COOKIE = 0xFFFF_FFFF

# nlmsghdr: length, type, flags, sequence number, sender.
_HEADER = struct.Struct("=IHHII")
# inet_diag_req_v2: family, protocol, extensions, states, and inet_diag_sockid, which is the ends,
# an interface and a cookie.
_REQUEST = struct.Struct("=BBBxI36sIII")
# The socket's own port, its peer's port, its own address and its peer's address.
_ENDS = struct.Struct("!HH16s16s")
# Of inet_diag_msg: the port of the socket's peer, and at the end its user and its inode.
_REPLY = struct.Struct("=6x2s56xII")
REPLY_BYTES = 4096

# A host and a port, and for IPv6 also a flow label and an interface.
Address = tuple[Any, ...]

log = logging.getLogger(__name__)


class SocketOwners:
    """Looks sockets up by their addresses. The kernel answers from a hash table, without waiting.

    `open` makes one.
    """

    def __init__(self, kernel: socket.socket, family: socket.AddressFamily) -> None:
        self._kernel = kernel
        self._family = family

    @staticmethod
    def open(listener: socket.socket) -> "SocketOwners | None":
        """Returns one for the listener's connections, or None if this system cannot tell."""
        if sys.platform != "linux":
            return None
        try:
            kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG)
        except OSError as error:
            log.warning("Users cannot be told apart (%s), so they share one cache.", error)
            return None
        kernel.setblocking(False)
        owners = SocketOwners(kernel, listener.family)
        # This also has the kernel load its module for such questions, which takes time.
        nobody = ("::" if listener.family == socket.AF_INET6 else "0.0.0.0", 0)
        if owners.owner(listener.getsockname(), nobody) is None:
            log.warning("Users cannot be told apart (no tcp_diag), so they share one cache.")
            owners.close()
            return None
        return owners

    def owner(self, address: Address, connected_to: Address) -> int | None:
        """Returns the user id of a socket, or None if no process on this machine holds it."""
        hosts = (
            socket.inet_pton(self._family, end[0].partition("%")[0])
            for end in (address, connected_to)
        )
        ends = _ENDS.pack(address[1], connected_to[1], *hosts)
        interface = address[3] if self._family == socket.AF_INET6 else 0
        request = _REQUEST.pack(
            self._family, socket.IPPROTO_TCP, 0, ANY_STATE, ends, interface, NO_COOKIE, NO_COOKIE
        )
        header = _HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
        try:
            self._kernel.send(header + request)
            reply = self._kernel.recv(REPLY_BYTES)
        except OSError:
            return None
        if _HEADER.unpack_from(reply)[1] != SOCK_DIAG_BY_FAMILY:
            return None
        peer_port, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
        # Without a connection the kernel gives any listener at that address, and for a socket that
        # its process has closed it may name root.
        return user if inode and int.from_bytes(peer_port) == connected_to[1] else None

    def close(self) -> None:
        self._kernel.close()
