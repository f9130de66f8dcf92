"""A fork server and its children, as `serve` sees them."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from sdcpd.processes.child import Child, ChildEnded, Launch, started
from sdcpd.processes.environment import NO_GPU
from sdcpd.processes.forking.limits import Activity
from sdcpd.processes.forking.wire import BIRTH, DEATH, ORDER, Reply
from sdcpd.processes.large_frames import Pickled, receive_message
from sdcpd.processes.watching import FROZEN_LOAD_S, FROZEN_S, private_bytes, watching

# For a fork server to end its children and collect them.
EXIT_S = 1.0

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ForkServerGone(Exception):
    """The fork server has died, so the call must be made again with a new one."""


class ChildDied(Exception):
    """A forked child died during a call. `activity` is what it was doing."""

    def __init__(self, exit_code: int, activity: Activity, shortage: "Shortage | None") -> None:
        super().__init__(exit_code, activity)
        self.shortage = shortage
        self.exit_code = exit_code
        self.activity = activity


@dataclass(frozen=True)
class Shortage:
    """Why a child was ended for its memory."""

    allowance_bytes: int
    # Whether it held more than that by itself, and not only together with others.
    is_its_own: bool


class ForkServer:
    """A running fork server, from which children can be ordered."""

    def __init__(self, process: Child, exit_stack: contextlib.AsyncExitStack) -> None:
        self.is_gone = False
        self.process = process
        self._exit_stack = exit_stack

    @classmethod
    async def start(cls, service: str, arguments: tuple[object, ...]) -> Self:
        """Starts one, and waits until it has built the service. Raises UserError if it cannot."""
        # OpenBLAS and a GPU's driver would start threads, which a fork does not survive.
        environment = os.environ | NO_GPU | {"OPENBLAS_NUM_THREADS": "1"}
        launch = Launch(
            "sdcpd.processes.forking.fork_server", (service, arguments), (), environment
        )
        async with contextlib.AsyncExitStack() as exit_stack:
            process = await exit_stack.enter_async_context(started(launch))
            try:
                with process.watched(FROZEN_LOAD_S):
                    await process.receive()
            except ChildEnded as ending:
                died = f"The process that prepares requests died: {ending}."
                raise process.failure(str(ending) if process.gave_up else died) from None
            return cls(process, exit_stack.pop_all())

    async def fork(self, warm_ups: int) -> "ForkedChild":
        """Orders a child that has had these warm-ups. Raises ForkServerGone."""
        connection, their_connection = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            on_failure.enter_context(lifeline)
            try:
                with self._ordering(warm_ups, their_connection, their_lifeline):
                    streams = []
                    for end in (connection, lifeline):
                        streams.append(await asyncio.open_unix_connection(sock=end))
                        on_failure.callback(streams[-1][1].transport.abort)
                    (pid,) = BIRTH.unpack(await streams[1][0].readexactly(BIRTH.size))
            except (asyncio.IncompleteReadError, OSError):
                self.is_gone = True
                raise ForkServerGone from None
            on_failure.pop_all()
        return ForkedChild(self, pid, warm_ups, *streams)

    @contextlib.contextmanager
    def _ordering(
        self, warm_ups: int, connection: socket.socket, lifeline: socket.socket
    ) -> Iterator[None]:
        """Sends a child's two sockets, and closes our copies after the block, which awaits it.

        macOS may shut down a socket that is closed while it is still on its way.
        """
        with connection, lifeline, self.process.watched(FROZEN_LOAD_S):
            descriptors = [connection.fileno(), lifeline.fileno()]
            self.process.send_descriptors(ORDER.pack(warm_ups), descriptors)
            # Our copy would hide the fork server's death from whoever reads the other end.
            death = asyncio.create_task(self.process.wait())
            death.add_done_callback(lambda _: lifeline.close())
            try:
                yield
            finally:
                death.cancel()

    async def close(self) -> None:
        """Ends the fork server and all of its children."""
        self.is_gone = True
        async with self._exit_stack:
            await self.process.stop(EXIT_S)


class ForkedChild:
    """A child of a fork server, which answers one call at a time."""

    def __init__(
        self, server: ForkServer, pid: int, warm_ups: int, connection: _Stream, lifeline: _Stream
    ) -> None:
        self.warm_ups = warm_ups
        self.shortage: Shortage | None = None
        self._server = server
        self._pid = pid
        self._replies, self._calls = connection
        self._news, self._lifeline = lifeline

    @property
    def is_alive(self) -> bool:
        """Whether it still runs, as far as we have heard, and its fork server too."""
        return not (self._replies.at_eof() or self._news.at_eof())

    async def call(self, call: Pickled) -> Reply:
        """Sends a call, and waits for the reply. Raises ChildDied or ForkServerGone."""
        try:
            with watching(self._pid, lambda hang: self._kill(), FROZEN_S):
                await call.send(self._calls)
                reply: Reply = await receive_message(self._replies)
        except EOFError:
            raise await self._cause_of_death() from None
        return reply

    def grown_bytes(self) -> int:
        """Measures the memory that it holds beyond what it shares with its fork server."""
        return max(0, private_bytes(self._pid) - private_bytes(self._server.process.pid))

    def end_for_memory(self, allowance_bytes: int, is_its_own: bool) -> None:
        self.shortage = Shortage(allowance_bytes, is_its_own)
        self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    async def _cause_of_death(self) -> ChildDied | ForkServerGone:
        try:
            self._lifeline.write_eof()
            with self._server.process.watched(FROZEN_LOAD_S):
                exit_code, activity = DEATH.unpack(await self._news.readexactly(DEATH.size))
        except (asyncio.IncompleteReadError, OSError):
            self._server.is_gone = True
            return ForkServerGone()
        return ChildDied(exit_code, Activity(activity), self.shortage)

    def close(self) -> None:
        """Has the fork server kill it, whatever it is doing."""
        self._calls.transport.abort()
        self._lifeline.transport.abort()
