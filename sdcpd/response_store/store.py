"""The folder of stored responses, as the event loop uses it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, ParamSpec, TypeVar

from sdcpd.config.settings import Config
from sdcpd.response_store.folder import ResponseFolder

COLLECTION_S = 60

P = ParamSpec("P")
T = TypeVar("T")


class ResponseStore:
    """Runs a ResponseFolder's methods on a thread of their own, in the order of their calls."""

    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._folder = ResponseFolder(config)
        self._folder.scan()
        self._thread = ThreadPoolExecutor(1, "responses")

    @property
    def is_on(self) -> bool:
        config = self._config()
        return bool(config.response_hours and config.response_disk)

    async def call(
        self, method: Callable[Concatenate[ResponseFolder, P], T], /, *args: P.args, **kw: P.kwargs
    ) -> T:
        """Calls a method of the folder, which goes on to its end even if the caller leaves."""
        work = self._thread.submit(method, self._folder, *args, **kw)
        return await asyncio.shield(asyncio.wrap_future(work))

    async def run(self) -> None:
        while True:
            await self.call(ResponseFolder.collect)
            await asyncio.sleep(COLLECTION_S)

    def close(self) -> None:
        self._thread.shutdown()
