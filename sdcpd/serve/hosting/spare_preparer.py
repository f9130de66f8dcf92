"""Tokenises for a model that is not loaded, so that counting tokens never loads its weights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from sdcpd.api.answers.preparer_client import PreparerClient
from sdcpd.api_errors import ApiError
from sdcpd.config.settings import ModelSettings
from sdcpd.router.service import MAX_QUEUED

# A vocabulary takes up to some hundred megabytes, so one that goes unused for a whole period of
# this length is closed.
IDLE_PERIOD_S = 30


class SparePreparer:
    """Keeps the preparer of at most one unloaded model open. Requests use it one at a time."""

    def __init__(
        self, open_preparer: Callable[[ModelSettings], AbstractAsyncContextManager[PreparerClient]]
    ) -> None:
        self._open_preparer = open_preparer
        self._open: dict[ModelSettings, PreparerClient] = {}
        self._exit_stack = contextlib.AsyncExitStack()
        self._turn = asyncio.Lock()
        self._num_users = 0
        self._was_used = asyncio.Event()

    @contextlib.asynccontextmanager
    async def use(self, entry: ModelSettings) -> AsyncIterator[PreparerClient]:
        """Yields the model's preparer. Raises UserError if its vocabulary cannot be loaded."""
        if self._num_users >= MAX_QUEUED:
            raise ApiError(f"{MAX_QUEUED} requests are waiting for a vocabulary.", status=429)
        self._num_users += 1
        try:
            async with self._turn:
                if entry not in self._open:
                    await self._close()
                    opening = self._open_preparer(entry)
                    self._open[entry] = await self._exit_stack.enter_async_context(opening)
                yield self._open[entry]
        finally:
            self._num_users -= 1
            self._was_used.set()

    async def run(self) -> None:
        """Closes the preparer when it has been idle, and when this task is cancelled."""
        try:
            while True:
                await self._was_used.wait()
                self._was_used.clear()
                await asyncio.sleep(IDLE_PERIOD_S)
                if not (self._was_used.is_set() or self._num_users):
                    async with self._turn:
                        await self._close()
        finally:
            await self._close()

    async def _close(self) -> None:
        self._open.clear()
        await self._exit_stack.aclose()
