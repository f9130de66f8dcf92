"""One background response, from its request or from the file that another daemon left."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from sdcpd.api.answers.answer import Answer
from sdcpd.api.answers.served_model import Lasting
from sdcpd.api.backend import Backend, Library
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api.dialects.openai.responses.journal import Journal
from sdcpd.api.dialects.openai.responses.progress import cancelled, failed
from sdcpd.api_errors import ApiError, internal_error
from sdcpd.prompting.request import Json
from sdcpd.protocol import codec
from sdcpd.response_store.file_format import Contents, Kind, Record
from sdcpd.tasks import first_of

# A response is given up once the daemon has died this often while working on it, with no new
# event in between. Any number of deaths that it makes progress through cost it nothing.
MAX_DEATHS = 2
# How often a response asks again for a place in a full queue.
RETRY_S = 1.0

_KILLS_DAEMON = (
    f"The daemon died {MAX_DEATHS} times while it worked on this response, which got no further."
)
_DIFFERS = "This response cannot go on, because its beginning now comes out differently."

log = logging.getLogger(__name__)


class BackgroundResponse:
    """Makes a response's events with no client attached.

    Its session's commit log is the truth about its tokens, and its events follow from those. After
    a restart they are therefore made again from the first, held against the journal's, and told
    from where the journal ends.
    """

    def __init__(
        self, id: str, saved: Contents, journal: Journal, backend: Backend, library: Library
    ) -> None:
        self.request = saved.request
        self.journal = journal
        self.progress = journal.progress
        self.session = saved.session
        self._id = id
        self._scope = saved.scope
        self._num_deaths = saved.num_deaths
        self._backend = backend
        self._library = library
        self._is_suspended = False
        self._is_interrupted = asyncio.Event()
        self._is_over = asyncio.Event()
        # It holds the turn of a resumed response, until that has got somewhere.
        self._on_trial = contextlib.AsyncExitStack()

    async def run(
        self,
        read_call: Callable[[], Awaitable[ResponsesCall]],
        asker: str,
        turn: contextlib.AbstractAsyncContextManager[object],
    ) -> None:
        """Runs the response until it ends or is suspended. `turn` is held up to its first news."""
        try:
            outcome = await first_of(self._outcome(read_call, asker, turn), self._interruption())
            if self._is_suspended:
                # A stop is no death.
                self._write_deaths(self._num_deaths)
            else:
                await self.journal.end(outcome)
            await self.journal.close()
        finally:
            self._is_over.set()

    async def cancel(self) -> None:
        """Ends the response as cancelled, unless it has ended, and waits until that is stored."""
        self._is_interrupted.set()
        await self._is_over.wait()
        if not self.progress.has_ended:  # It had been suspended.
            await self.journal.end(cancelled())

    def suspend(self) -> None:
        """Leaves the response and its commit log as they are, for the next daemon."""
        self._is_suspended = not self._is_interrupted.is_set() or self._is_suspended
        self._is_interrupted.set()

    async def _interruption(self) -> Json:
        await self._is_interrupted.wait()
        return cancelled()

    async def _outcome(
        self,
        read_call: Callable[[], Awaitable[ResponsesCall]],
        asker: str,
        turn: contextlib.AbstractAsyncContextManager[object],
    ) -> Json:
        if self.progress.has_ended:
            return self.progress.response
        try:
            if self._num_deaths >= MAX_DEATHS:
                raise ApiError(_KILLS_DAEMON, status=500)
            async with self._on_trial:
                await self._on_trial.enter_async_context(turn)
                self._write_deaths(self._num_deaths + 1)
                await self.journal.written()
                return await self._answer_when_admitted(await read_call(), asker)
        except ApiError as error:
            log.info("resp_%s failed: %s", self._id, error.summary)
            return failed(error)
        except Exception:
            log.exception("A background response failed")
            return failed(internal_error())

    def _write_deaths(self, count: int) -> None:
        self.journal.write(Record(Kind.DEATHS, b"%d" % count))

    async def _answer_when_admitted(self, call: ResponsesCall, asker: str) -> Json:
        while True:
            try:
                return await self._answer(call, asker)
            except ApiError as error:
                if error.status != 429:
                    raise
            await asyncio.sleep(RETRY_S)

    async def _answer(self, call: ResponsesCall, asker: str) -> Json:
        lasting = Lasting(self._id, self.session)
        async with (
            self._backend.use(await self._model_name(call), call.keep_s) as served,
            served.answers(call.requests, self._scope, asker, lasting) as (answer,),
        ):
            try:
                if self.session is None:
                    self.session = answer.generation.header
                    self.journal.write(Record(Kind.SESSION, codec.encode(self.session)))
                if self.progress.response["status"] == "queued":
                    begun = self.progress.response | call.form.beginning(answer, served.name)
                    self.journal.tell("in_progress", response=begun)
                await self._tell_items(call, answer)
                return call.form.outcome(answer)
            finally:
                if self._is_suspended:
                    answer.generation.suspend()

    async def _model_name(self, call: ResponsesCall) -> str | None:
        """Names the model that began the answer, if one has, whichever is now the default."""
        if self.progress.response["status"] == "queued":
            return call.model
        name: str = self.progress.response["model"]
        try:
            return (await self._library.listing(name, is_exact=True)).name
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(f"{name}, which began this answer, is gone.", status=404) from None

    async def _tell_items(self, call: ResponsesCall, answer: Answer) -> None:
        told = iter([event for event in self.journal.events if "output_index" in event])
        has_news = False
        async for kind, members in call.form.events(answer):
            if earlier := next(told, None):
                if _essence(earlier) != _essence({"type": f"response.{kind}"} | members):
                    raise ApiError(_DIFFERS, status=500)
                continue
            if not has_news:
                has_news, self._num_deaths = True, 0
                self._write_deaths(0)
                await self._on_trial.aclose()
            self.journal.tell(kind, **members)
        if next(told, None):
            raise ApiError(_DIFFERS, status=500)


def _essence(event: Json) -> tuple[object, ...]:
    """Returns what must be the same when an event is made again. An upgrade may add members."""
    item = event.get("item", {})
    return event["type"], event["output_index"], event.get("delta"), item.get("name")
