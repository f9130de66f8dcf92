"""One process of an encoder's worker, as `serve` sees it."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import psutil

from sdcpd.planning.worker_plan import worker_environment
from sdcpd.processes.encoder_wire import (
    LENGTH,
    EncoderCall,
    EncoderReply,
    EncoderWorkerPlan,
    framed,
)
from sdcpd.serve.hosting.worker_supervisor import IDLE_LOAD_LIMIT_S, PASS_LIMIT_S, wait_for_exit
from sdcpd.tasks import uninterrupted
from sdcpd.transport.heartbeat import ticks

# A worker that has a slice, and uses no processor time at all for this long, is frozen.
FROZEN_S = 10
# A slice is one long input at most, but unlike a prompt that cannot be computed in chunks.
SLICE_LIMIT_S = 2 * PASS_LIMIT_S
COMMAND = (sys.executable, "-P", "-m", "sdcpd.encoder.main")


class EncoderChild:
    """Its exchanges never return if the process ends, so run them beside `wait_for_end`."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.process = process
        # It was killed because it went on working at one slice for too long.
        self.is_overdue = False
        self._reader = reader
        self._writer = writer
        self._is_loaded = False
        # For how long the present exchange has gone on, and been idle. None between exchanges.
        self._busy_s: float | None = None
        self._idle_s = 0.0
        self._hang: str | None = None

    async def load(self, plan: EncoderWorkerPlan) -> None:
        await self._exchange(plan, None)
        self._is_loaded = True

    async def answer(self, calls: list[EncoderCall]) -> list[EncoderReply]:
        replies: list[EncoderReply] = await self._exchange(calls, list[EncoderReply])
        return replies

    async def _exchange(self, message: object, reply_type: Any) -> Any:
        self._busy_s = self._idle_s = 0.0
        self._writer.write(framed(message))
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            data = await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, ConnectionError):
            return await asyncio.Future()
        self._busy_s = None
        return msgspec.msgpack.decode(data, type=reply_type)

    async def wait_for_end(self) -> str:
        """Kills the process if it hangs. Returns the reason why it ended."""
        watch = asyncio.create_task(self._kill_if_hung())
        try:
            reason = await wait_for_exit(self.process)
        finally:
            watch.cancel()
        return self._hang or reason

    async def _kill_if_hung(self) -> None:
        last_used_s = 0.0
        async for seconds in ticks():
            if self._busy_s is None:
                continue
            self._busy_s += seconds
            with contextlib.suppress(psutil.Error):
                times = psutil.Process(self.process.pid).cpu_times()
                used_s = times.user + times.system
                self._idle_s = self._idle_s + seconds if used_s == last_used_s else 0
                last_used_s = used_s
            self.is_overdue = self._is_loaded and self._busy_s >= SLICE_LIMIT_S
            is_frozen = self._idle_s >= (FROZEN_S if self._is_loaded else IDLE_LOAD_LIMIT_S)
            if self.is_overdue or is_frozen:
                self._hang = f"it ran for {SLICE_LIMIT_S:g} s" if self.is_overdue else "it froze"
                self.kill()
                return

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


@contextlib.asynccontextmanager
async def encoder_child(plan: EncoderWorkerPlan) -> AsyncIterator[EncoderChild]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            process = await asyncio.create_subprocess_exec(
                *COMMAND,
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                pass_fds=() if plan.core_share is None else (plan.core_share,),
                env=worker_environment(),
                start_new_session=True,  # Ctrl-C is for us
            )
            theirs.close()
            child = EncoderChild(process, reader, writer)
            try:
                yield child
            finally:
                child.kill()
                await uninterrupted(process.wait())
        finally:
            writer.transport.abort()
