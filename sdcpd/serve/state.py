"""Small files in the state folder: the secrets behind scopes, and where the daemon listens."""

import contextlib
import hmac
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from sdcpd.errors import UserError
from sdcpd.private_files import write_private

SECRET_BYTES = 32

log = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(state: Path) -> Iterator[None]:
    """Keeps every other sdcpd out of the state folder. The lock ends with this process."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(state / "serve.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another sdcpd is using {state}. Stop it, or choose another --state-dir."
        ) from None
    try:
        yield
    finally:
        lock.release()


class Scopes:
    """Gives each client's name a scope that lasts, and from which the name cannot be worked out."""

    def __init__(self, secret: Path, loss: str) -> None:
        """`loss` says what is lost with the file of the secret."""
        self._path = secret
        self._given_out: set[bytes] = set()
        if self._path.exists():
            self._secret = self._path.read_bytes()
            # A crash can leave zeros in a file, and anybody could guess those.
            if len(self._secret) == SECRET_BYTES and bytes(8) not in self._secret:
                return
            log.warning("%s was damaged. With the new one, %s.", self._path, loss)
        self.renew()
        self.save()

    def of(self, name: str) -> bytes:
        scope = hmac.digest(self._secret, name.encode(), "sha256")[:16]
        self._given_out.add(scope)
        return scope

    def renew(self) -> set[bytes]:
        """Changes every scope, which puts all that is cached out of later requests' reach.

        Returns the old scopes that were in use, of which workers may still hold KV.
        """
        self._secret = secrets.token_bytes(SECRET_BYTES)
        retired, self._given_out = self._given_out, set()
        return retired

    def save(self) -> None:
        """Keeps the scopes for the next start. It waits for the disk."""
        write_private(self._path, self._secret)


class DaemonAddress(msgspec.Struct):
    """How the command line finds a daemon. Whoever can read the key may administer it."""

    url: str
    key: str
    version: int = 1

    @contextlib.contextmanager
    def published(self, state: Path) -> Iterator[None]:
        write_private(state / "running.json", msgspec.json.encode(self))
        # Under systemd, every user may learn the address.
        if runtime := os.environ.get("RUNTIME_DIRECTORY"):
            with contextlib.suppress(OSError):
                public = Path(runtime, "running.json")
                write_private(public, msgspec.json.encode(DaemonAddress(self.url, "")))
                public.chmod(0o644)
        try:
            yield
        finally:
            (state / "running.json").unlink(missing_ok=True)

    @staticmethod
    def read(state: Path) -> "DaemonAddress | None":
        try:
            return msgspec.json.decode((state / "running.json").read_bytes(), type=DaemonAddress)
        except (OSError, ValueError):
            return None
