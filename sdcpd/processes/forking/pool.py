"""Calls the methods of a service that lives in other processes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from sdcpd.api_errors import ApiError
from sdcpd.errors import TransientError, UserError
from sdcpd.processes.child import OUTSIDE_SIGNALS
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.processes.forking.handles import ChildDied, ForkedChild, ForkServer, ForkServerGone
from sdcpd.processes.forking.limits import explain_death, explain_shortage
from sdcpd.processes.forking.wire import NeedsWarmUp, Reply
from sdcpd.processes.large_frames import Pickled
from sdcpd.processes.watching import private_bytes
from sdcpd.tasks import uninterrupted

MAX_CHILDREN = 4
MAX_CALLS = 512
# Calls above this size leave one child to the others.
LARGE_CALL_BYTES = 64 << 10
# One child stays ready. Any others that are idle end within this time.
SPARE_CHILD_S = 10
# A call is made again after a warm-up, or after a death that it did not cause.
MAX_ATTEMPTS = 5

Arguments = Callable[[], AbstractAsyncContextManager[tuple[object, ...]]]

log = logging.getLogger(__name__)


class ProcessPool:
    """Runs a service's methods in forked children, several at once.

    Whatever a call does to its process, only that call fails, with an error that says why. A call
    that is cancelled takes its process with it, so no work goes on for a client that has left.
    Processes are started when they are needed, also in place of any that have died.

    `service` names a class as "module:Class", so that this process need not import it. The block
    of `arguments` gives that class's arguments, and lasts until it has been built. All pools of a
    daemon share one `memory`.
    """

    def __init__(self, service: str, arguments: Arguments, memory: CallMemory) -> None:
        self._memory = memory
        self._service = service
        self._arguments = arguments
        self._server: ForkServer | None = None
        self._starting: asyncio.Task[ForkServer] | None = None
        self._idle: list[ForkedChild] = []
        self._trimming: asyncio.TimerHandle | None = None
        self._places = asyncio.Semaphore(MAX_CHILDREN)
        self._places_for_large = asyncio.Semaphore(MAX_CHILDREN - 1)
        self._num_calls = 0
        self._warm_ups = 0
        self._is_closed = False

    async def start(self) -> None:
        """Builds the service now, ahead of the first call. Raises UserError if that fails."""
        try:
            await self._running_server()
        except TransientError:
            await self._running_server()

    def private_bytes(self) -> int:
        """Measures the memory that closing it would make available, with no call running."""
        if self._server is None:
            return 0
        return private_bytes(self._server.process.pid) + sum(c.grown_bytes() for c in self._idle)

    async def close(self) -> None:
        """Ends every process of the pool, even if it is cancelled meanwhile."""
        self._is_closed = True
        await uninterrupted(self._end_processes())

    async def _end_processes(self) -> None:
        self._end_idle_children(keep=0)
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        if self._server:
            await self._server.close()

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls a method in a child. Raises its ApiError, or one that names a limit it exceeded."""
        call = Pickled((method, arguments))
        async with self._place(is_large=call.num_bytes > LARGE_CALL_BYTES):
            try:
                reply = await self._call_until_answered(call)
            except (UserError, OSError) as error:
                raise ApiError(f"The request cannot be prepared: {error}", status=503) from None
        for name, level, line in reply.log_lines:
            logging.getLogger(name).log(level, "%s", line)
        if reply.error:
            raise reply.error
        return reply.value

    @contextlib.asynccontextmanager
    async def _place(self, is_large: bool) -> AsyncIterator[None]:
        if self._num_calls >= MAX_CALLS:
            message = f"The server is busy: {MAX_CALLS} requests are waiting to be prepared."
            raise ApiError(message, status=429)
        self._num_calls += 1
        place_for_large = self._places_for_large if is_large else contextlib.nullcontext()
        try:
            async with place_for_large, self._places:
                yield
        finally:
            self._num_calls -= 1

    async def _call_until_answered(self, call: Pickled) -> Reply:
        was_killed = has_turn = False
        async with contextlib.AsyncExitStack() as turn:
            for _ in range(MAX_ATTEMPTS):
                try:
                    reply = await self._call_once(call, has_turn)
                except ForkServerGone:
                    continue
                except ChildDied as death:
                    if (shortage := death.shortage) is None:
                        # A first kill from outside may have nothing to do with this call.
                        if was_killed or -death.exit_code not in OUTSIDE_SIGNALS:
                            raise explain_death(death.activity, death.exit_code) from None
                        was_killed = True
                    elif shortage.is_its_own:
                        raise explain_shortage(death.activity, shortage.allowance_bytes) from None
                    else:
                        await turn.enter_async_context(self._memory.turn)
                        has_turn = True
                    continue
                if not isinstance(reply.error, NeedsWarmUp):
                    return reply
                self._warm_ups |= reply.error.flag
        raise UserError("the processes that do so keep dying.")

    async def _call_once(self, call: Pickled, has_turn: bool) -> Reply:
        child = self._take_idle_child()
        if child is None:
            server = await self._running_server()
            child = await server.fork(self._warm_ups)
        try:
            with self._memory.counting(child, has_turn):
                reply = await child.call(call)
        except BaseException:
            child.close()
            raise
        if reply.is_last or child.shortage or self._is_closed:
            child.close()
        else:
            self._keep(child)
        return reply

    def _take_idle_child(self) -> ForkedChild | None:
        while self._idle:
            child = self._idle.pop()
            if child.is_alive and child.warm_ups == self._warm_ups:
                return child
            child.close()
        return None

    def _keep(self, child: ForkedChild) -> None:
        self._idle.append(child)
        if len(self._idle) > 1 and self._trimming is None:
            loop = asyncio.get_running_loop()
            self._trimming = loop.call_later(SPARE_CHILD_S, self._end_idle_children, 1)

    def _end_idle_children(self, keep: int) -> None:
        if self._trimming:
            self._trimming.cancel()
            self._trimming = None
        while len(self._idle) > keep:
            self._idle.pop(0).close()

    async def _running_server(self) -> ForkServer:
        if self._is_closed:
            raise UserError("the server is stopping or changing its model.")
        if self._server and not self._server.is_gone:
            return self._server
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._start_server())
            # Everyone who waits for it may leave, and a failure is then nobody's to read.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        starting = self._starting
        # Unlike awaiting the task, this does not cancel it when one of those who wait leaves.
        await asyncio.wait([starting])
        if starting.cancelled():
            raise UserError("the server is stopping or changing its model.")
        return starting.result()

    async def _start_server(self) -> ForkServer:
        if self._server:
            log.warning("Restarting the process that prepares requests, which has died")
            await self._server.close()
        async with contextlib.AsyncExitStack() as on_failure:
            async with self._arguments() as arguments:
                server = await ForkServer.start(self._service, arguments)
                on_failure.push_async_callback(server.close)
            on_failure.pop_all()
        self._server = server
        return server
