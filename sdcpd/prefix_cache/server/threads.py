"""The threads behind the prefix cache, arranged so that only reading a file waits for the disk."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from sdcpd.prefix_cache.server.disk_files import Entry
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.protocol.problems import Code, Problem

NUM_READERS = 4
# At a stop, the disk gets this long to take the blocks that are only in memory.
CATCH_UP_S = 5

T = TypeVar("T")


class CacheThreads:
    """Runs a PrefixIndex on a thread that never touches the disk, and its disk's work on others.

    One thread writes, behind the index. Reads have their own, so none queues behind a write.
    """

    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._keeper = ThreadPoolExecutor(1, "kv-cache")
        self._writer = ThreadPoolExecutor(1, "kv-cache-write")
        self._readers = ThreadPoolExecutor(NUM_READERS, "kv-cache-read")
        self._writing: asyncio.Task[None] | None = None
        self._may_have_work = False
        # Held from taking the disk's work to finishing it, so that a wipe never falls in between.
        self._writer_turn = asyncio.Lock()
        self._reads: dict[str, asyncio.Task[bytes | None]] = {}
        # The reads that have outlasted their readers' patience, and have still not ended.
        self._overdue: set[str] = set()

    def on_index(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Runs `work` next on the index's thread, and sees to any work that it leaves the disk."""
        outcome = self._on_keeper(work)
        self._wake_writer()
        return outcome

    def _wake_writer(self) -> asyncio.Task[None]:
        self._may_have_work = True
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_behind())
        return self._writing

    def _on_keeper(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._keeper, work)

    def _on_writer(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._writer, work)

    async def _write_behind(self) -> None:
        while self._may_have_work:
            self._may_have_work = False
            async with self._writer_turn:
                if work := await self._on_keeper(self._index.disk.take_work):
                    await self._on_writer(partial(self._index.disk.perform, work))
                    await self._on_keeper(partial(self._index.finish_disk_work, work))
                    self._may_have_work = True

    async def read(self, entry: Entry, wait_s: float) -> bytes:
        """Returns a block's bytes, and brings them into shared memory if they fit. Raises Problem.

        A read that takes longer than `wait_s` goes on for the next reader's sake. Until it ends,
        the disk counts as stalled, and nobody else waits for it.
        """
        name = entry.block.name
        data = await self.on_index(partial(self._index.read_without_disk, entry))
        if data is not None:
            await self.on_index(partial(self._index.promote, entry, data))
            return data
        if not self._overdue:
            if name not in self._reads:
                self._reads[name] = asyncio.create_task(self._read_file(entry))
            reading = self._reads[name]
            await asyncio.wait([reading], timeout=wait_s)
            if not reading.done():
                self._overdue.add(name)
            elif data := reading.result():
                return data
        raise Problem(Code.NOT_FOUND, "the disk did not give the block, or not in time")

    async def _read_file(self, entry: Entry) -> bytes | None:
        loop = asyncio.get_running_loop()
        try:
            data = await loop.run_in_executor(
                self._readers, self._index.disk.files.read, entry.block
            )
            await self.on_index(partial(self._index.promote, entry, data))
            return data
        except OSError as error:
            await self.on_index(partial(self._index.note_unreadable, entry, error))
            return None
        finally:
            del self._reads[entry.block.name]
            self._overdue.discard(entry.block.name)

    async def clear(self, retired_scopes: Collection[str]) -> None:
        """Returns once the index is empty and its files are gone. Raises OSError."""
        async with self._writer_turn:
            await self._on_keeper(partial(self._index.clear, retired_scopes))
            await self._on_writer(self._index.disk.files.wipe)

    async def catch_up(self) -> None:
        """Waits for the disk to take what is queued, for at most CATCH_UP_S."""
        await asyncio.wait([self._wake_writer()], timeout=CATCH_UP_S)

    def close(self) -> None:
        for task in (self._writing, *self._reads.values()):
            if task:
                task.cancel()
        for threads in (self._readers, self._writer, self._keeper):
            threads.shutdown(cancel_futures=True)
