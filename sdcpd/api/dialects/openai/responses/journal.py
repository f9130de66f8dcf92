"""A background response's events: written to its file first, and then shown to its clients."""

import asyncio
import logging
from collections.abc import AsyncIterator

from sdcpd.api.dialects.openai.responses.progress import Progress
from sdcpd.prompting.request import Json
from sdcpd.response_store.file_format import Kind, Record
from sdcpd.response_store.folder import Key, NotStored, ResponseFolder
from sdcpd.response_store.store import ResponseStore

log = logging.getLogger(__name__)


class Journal:
    """Keeps every event, so that any client can read on from any of them.

    Records that come while others are being written share the next write. If the disk fails, the
    response goes on in memory, and the next write tries all that is missing again.
    """

    def __init__(self, key: Key, store: ResponseStore | None, events: list[Json]) -> None:
        """`events` are in the file already. Without a `store`, there is no file."""
        self.progress = Progress(events[0]["response"])
        for event in events:
            self.progress.follow(event)
        self.events = events
        self._key = key
        self._store = store
        self._num_shown = len(events)
        self._unwritten: list[Record] = []
        self._writer: asyncio.Task[None] | None = None
        self._has_warned = False
        self._is_closed = False
        self._has_news = asyncio.Event()

    @property
    def has_file(self) -> bool:
        return self._store is not None

    def tell(self, kind: str, **members: object) -> None:
        self._add(self.progress.event(kind, **members))

    def _add(self, event: Json) -> None:
        self.events.append(event)
        self.write(Record.of_json(Kind.EVENT, event))

    def write(self, record: Record) -> None:
        """Appends a record in the background. `written` waits for that."""
        self._unwritten.append(record)
        self._writer = self._writer or asyncio.create_task(self._write_all())

    async def written(self) -> None:
        if self._writer:
            await asyncio.shield(self._writer)

    async def _write_all(self) -> None:
        num_tried = 0
        try:
            while len(self._unwritten) > num_tried:
                records, num_events = list(self._unwritten), len(self.events)
                if await self._append(records):
                    del self._unwritten[: len(records)]
                    num_tried = 0
                else:
                    num_tried = len(records)
                self._num_shown = num_events
                self._announce()
        finally:
            self._writer = None

    async def _append(self, records: list[Record]) -> bool:
        try:
            if self._store:
                await self._store.call(ResponseFolder.append, self._key, records)
        except NotStored as reason:
            if not self._has_warned:
                log.warning("resp_%s goes on, but cannot be stored: %s", self._key.id, reason)
            self._has_warned = True
            if records[-1].kind is Kind.RESPONSE:
                await self._give_up_file()
            return False
        return True

    async def _give_up_file(self) -> None:
        """Deletes a file that cannot be finished, or the next start would make the answer again."""
        store, self._store = self._store, None
        # This is also the last event's response, which no client has been shown yet.
        self.progress.response["store"] = False
        if store:
            await store.call(ResponseFolder.delete, self._key)

    def _announce(self) -> None:
        self._has_news.set()
        self._has_news = asyncio.Event()

    async def end(self, outcome: Json) -> None:
        """Tells the last event, and finishes the file or else deletes it."""
        if not self.progress.has_ended:  # The last daemon may have died just after that event.
            self._add(self.progress.ending(outcome))
        self.write(Record.of_json(Kind.RESPONSE, self.progress.response))
        await self.written()

    async def close(self) -> None:
        """Lets the clients go, once they have all that there is."""
        await self.written()
        self._is_closed = True
        self._announce()

    async def following(self, start: int) -> AsyncIterator[Json]:
        """Yields the events from this number on, until the journal is closed."""
        while start < self._num_shown or not self._is_closed:
            if start < self._num_shown:
                yield self.events[start]
                start += 1
            else:
                await self._has_news.wait()
