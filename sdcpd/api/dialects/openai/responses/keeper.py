"""The daemon's responses: those that are running, and those in the store."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Container, Iterator
from dataclasses import dataclass

from sdcpd.api.answers.answer import new_answer_id
from sdcpd.api.backend import Backend, Library
from sdcpd.api.body_reader import MAX_HELD_BYTES, BodyReader
from sdcpd.api.dialects.openai.responses.background import BackgroundResponse, Services
from sdcpd.api.dialects.openai.responses.call import ResponsesCall, Save
from sdcpd.api.dialects.openai.responses.journal import Journal
from sdcpd.api.dialects.openai.responses.progress import Progress
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json
from sdcpd.response_store.file_format import Contents, Kind, Record
from sdcpd.response_store.folder import Key, NotStored, ResponseFolder
from sdcpd.response_store.store import ResponseStore
from sdcpd.tasks import uninterrupted

MAX_UNFINISHED = 128
# A background response that has no file stays in memory this long after its end, if no more than
# so many others have ended since.
UNSTORED_S = 600
MAX_UNSTORED = 128

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ForegroundResponse:
    request: bytes
    progress: Progress


class ResponseKeeper:
    """Finds a response wherever it is, and runs the background ones from daemon to daemon."""

    def __init__(
        self, store: ResponseStore, backend: Backend, library: Library, bodies: BodyReader
    ) -> None:
        self._store = store
        self._services = Services(backend, library, bodies)
        self._foreground: dict[Key, _ForegroundResponse] = {}
        self._background: dict[Key, BackgroundResponse] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # Those of `_background` that have ended with no file, the oldest first.
        self._unstored: dict[Key, asyncio.TimerHandle] = {}
        self._admission = asyncio.Lock()
        self._is_stopping = False

    # The daemon's start and stop.

    async def load(self) -> None:
        """Takes over what an earlier daemon left unfinished. It can be read, but does not run."""
        await self._services.turn.acquire()
        unfinished = await self._store.call(ResponseFolder.unfinished)
        for key, saved in sorted(unfinished.items(), key=lambda each: _seniority(each[1])):
            journal = Journal(key, self._store, saved.events)
            self._run(key, saved, journal, None, "a resumed response")

    def resume(self) -> None:
        """Lets those go on. A death before this, as in the first load, counts against none."""
        self._services.turn.release()

    def suspend(self) -> None:
        """Leaves every stored background response, and any that is yet to come, to the next daemon.

        The others go on for as long as answers in the foreground do.
        """
        self._is_stopping = True
        for response in self._background.values():
            if response.journal.has_file:
                response.suspend()

    async def run(self) -> None:
        """Suspends them if it is cancelled, as it is when the daemon ends for any other reason."""
        try:
            await asyncio.Event().wait()
        finally:
            self.suspend()

    async def close(self) -> None:
        """Waits for the last records. It comes after the models have stopped."""
        for response in self._background.values():
            response.suspend()
        await asyncio.gather(*self._tasks)

    # New responses.

    def stores(self, call: ResponsesCall) -> bool:
        return call.may_be_stored and self._store.is_on

    @contextlib.contextmanager
    def storing(self, owner: str, request: bytes, id: str, progress: Progress) -> Iterator[Save]:
        """Shows a response in the foreground while it runs, and gives the means to store it."""
        key = Key(owner, id)

        async def save(response: Json) -> bool:
            records = [Record(Kind.REQUEST, request), Record.of_json(Kind.RESPONSE, response)]
            # Its client may have deleted it meanwhile.
            return key in self._foreground and await self._create(key, records)

        self._foreground[key] = _ForegroundResponse(request, progress)
        try:
            yield save
        finally:
            self._foreground.pop(key, None)

    async def _create(self, key: Key, records: list[Record]) -> bool:
        try:
            await self._store.call(ResponseFolder.append, key, records)
        except NotStored as reason:
            log.warning("resp_%s is not stored: %s", key.id, reason)
            return False
        return True

    async def start(
        self, owner: str, scope: bytes, request: bytes, call: ResponsesCall, asker: str
    ) -> Journal:
        """Starts a background response, once it is in the store. Raises ApiError."""
        model = await self._services.library.listing(call.model or "", is_exact=False)
        async with self._admission:
            self._check_room(request)
            return await uninterrupted(self._start(owner, scope, request, call, model.name, asker))

    def _check_room(self, request: bytes) -> None:
        unfinished = [each for each in self._background.values() if not each.progress.has_ended]
        if len(unfinished) >= MAX_UNFINISHED:
            message = f"The server is busy: {MAX_UNFINISHED} background responses are unfinished."
            raise ApiError(message, status=429)
        if len(request) + sum(len(each.request) for each in unfinished) > MAX_HELD_BYTES:
            message = f"The server is busy: background responses hold {MAX_HELD_BYTES >> 20} MiB."
            raise ApiError(message, status=429)

    async def _start(
        self, owner: str, scope: bytes, request: bytes, call: ResponsesCall, model: str, asker: str
    ) -> Journal:
        key = Key(owner, new_answer_id())

        def first_events(is_stored: bool) -> list[Json]:
            progress = Progress(queued := call.queued(key.id, model, is_stored))
            return [progress.event(kind, response=queued) for kind in ("created", "queued")]

        events = first_events(is_stored=True)
        records = [Record(Kind.REQUEST, request), Record(Kind.SCOPE, scope)]
        records += [Record.of_json(Kind.EVENT, event) for event in events]
        if self.stores(call) and await self._create(key, records):
            journal = Journal(key, self._store, events)
        elif self._is_stopping:
            raise ApiError("The server is shutting down.", status=503)
        else:
            journal = Journal(key, None, first_events(is_stored=False))
        call.log_dropped()
        self._run(key, Contents(request, scope=scope), journal, call, asker)
        return journal

    def _run(
        self, key: Key, saved: Contents, journal: Journal, call: ResponsesCall | None, asker: str
    ) -> None:
        response = BackgroundResponse(key.id, saved, journal, self._services)
        self._background[key] = response
        if self._is_stopping:
            response.suspend()

        async def run() -> None:
            await response.run(call, asker)
            if response.progress.has_ended:
                self._retire(key, response)

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.remove)

    def _retire(self, key: Key, response: BackgroundResponse) -> None:
        if response.journal.has_file:
            self._forget(key)
        elif key in self._background:
            response.request = b""
            loop = asyncio.get_running_loop()
            self._unstored[key] = loop.call_later(UNSTORED_S, self._forget, key)
            if len(self._unstored) > MAX_UNSTORED:
                self._forget(next(iter(self._unstored)))

    def _forget(self, key: Key) -> None:
        self._background.pop(key, None)
        if timer := self._unstored.pop(key, None):
            timer.cancel()

    # Responses that exist.

    def journal_of(self, key: Key) -> Journal | None:
        """Returns a background response's journal, while that is in memory."""
        return response.journal if (response := self._background.get(key)) else None

    async def find(self, key: Key, wanted: Container[Kind] = ()) -> Contents | None:
        """Returns a response as it is now, with the wanted records if it has them."""
        if live := self._background.get(key) or self._foreground.get(key):
            request = live.request if Kind.REQUEST in wanted else b""
            return Contents(request, json.dumps(live.progress.so_far()).encode())
        try:
            return await self._store.call(ResponseFolder.read, key, wanted)
        except OSError as error:
            raise ApiError(f"The stored response cannot be read: {error}", status=503) from None

    async def renew(self, key: Key) -> None:
        await self._store.call(ResponseFolder.renew, key)

    async def cancel(self, key: Key) -> None:
        """Cancels a background response, if it is still running."""
        if response := self._background.get(key):
            await uninterrupted(response.cancel())

    async def delete(self, key: Key) -> bool:
        """Cancels and deletes a response, and says whether there was one."""
        existed = await self.find(key) is not None
        await self.cancel(key)
        self._forget(key)
        self._foreground.pop(key, None)
        await self._store.call(ResponseFolder.delete, key)
        return existed

    def forget_finished(self) -> None:
        """Drops the finished responses that are only in memory."""
        for key in list(self._unstored):
            self._forget(key)


def _seniority(saved: Contents) -> tuple[int, int]:
    """Puts the oldest first, and of those from one second, the one that has got furthest."""
    return saved.events[0]["response"]["created_at"], -len(saved.events)
