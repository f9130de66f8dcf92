"""What the routes need from each API's adapter."""

import logging
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack, nullcontext

from aiohttp import web

from sdcpd.api.answers.answer import Answer
from sdcpd.api.backend import Backend
from sdcpd.api.request_log import describe_request
from sdcpd.api.streams import EVENTS, EarlyStream
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import GenerationRequest, Json

MAX_LOGGED_DROPS = 12

log = logging.getLogger(__name__)


class ApiCall(ABC):
    """A request that has been read, and that knows how its API replies.

    A subclass is built from a body's bytes, and raises ApiError for a bad one. That may happen in
    another process, so a call holds only plain data that can be pickled.
    """

    takes_images = False
    model: str | None
    requests: list[GenerationRequest]
    # What the request held that the model will not get. These name kinds of things, never text.
    dropped: list[str]
    is_streamed: bool
    # How long the model is to stay loaded afterwards. None leaves that as it is.
    keep_s: float | None = None

    async def run(self, request: web.Request, backend: Backend, scope: bytes) -> web.StreamResponse:
        """Takes the call from its model's loading to its reply."""
        self.log_dropped()
        waiting = self.early_stream().waiting(request) if self.is_streamed else nullcontext()
        async with AsyncExitStack() as stack:
            with waiting:
                served = await stack.enter_async_context(backend.use(self.model, self.keep_s))
                answering = served.answers(self.requests, scope, describe_request(request))
                answers = await stack.enter_async_context(answering)
            return await self.reply(request, answers, served.name)

    @abstractmethod
    async def reply(
        self, request: web.Request, answers: list[Answer], model_name: str
    ) -> web.StreamResponse: ...

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()

    def early_stream(self) -> EarlyStream:
        """Returns the stream that keeps the client waiting while its model loads."""
        return EarlyStream(EVENTS, ": loading\n\n", self.early_failure)

    def early_failure(self, error: ApiError) -> Json:
        """Returns the event that ends a stream that fails before its answer has begun."""
        return self.error_body(error)

    def log_dropped(self) -> None:
        kinds = list(dict.fromkeys(self.dropped))
        if len(kinds) > MAX_LOGGED_DROPS:
            kinds[MAX_LOGGED_DROPS:] = [f"{len(kinds) - MAX_LOGGED_DROPS} more"]
        if kinds:
            log.info("Left out of a request: %s", "; ".join(kinds))
