"""Tokenises for a model that is not loaded, so that counting tokens never loads its weights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from sdcpd.api.answers.preparer_client import PreparerClient
from sdcpd.api_errors import ApiError
from sdcpd.router.service import MAX_QUEUED
from sdcpd.serve.hosting.model_finder import ModelVersion

# A vocabulary takes up to some hundred megabytes, so one that goes unused for a whole period of
# this length is closed.
IDLE_PERIOD_S = 30


class SparePreparer:
    """Keeps the preparer of at most one unloaded model open. Requests use it one at a time."""

    def __init__(
        self, open_preparer: Callable[[ModelVersion], AbstractAsyncContextManager[PreparerClient]]
    ) -> None:
        self._open_preparer = open_preparer
        self._open: dict[ModelVersion, PreparerClient] = {}
        self._exit_stack = contextlib.AsyncExitStack()
        self._turn = asyncio.Lock()
        self._num_users = 0
        self._was_used = asyncio.Event()

    @contextlib.asynccontextmanager
    async def use(self, version: ModelVersion) -> AsyncIterator[PreparerClient]:
        """Yields the model's preparer. Raises UserError if its vocabulary cannot be loaded."""
        if self._num_users >= MAX_QUEUED:
            raise ApiError(f"{MAX_QUEUED} requests are waiting for a vocabulary.", status=429)
        self._num_users += 1
        try:
            async with self._turn:
                if version not in self._open:
                    await self._close()
                    opening = self._open_preparer(version)
                    self._open[version] = await self._exit_stack.enter_async_context(opening)
                yield self._open[version]
        finally:
            self._num_users -= 1
            self._was_used.set()

    def private_bytes(self) -> int:
        """Measures the memory that it will give back by itself."""
        return sum(preparer.private_bytes() for preparer in self._open.values())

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
