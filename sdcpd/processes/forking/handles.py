"""A fork server and its children, as `serve` sees them."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Self

import psutil

from sdcpd.errors import UserError
from sdcpd.processes.forking.limits import Activity
from sdcpd.processes.forking.wire import BIRTH, DEATH, LENGTH, ORDER, Reply
from sdcpd.tasks import uninterrupted

# A process that has work, and gets no processor time at all for this long, is frozen and is killed.
# A fork server gets longer, because it may be waiting for a slow disk.
FROZEN_CHILD_S = 10
FROZEN_SERVER_S = 60
# For a fork server to end its children and collect them.
EXIT_S = 1.0

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ForkServerGone(Exception):
    pass


class ChildDied(Exception):
    def __init__(self, exit_code: int, activity: Activity) -> None:
        super().__init__(exit_code, activity)
        self.exit_code = exit_code
        self.activity = activity


class ForkServer:
    def __init__(self, process: asyncio.subprocess.Process, control: socket.socket) -> None:
        self.is_gone = False
        self._process = process
        self._control = control

    @classmethod
    async def start(cls, service: str, arguments: tuple[object, ...]) -> Self:
        """Raises UserError if the service cannot be built."""
        control, theirs = socket.socketpair()
        control.setblocking(False)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(control)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "sdcpd.processes.forking.fork_server"),
                str(theirs.fileno()),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                # Both libraries would start threads, and CUDA would take memory on the GPU too.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Ctrl-C is for the daemon
            )
            on_failure.pop_all()
        server = cls(process, control)
        try:
            await server._build(service, arguments)
        except BaseException:
            await server.close(wait_s=0)
            raise
        return server

    async def _build(self, service: str, arguments: tuple[object, ...]) -> None:
        line = b""
        if self._process.stdin and self._process.stdout:
            self._process.stdin.write(pickle.dumps((service, arguments)))
            with self.watched():
                line = await self._process.stdout.readline()
        if line != b"\n":
            reason = line.decode(errors="replace").strip()
            raise UserError(reason or "The process that prepares requests died as it started.")

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return _killed_if_frozen(self._process.pid, FROZEN_SERVER_S)

    async def fork(self, warm_ups: int) -> "Child":
        connection, their_connection = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            on_failure.enter_context(lifeline)
            try:
                with their_connection, their_lifeline:
                    theirs = [their_connection.fileno(), their_lifeline.fileno()]
                    socket.send_fds(self._control, [ORDER.pack(warm_ups)], theirs)
                streams = []
                for end in (connection, lifeline):
                    streams.append(await asyncio.open_unix_connection(sock=end))
                    on_failure.callback(streams[-1][1].transport.abort)
                with self.watched():
                    (pid,) = BIRTH.unpack(await streams[1][0].readexactly(BIRTH.size))
            except (asyncio.IncompleteReadError, OSError):
                self.is_gone = True
                raise ForkServerGone from None
            on_failure.pop_all()
        return Child(self, pid, warm_ups, *streams)

    async def close(self, wait_s: float = EXIT_S) -> None:
        self.is_gone = True
        self._control.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), wait_s)
        finally:
            if self._process.returncode is None:
                # The whole group, so that no child is left at its work.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            await uninterrupted(self._process.wait())


class Child:
    def __init__(
        self, server: ForkServer, pid: int, warm_ups: int, connection: _Stream, lifeline: _Stream
    ) -> None:
        self.warm_ups = warm_ups
        self._server = server
        self._pid = pid
        self._replies, self._calls = connection
        self._news, self._lifeline = lifeline

    @property
    def is_alive(self) -> bool:
        """As far as we have heard, and with a fork server that can still end it."""
        return not (self._replies.at_eof() or self._news.at_eof())

    async def call(self, call: bytes) -> Reply:
        """Raises ChildDied or ForkServerGone."""
        try:
            self._calls.write(LENGTH.pack(len(call)) + call)
            with _killed_if_frozen(self._pid, FROZEN_CHILD_S):
                (length,) = LENGTH.unpack(await self._replies.readexactly(LENGTH.size))
                reply: Reply = pickle.loads(await self._replies.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._cause_of_death() from None
        return reply

    async def _cause_of_death(self) -> ChildDied | ForkServerGone:
        try:
            self._lifeline.write_eof()
            with self._server.watched():
                exit_code, activity = DEATH.unpack(await self._news.readexactly(DEATH.size))
        except (asyncio.IncompleteReadError, OSError):
            self._server.is_gone = True
            return ForkServerGone()
        return ChildDied(exit_code, Activity(activity))

    def close(self) -> None:
        """The fork server kills it, whatever it is doing."""
        self._calls.transport.abort()
        self._lifeline.transport.abort()


@contextlib.contextmanager
def _killed_if_frozen(pid: int, limit_s: float) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check(used_before_s: float | None) -> None:
        nonlocal timer
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            if times.user + times.system == used_before_s:
                process.kill()
            else:
                timer = loop.call_later(limit_s, check, times.user + times.system)

    # Nearly every wait is over before the first look, and so costs no system call.
    timer = loop.call_later(limit_s / 10, check, None)
    try:
        yield
    finally:
        timer.cancel()
