"""Runs a GenerationRequest through the router and turns its tokens into text."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import Literal, Protocol

from sdcpd.api.errors import ApiError, context_overflow
from sdcpd.api.prompts import PromptEncoder
from sdcpd.api.request import Chat, GenerationRequest
from sdcpd.api.text import TextStream
from sdcpd.engine.tokenizer import Tokenizer
from sdcpd.protocol.messages import Counts, Sampling
from sdcpd.protocol.problems import Problem
from sdcpd.router.contracts import Job
from sdcpd.router.service import Generation, Overloaded, Router
from sdcpd.router.session import GenerationFailed

log = logging.getLogger(__name__)


class Observer(Protocol):
    def first_tokens(self, waited_s: float) -> None: ...
    def more_tokens(self, count: int, waited_s: float) -> None: ...


class Answer:
    """One answer in the making. Its figures are final once `text()` has ended."""

    def __init__(
        self,
        job: Job,
        generation: Generation,
        tokenizer: Tokenizer,
        stream: TextStream,
        observer: Observer,
    ) -> None:
        self.id = secrets.token_hex(12)
        self.job, self.generation = job, generation
        self.num_tokens = 0
        self.counts = Counts()
        self.finish_reason: Literal["stop", "length"] | None = None
        self._tokenizer, self._stream, self._observer = tokenizer, stream, observer
        self._started = self._first_token_at = self._last_token_at = time.perf_counter()
        self._num_in_first_round = 0

    async def text(self) -> AsyncIterator[str]:
        """Yields once for each batch of committed tokens that adds text."""
        try:
            async for output in self.generation.outputs():
                self._note_arrival(len(output.tokens))
                self.counts = output.x_counts or self.counts
                if text := self._read(output.tokens, output.final):
                    yield text
                if self.finish_reason:
                    return
        except GenerationFailed as failure:
            raise ApiError(str(failure), status=503) from None

    def _note_arrival(self, count: int) -> None:
        now = time.perf_counter()
        if self.num_tokens:
            self._observer.more_tokens(count, now - self._last_token_at)
        else:
            self._observer.first_tokens(now - self._started)
            self._first_token_at, self._num_in_first_round = now, count
        self._last_token_at = now

    def _read(self, tokens: tuple[int, ...], is_final: bool) -> str:
        text = ""
        for token in tokens:
            self.num_tokens += 1
            if token in self.job.stop:
                self.finish_reason = "stop"
                break
            text += self._stream.feed(self._tokenizer.piece(token))
            if self._stream.has_stopped:
                break
        if is_final or self.finish_reason:
            text += self._stream.feed(b"", is_last=True)
            self.finish_reason = self.finish_reason or "length"
        if self._stream.has_stopped:
            self.finish_reason = "stop"
        return text

    def timings(self) -> dict[str, float]:
        """Named as llama-server names them."""
        decoding_s = self._last_token_at - self._first_token_at
        # The first round's tokens arrive as the clock starts, so they are no part of the rate.
        timed_tokens = max(0, self.num_tokens - self._num_in_first_round)
        return {
            "cache_n": self.counts.cached,
            "prompt_n": len(self.job.prompt) - self.counts.cached,
            "prompt_ms": round(1000 * (self._first_token_at - self._started), 3),
            "predicted_n": self.num_tokens,
            "predicted_ms": round(1000 * decoding_s, 3),
            "predicted_per_second": round(timed_tokens / decoding_s, 3) if decoding_s else 0.0,
            "draft_n": self.counts.drafted,
            "draft_n_accepted": self.counts.accepted,
        }


class ServedModel:
    def __init__(
        self, router: Router, tokenizer: Tokenizer, context: int, observer: Observer
    ) -> None:
        self.context = context
        self._router, self._tokenizer, self._observer = router, tokenizer, observer
        self._encoder = PromptEncoder(tokenizer)
        self._answers: dict[str, tuple[bytes, Answer]] = {}

    @contextlib.asynccontextmanager
    async def answer(self, request: GenerationRequest, scope: bytes) -> AsyncIterator[Answer]:
        """Raises ApiError before yielding if the request is bad. Leaving frees the session."""
        prompt = await asyncio.to_thread(self._encoder.encode, request.prompt)
        room = self.context - len(prompt)
        if room < 1:
            param = "messages" if isinstance(request.prompt, Chat) else "prompt"
            raise context_overflow(self.context, len(prompt), param)
        job = Job(
            prompt,
            max_new=min(request.max_tokens or room, room),
            stop=self._tokenizer.end_tokens,
            sampling=request.sampling,
            scope=scope if request.uses_cache else None,
            speculative=request.speculative,
        )
        with contextlib.ExitStack() as stack:
            try:
                generation = stack.enter_context(self._router.start(job))
            except Overloaded as error:
                raise ApiError(str(error), status=429) from None
            answer = Answer(
                job, generation, self._tokenizer, TextStream(request.stop_strings), self._observer
            )
            self._answers[answer.id] = scope, answer
            stack.callback(self._answers.pop, answer.id)
            stack.callback(_log_answer, answer)
            yield answer

    async def change_sampling(self, answer_id: str, scope: bytes, changes: Sampling) -> Sampling:
        owner, answer = self._answers.get(answer_id, (None, None))
        if answer is None or owner != scope:
            raise ApiError("No running request has this id.", status=404)
        try:
            return await answer.generation.change_sampling(changes)
        except Problem as problem:
            status = 503 if problem.code.is_temporary else 409
            raise ApiError(f"The sampling was not changed: {problem}.", status=status) from None


def _log_answer(answer: Answer) -> None:
    log.info(
        "%(id)s %(end)s: prompt %(prompt_n)d + %(cache_n)d cached in %(prompt_ms).0f ms, "
        "%(predicted_n)d tokens at %(predicted_per_second).1f/s, "
        "%(draft_n_accepted)d of %(draft_n)d drafted accepted",
        answer.timings() | {"id": answer.id, "end": answer.finish_reason or "unfinished"},
    )
