"""A child process as its parent sees it. `in_child.py` is the other side.

`serve` starts every child in the same way. Its standard input is a socket to its parent, on which
the first message is its plan: all that it needs to know. If it gives up, it writes the reason to
standard output and exits with GAVE_UP; with GAVE_UP_FOR_NOW if that reason may pass; or with
GAVE_UP_ON_GPU if the GPU is to blame.
"""

import asyncio
import contextlib
import logging
import math
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdcpd.errors import TransientError, UserError
from sdcpd.processes.framing import framed, receive_frame
from sdcpd.processes.large_frames import Pickled
from sdcpd.processes.watching import Hang, watching
from sdcpd.tasks import uninterrupted

GAVE_UP = 78
GAVE_UP_FOR_NOW = 75
GAVE_UP_ON_GPU = 69
# These come from outside, as from a user or from a kernel that is out of memory, and never from
# what the child was given to do.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM)
MAX_REASON_BYTES = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """How to start a child."""

    # Named and not imported, so that the parent never loads the child's code.
    module: str
    plan: object
    # Those that the child inherits, under the same numbers.
    descriptors: Sequence[int] = ()
    # For the libraries that read it as a process starts. None stands for the parent's own.
    environment: Mapping[str, str] | None = None


class ChildEnded(Exception):
    """The child ended where a message from it was due. The text is the reason."""


class Child:
    """A running child, with which messages can be exchanged. `started` makes one."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        connection: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.pid = process.pid
        # Why it was killed, if that was for hanging.
        self.hang: Hang | None = None
        self._process = process
        self._connection = connection
        self._reader = reader
        self._writer = writer
        self._ending = asyncio.create_task(self._collect())

    @property
    def exit_code(self) -> int | None:
        """The status with which it ended, negative for a signal, or None while it runs."""
        return self._process.returncode

    @property
    def gave_up(self) -> bool:
        """Whether it ended of its own accord, and said why."""
        return self.exit_code in (GAVE_UP, GAVE_UP_FOR_NOW, GAVE_UP_ON_GPU)

    def failure(self, message: str) -> UserError:
        """Makes the error for a child that ended too soon. It is transient if another might not."""
        code = self.exit_code
        may_pass = code is None or code == GAVE_UP_FOR_NOW or -code in OUTSIDE_SIGNALS
        return TransientError(message) if may_pass else UserError(message)

    def send(self, message: object) -> None:
        self._writer.write(framed(pickle.dumps(message)))

    async def ask(self, message: object) -> Any:
        """Sends a message of any size, and waits for the reply. Raises ChildEnded."""
        with contextlib.suppress(EOFError):  # `receive` tells why it has ended.
            await Pickled(message).send(self._writer)
        return await self.receive()

    def send_descriptors(self, note: bytes, descriptors: Sequence[int]) -> None:
        """Hands over open files, for `socket.recv_fds`. Raises OSError if the child has gone."""
        socket.send_fds(self._connection, [note], descriptors)

    async def receive(self) -> Any:
        """Waits for the child's next message. Raises ChildEnded."""
        try:
            return pickle.loads(await receive_frame(self._reader))
        except EOFError:
            raise ChildEnded(await self.wait()) from None

    def watched(
        self, frozen_s: float, limit_s: float = math.inf
    ) -> contextlib.AbstractContextManager[None]:
        """Kills the child if it hangs during the block, as `watching` defines that."""

        def kill(hang: Hang) -> None:
            self.hang = hang
            self._signal(signal.SIGKILL)

        return watching(self.pid, kill, frozen_s, limit_s)

    async def wait(self) -> str:
        """Waits for the child's end, and returns the reason for it."""
        return await asyncio.shield(self._ending)

    async def stop(self, limit_s: float) -> None:
        """Sends SIGTERM, and kills the child if it has not left after `limit_s`."""
        self._signal(signal.SIGTERM)
        in_time, _ = await asyncio.wait([self._ending], timeout=limit_s)
        if limit_s and not in_time:
            log.warning("Process %d had not saved its work and left after %g s.", self.pid, limit_s)
        await self.kill()

    async def kill(self) -> None:
        """Kills the child and collects it, even if the caller is cancelled meanwhile."""
        self._signal(signal.SIGKILL)
        await uninterrupted(self.wait())

    def _signal(self, number: int) -> None:
        if self.exit_code is None:
            # The signal goes to its whole group, so that no process that it forked is left.
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)

    async def _collect(self) -> str:
        output = b""
        while self._process.stdout and (data := await self._process.stdout.read(MAX_REASON_BYTES)):
            output = (output + data)[-MAX_REASON_BYTES:]
        code = await self._process.wait()
        if self.hang:
            return self.hang.value
        if self.gave_up:
            return output.decode(errors="replace").strip()
        return f"it was killed by signal {-code}" if code < 0 else f"it exited with status {code}"


@contextlib.asynccontextmanager
async def started(launch: Launch) -> AsyncIterator[Child]:
    """Runs a child for the length of the block, and then kills it. Raises OSError."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", launch.module),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                pass_fds=launch.descriptors,
                env=launch.environment,
                start_new_session=True,  # Ctrl-C is for the parent, which ends children in order.
            )
            theirs.close()
            child = Child(process, ours, reader, writer)
            try:
                child.send(launch.plan)
                yield child
            finally:
                await child.kill()
        finally:
            writer.transport.abort()
