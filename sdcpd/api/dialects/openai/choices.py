"""The replies that /v1/chat/completions and /v1/completions share: choices, whole or in chunks."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from sdcpd import __version__
from sdcpd.api.answers.answer import Answer, Step, joined
from sdcpd.api.dialects.common.call import ApiCall
from sdcpd.api.dialects.common.constraints import schema_in
from sdcpd.api.dialects.common.fields import CommonFields, Limit, StopString, StopStrings
from sdcpd.api.streams import EVENTS, Stream
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import GenerationRequest, Json, Prompt, sampling_of_choice

MAX_CHOICES = 32

Alternatives = Annotated[int, Meta(ge=0, le=20)]
T = TypeVar("T")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Predicted(Struct):
    text: str = ""


class _Prediction(Struct):
    content: str | list[_Predicted]

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class ChoiceFields(CommonFields, kw_only=True):
    """The fields that Chat Completions and Completions share."""

    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    stop: StopString | StopStrings | None = None
    stream_options: _StreamOptions | None = None
    response_format: Json | None = None
    prediction: _Prediction | None = None
    token_origins: bool | None = None

    def choices(self, prompt: Prompt, top_logprobs: int | None) -> list[GenerationRequest]:
        """Returns a request for each choice. Only seeds differ, and the first has the client's."""
        if self.best_of not in (None, self.n or 1):
            raise ApiError("`best_of` is not supported unless it equals `n`.", "best_of")
        limits = ("max_completion_tokens", "max_tokens", "n_predict")
        limit_name = next((name for name in limits if getattr(self, name) is not None), limits[0])
        schema = schema_in(self.response_format, "response_format")
        first = self.request(prompt, self.limit(limit_name), self.stop, schema, top_logprobs)
        first = replace(first, prediction=self.prediction.text() if self.prediction else "")
        samplings = (sampling_of_choice(first.sampling, index) for index in range(self.n or 1))
        return [replace(first, sampling=sampling) for sampling in samplings]


class Choices(ApiCall):
    """A call whose reply is a list of choices.

    It reads all its answers at once, so that each ends its session as soon as it is finished.
    """

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, body: ChoiceFields, requests: list[GenerationRequest], dropped: list[str]
    ) -> None:
        self.model = body.model
        self.requests = requests
        self.dropped = dropped
        self.is_streamed = bool(body.stream)
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._streams_origins = bool(body.token_origins)
        self._choices_per_prompt = body.n or 1

    def whole(self, index: int, answer: Answer, step: Step) -> Json:
        """Returns the members of a finished choice that hold its content."""
        return self.chunk(index, answer, step)

    @abstractmethod
    def chunk(self, index: int, answer: Answer, step: Step) -> Json:
        """Returns those members for one chunk of a stream. A choice's last has an empty step."""

    async def reply(
        self, request: web.Request, answers: list[Answer], model_name: str
    ) -> web.StreamResponse:
        head = {
            "id": self.id_prefix + answers[0].id,
            "object": self.chunk_kind if self.is_streamed else self.whole_kind,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": f"sdcpd-{__version__}",
        }
        if self.is_streamed:
            return await self._stream(request, answers, head)
        steps = await _together(answer.whole() for answer in answers)
        choices = [
            {"index": index, **self.whole(index, answer, steps[index])}
            | {"finish_reason": answer.finish_reason}
            for index, answer in enumerate(answers)
        ]
        return web.json_response(head | {"choices": choices} | self._totals(answers))

    async def _stream(
        self, request: web.Request, answers: list[Answer], head: Json
    ) -> web.StreamResponse:
        stream = Stream(EVENTS)
        unfinished = set(answers)

        def event(index: int, answer: Answer, step: Step, finish_reason: str | None) -> Json:
            choice = {"index": index, **self.chunk(index, answer, step)}
            if self._streams_origins:
                choice |= _origins(answer, step)
            return head | {"choices": [choice | {"finish_reason": finish_reason}]}

        async def send_choice(index: int, answer: Answer) -> None:
            async for step in answer.steps():
                if step.pieces or any(token.logprob for token in step.tokens):
                    await stream.send(event(index, answer, step, None))
            unfinished.remove(answer)
            last = event(index, answer, Step(), answer.finish_reason)
            if not unfinished and not self._streams_usage:
                last["timings"] = answers[0].timings()
            await stream.send(last)

        async with stream.opened(request, self.error_body):
            await _together(send_choice(*each) for each in enumerate(answers))
            if self._streams_usage:
                await stream.send(head | {"choices": []} | self._totals(answers))
            await stream.write("data: [DONE]\n\n")
        return stream.response

    def _totals(self, answers: list[Answer]) -> Json:
        firsts = answers[:: self._choices_per_prompt]  # a prompt counts once for all its choices
        prompt_tokens = sum(len(answer.job.prompt) for answer in firsts)
        completion_tokens = sum(answer.num_tokens for answer in answers)
        reasoning_tokens = sum(answer.num_reasoning_tokens for answer in answers)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(a.counts.cached for a in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
        return {"usage": usage, "timings": answers[0].timings()}


async def _together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs `work` at once. The first failure cancels the rest, and is raised outside any group."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _origins(answer: Answer, step: Step) -> Json:
    tokens = [
        {"text": joined(token.pieces, "text"), "origin": token.origin.name.lower()}
        for token in step.tokens
    ]
    counts = {"draft_n": answer.counts.drafted, "draft_n_accepted": answer.counts.accepted}
    return {"token_origins": {"tokens": tokens} | counts}
