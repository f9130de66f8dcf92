"""Tells systemd how the daemon is doing, as sd_notify(3) describes, if systemd is there."""

import array
import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator

EXTENSION_S = 60
EXTENSION_PERIOD_S = 10
PINGS_PER_WATCHDOG_PERIOD = 3


class Notifier:
    """Sends systemd progress, readiness and watchdog pings. Sending never blocks or fails."""

    def __init__(self) -> None:
        # Taken out of the environment, since they are not meant for the workers.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        watchdog_us = os.environ.pop("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_s = int(watchdog_us) / 1e6 if watchdog_us.isdigit() else 0
        self._is_starting = True
        self._num_reloads = 0

    def _send(self, message: str, *descriptors: int) -> None:
        if self._address:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
            ):
                out.setblocking(False)
                data = message.encode(errors="replace")
                out.sendmsg([data], [rights] if descriptors else [], 0, self._address)

    def status(self, text: str) -> None:
        self._send("STATUS=" + " ".join(text.split()))

    def store(self, name: str, listener: socket.socket) -> None:
        """Has systemd keep a socket open, and pass it to the next daemon after a restart."""
        self._send(f"FDSTORE=1\nFDNAME={name}", listener.fileno())

    def remove_stored(self, name: str) -> None:
        self._send(f"FDSTOREREMOVE=1\nFDNAME={name}")

    def ready(self) -> None:
        self._is_starting = False
        self._send("READY=1")

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """Has systemd wait for `systemctl reload`, which may have to pull a model."""
        self._num_reloads += 1
        try:
            yield
        finally:
            self._num_reloads -= 1

    def stopping(self, stop_s: float) -> None:
        """Has systemd wait for the time that answers get, and for the saving that follows."""
        self._is_starting = False
        self._send("STOPPING=1")
        self._extend_timeout(stop_s + EXTENSION_S)

    def _extend_timeout(self, seconds: float) -> None:
        self._send(f"EXTEND_TIMEOUT_USEC={round(seconds * 1e6)}")

    async def run(self) -> None:
        """Pings systemd from the event loop, so that it notices if that loop hangs.

        A start may go on for any time: a download or a load that stalls has limits of its own.
        """
        period_s: float = EXTENSION_PERIOD_S
        if self._watchdog_s:
            period_s = min(period_s, self._watchdog_s / PINGS_PER_WATCHDOG_PERIOD)
        while True:
            if self._is_starting or self._num_reloads:
                self._extend_timeout(EXTENSION_S)
            if self._watchdog_s:
                self._send("WATCHDOG=1")
            await asyncio.sleep(period_s)
