"""A request to /v1/responses, and its reply if it is answered in the foreground."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

from aiohttp import web

from sdcpd.api.answers.answer import Answer
from sdcpd.api.dialects.common.bodies import TURN_CONTROLS, Refusals, read_json
from sdcpd.api.dialects.common.call import ApiCall
from sdcpd.api.dialects.common.keep_alive import seconds_to_keep
from sdcpd.api.dialects.common.reasoning import ReasoningObject
from sdcpd.api.dialects.common.tools import Toolbox
from sdcpd.api.dialects.openai.responses.body import ResponsesBody
from sdcpd.api.dialects.openai.responses.output import OutputForm
from sdcpd.api.dialects.openai.responses.progress import Progress, cancelled, failed
from sdcpd.api.dialects.openai.responses.references import References
from sdcpd.api.streams import EVENTS, Stream
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json

_REFUSED: Refusals = {
    **TURN_CONTROLS,
    **dict.fromkeys(("conversation", "prompt"), ("",)),
    "top_logprobs": (0,),
}

# Stores a response that has ended, and says whether it could.
Save = Callable[[Json], Awaitable[bool]]


class ResponsesCall(ApiCall):
    """A request to /v1/responses.

    A body with `references` is read no further. The route writes out the items to which it refers,
    and reads the result as one that `is_whole`.
    """

    takes_images = True
    # The route sets this if the response is to be stored. Within the block, it can be retrieved.
    storing: Callable[[str, Progress], AbstractContextManager[Save]] | None = None

    def __init__(self, data: bytes, is_whole: bool = False) -> None:
        body = read_json(data, ResponsesBody, _REFUSED)
        self.references = None if is_whole else References.in_body(body)
        if self.references:
            return
        toolbox = Toolbox()
        self.model = body.model
        self.dropped = []
        self.requests = [body.read(toolbox, self.dropped)]
        self.is_streamed = bool(body.stream)
        self.keep_s = seconds_to_keep(body.keep_alive)
        self.is_background = bool(body.background)
        self.may_be_stored = body.store is not False
        self.form = OutputForm(
            toolbox.client_names, body.only_warms_cache, body.has_origins, self.is_background
        )
        self._settings = _echoed_settings(body)

    def early_failure(self, error: ApiError) -> Json:
        # No response exists yet that could be said to have failed.
        members = {"code": error.code, "message": str(error), "param": error.param}
        return {"type": "error", "sequence_number": 0} | members | error.body()

    def queued(self, id: str, model_name: str, is_stored: bool) -> Json:
        """Returns the response as it is before its session begins."""
        return {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "queued",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **self._settings,
            "store": is_stored,
        }

    async def reply(
        self, request: web.Request, answers: list[Answer], model_name: str
    ) -> web.StreamResponse:
        (answer,) = answers
        queued = self.queued(answer.id, model_name, is_stored=self.storing is not None)
        progress = Progress(queued | self.form.beginning(answer, model_name))
        storing = self.storing(answer.id, progress) if self.storing else contextlib.nullcontext()
        with storing as save:
            if self.is_streamed:
                return await self._stream(request, answer, progress, save)
            async for kind, members in self.form.events(answer):
                progress.event(kind, **members)
            last = await _end(progress, self.form.outcome(answer), save)
            return web.json_response(last["response"])

    async def _stream(
        self, request: web.Request, answer: Answer, progress: Progress, save: Save | None
    ) -> web.StreamResponse:
        stream = Stream(EVENTS)

        def in_progress() -> Json:
            # This API's clients do not count a comment as a sign of life.
            return progress.event("in_progress", response=progress.response)

        try:
            async with stream.opened(request, lambda e: progress.ending(failed(e)), in_progress):
                await stream.send(progress.event("created", response=progress.response))
                await stream.send(in_progress())
                outcome = await self._send_items(stream, answer, progress)
                stream.stop_filling()
                await stream.send(await _end(progress, outcome, save))
        finally:
            # A client that has left may refer to what it has seen in its next turn.
            if not progress.has_ended:
                await _end(progress, cancelled(), save)
        return stream.response

    async def _send_items(self, stream: Stream, answer: Answer, progress: Progress) -> Json:
        """Sends the events about the output's items, and returns the response's outcome."""
        try:
            async for kind, members in self.form.events(answer):
                await stream.send(progress.event(kind, **members))
        except ApiError as error:
            return failed(error)
        return self.form.outcome(answer)


async def _end(progress: Progress, outcome: Json, save: Save | None) -> Json:
    """Returns the last event, once the response is stored, so that the next turn can follow it."""
    last = progress.ending(outcome)
    if save and not await save(progress.response):
        progress.response["store"] = False
    return last


def _echoed_settings(body: ResponsesBody) -> Json:
    """Returns the request's settings as a response repeats them, with a member for each."""
    reasoning = body.reasoning if isinstance(body.reasoning, ReasoningObject) else ReasoningObject()
    format = {"type": "text"} | (body.format or {})
    if format["type"] == "json_schema":
        format = {"name": "response", "description": None, "strict": True} | format
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "tools": [tool.echoed() for tool in body.tools or () if tool.is_run_by_client()],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": format},
        "reasoning": {"effort": reasoning.effort, "summary": reasoning.summary},
        "metadata": body.metadata or {},
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "previous_response_id": body.previous_response_id or None,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "max_tool_calls": None,
        "top_logprobs": 0,
        "truncation": body.truncation or "disabled",
        "service_tier": "default",
        "background": bool(body.background),
    }
