"""One background response, from its request or from the file that another daemon left."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field
from functools import partial

from sdcpd.api.answers.answer import Answer
from sdcpd.api.answers.served_model import Lasting
from sdcpd.api.backend import Backend, Library
from sdcpd.api.body_reader import BodyReader
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api.dialects.openai.responses.deaths import DeathCount
from sdcpd.api.dialects.openai.responses.journal import Journal
from sdcpd.api.dialects.openai.responses.progress import cancelled, failed
from sdcpd.api_errors import ApiError, internal_error
from sdcpd.prompting.request import Json
from sdcpd.protocol import codec
from sdcpd.response_store.file_format import Contents, Kind, Record
from sdcpd.router.stages import Stage
from sdcpd.tasks import first_of

# How often a response asks again for a place in a full queue, or for a model that did not load.
RETRY_S = 2.0
# A client would try again after a load that failed for a passing reason, and this has no client.
MAX_FAILED_LOADS = 3
# How often it looks whether its session has left the queue.
QUEUE_CHECK_S = 0.25

_DIFFERS = "This response cannot go on, because its beginning now comes out differently."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    """What all of a daemon's background responses work with."""

    backend: Backend
    library: Library
    bodies: BodyReader
    # Resumed responses take turns up to their first new event, so that one which kills the daemon
    # gets the blame alone.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class BackgroundResponse:
    """Makes a response's events with no client attached.

    Its session's commit log is the truth about its tokens, and its events follow from those. After
    a restart they are therefore made again from the first, held against the journal's, and told
    from where the journal ends.
    """

    def __init__(self, id: str, saved: Contents, journal: Journal, services: Services) -> None:
        self.request = saved.request
        self.journal = journal
        self.progress = journal.progress
        self._id = id
        self._scope = saved.scope
        self._session = saved.session
        self._deaths = DeathCount(journal, saved.num_deaths)
        self._services = services
        self._is_suspended = False
        self._is_interrupted = asyncio.Event()
        self._is_over = asyncio.Event()
        # It holds the turn of a resumed response, until that has got somewhere.
        self._turn = contextlib.AsyncExitStack()

    async def run(self, call: ResponsesCall | None, asker: str) -> None:
        """Runs the response until it ends or is suspended. A resumed one has no `call` yet."""
        try:
            outcome = await first_of(self._outcome(call, asker), self._interruption())
            if self._is_suspended and not self.progress.has_ended:
                self._deaths.excuse()  # A stop is no death.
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
        if not self._is_interrupted.is_set():  # One that has been cancelled stays so.
            self._is_suspended = True
            self._is_interrupted.set()

    async def _interruption(self) -> Json:
        await self._is_interrupted.wait()
        return cancelled()

    async def _outcome(self, call: ResponsesCall | None, asker: str) -> Json:
        if self.progress.has_ended:
            return self.progress.response
        try:
            self._deaths.check()
            async with self._turn:
                if call is None:
                    await self._turn.enter_async_context(self._services.turn)
                return await self._answer_when_admitted(call, asker)
        except ApiError as error:
            log.info("resp_%s failed: %s", self._id, error.summary)
            return failed(error)
        except Exception:
            log.exception("A background response failed")
            return failed(internal_error())

    async def _answer_when_admitted(self, call: ResponsesCall | None, asker: str) -> Json:
        parse = partial(ResponsesCall, is_whole=True)
        num_failed_loads = 0
        while True:
            self._deaths.suspect()
            await self.journal.written()
            try:
                call = call or await self._services.bodies.parse(parse, self.request)
                return await self._answer(call, asker)
            except ApiError as error:
                may_load_later = (error.status, error.code) == (503, "model_not_loaded")
                num_failed_loads += may_load_later
                if not (error.status == 429 or may_load_later):
                    raise
                if num_failed_loads >= MAX_FAILED_LOADS:
                    raise
            self._deaths.excuse()
            await asyncio.sleep(RETRY_S)

    async def _answer(self, call: ResponsesCall, asker: str) -> Json:
        lasting = Lasting(self._id, self._session)
        async with (
            self._services.backend.use(await self._model_name(call), call.keep_s) as served,
            served.answers(call.requests, self._scope, asker, lasting) as (answer,),
        ):
            try:
                if self._session is None:
                    self._session = answer.generation.header
                    self.journal.write(Record(Kind.SESSION, codec.encode(self._session)))
                if self.progress.response["status"] == "queued":
                    begun = self.progress.response | call.form.beginning(answer, served.name)
                    self.journal.tell("in_progress", response=begun)
                await first_of(self._tell_items(call, answer), self._excuse_while_queued(answer))
                return call.form.outcome(answer)
            finally:
                if self._is_suspended:
                    answer.generation.suspend()

    async def _excuse_while_queued(self, answer: Answer) -> None:
        """Keeps the deaths that happen during other answers from counting against this one."""
        await asyncio.sleep(QUEUE_CHECK_S)
        while answer.generation.stage is Stage.QUEUED:
            self._deaths.excuse()
            await asyncio.sleep(QUEUE_CHECK_S)
        self._deaths.suspect()
        await asyncio.Event().wait()

    async def _model_name(self, call: ResponsesCall) -> str | None:
        """Names the model that began the answer, if one has, whichever is now the default."""
        if self.progress.response["status"] == "queued":
            return call.model
        name: str = self.progress.response["model"]
        try:
            return (await self._services.library.listing(name, is_exact=True)).name
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(f"{name}, which began this answer, is gone.", status=404) from None

    async def _tell_items(self, call: ResponsesCall, answer: Answer) -> None:
        told = iter([event for event in self.journal.events if "output_index" in event])
        async for kind, members in call.form.events(answer):
            if earlier := next(told, None):
                if _essence(earlier) != _essence({"type": f"response.{kind}"} | members):
                    raise ApiError(_DIFFERS, status=500)
                continue
            if not self._deaths.is_cleared:
                self._deaths.clear()
                await self._turn.aclose()
            self.journal.tell(kind, **members)
        if next(told, None):
            raise ApiError(_DIFFERS, status=500)


def _essence(event: Json) -> tuple[object, ...]:
    """Returns what must be the same when an event is made again. An upgrade may add members."""
    item = event.get("item", {})
    return event["type"], event["output_index"], event.get("delta"), item.get("name")
