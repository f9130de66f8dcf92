"""The listening socket that systemd holds from one daemon to the next, so that clients wait in it.

It comes as sd_listen_fds(3) describes. Either a socket unit made it, or an earlier daemon did, and
left it in the service's descriptor store.
"""

import contextlib
import os
import socket
from dataclasses import dataclass

from msgspec.structs import replace

from sdcpd.config.settings import Config
from sdcpd.errors import ConfigurationError
from sdcpd.serve.notify import Notifier
from sdcpd.serve.startup import listen_or_explain

FIRST_DESCRIPTOR = 3
# This tells a socket in the descriptor store from a socket unit's.
STORED_NAME = "sdcpd-stored"
_VARIABLES = ("LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDS", "LISTEN_FDNAMES", "FDSTORE")


@dataclass(frozen=True)
class HeldSockets:
    """What systemd has passed to this process."""

    of_unit: socket.socket | None
    stored: socket.socket | None
    has_store: bool

    @staticmethod
    def take() -> "HeldSockets":
        """Takes them out of the reach of child processes. Raises ConfigurationError."""
        pid, _, count, names, store_size = (os.environ.pop(name, "") for name in _VARIABLES)
        if pid != str(os.getpid()):
            count = "0"
        if not count.isdecimal():
            raise ConfigurationError(f"LISTEN_FDS must be a number, and not {count!r}.")
        name_of = dict(enumerate(names.split(":")))
        of_unit = stored = None
        for index in range(int(count)):
            listener = _listener(FIRST_DESCRIPTOR + index)
            if name_of.get(index) == STORED_NAME:
                stored = listener
            elif of_unit is None:
                of_unit = listener
            else:
                raise ConfigurationError(
                    "systemd passed more than one socket, and sdcpd listens on one. In a drop-in "
                    "for sdcpd.socket, put an empty ListenStream= before the new one."
                )
        return HeldSockets(of_unit, stored, has_store=store_size not in ("", "0"))

    @property
    def outlive_daemon(self) -> bool:
        return self.has_store or self.of_unit is not None

    def placed(self, config: Config) -> Config:
        """Gives the settings the address of a socket unit, by which exposure is then judged.

        Raises ConfigurationError if they ask for another address, since either may be the mistake.
        """
        if self.of_unit is None:
            return config
        host, port = self.of_unit.getsockname()[:2]
        default = Config()
        placed = replace(
            config,
            host=host if config.host == default.host else config.host,
            port=port if config.port == default.port else config.port,
        )
        if not _is_at(self.of_unit, placed):
            raise ConfigurationError(
                f"systemd's socket listens on {host} port {port}, but the settings say "
                f"{config.host} port {config.port}. Change ListenStream= with `systemctl edit "
                "sdcpd.socket`, or leave out `host` and `port`."
            )
        return placed

    def listener(self, config: Config, notifier: Notifier) -> socket.socket:
        """Returns a socket at the address of the placed settings, and has systemd hold it."""
        if self.stored:
            if self.of_unit is None and _is_at(self.stored, config):
                return self.stored
            notifier.remove_stored(STORED_NAME)
            # This frees the port at once, where systemd closes its copy a moment later.
            with self.stored, contextlib.suppress(OSError):
                self.stored.shutdown(socket.SHUT_RDWR)
        if self.of_unit:
            return self.of_unit
        listener = listen_or_explain(config.host, config.port, "--port")
        if self.has_store:
            notifier.store(STORED_NAME, listener)
        return listener


def _listener(descriptor: int) -> socket.socket:
    with contextlib.suppress(OSError):
        passed = socket.socket(fileno=descriptor)
        passed.set_inheritable(False)
        is_tcp = passed.family in (socket.AF_INET, socket.AF_INET6)
        if is_tcp and passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return passed
    raise ConfigurationError(
        f"Descriptor {descriptor} of LISTEN_FDS is not a listening TCP socket. The socket unit "
        "needs ListenStream= with an address and a port, and Accept=no."
    )


def _is_at(listener: socket.socket, config: Config) -> bool:
    host, port = listener.getsockname()[:2]
    try:
        found = socket.getaddrinfo(config.host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return config.port in (0, port) and any(address[0] == host for *_, address in found)
