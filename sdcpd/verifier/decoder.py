"""Runs the target model for one session, and decides its rounds into records."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import TypeVar

import numpy as np

from sdcpd.clock import now
from sdcpd.engine.kv.images import SessionImages
from sdcpd.engine.model import ModelFailed, Rows
from sdcpd.engine.scheduler import ClaimClosed
from sdcpd.protocol import ladder
from sdcpd.protocol.images import num_pieces
from sdcpd.protocol.logit_processor import GRAMMAR_FAILED, GrammarFailed
from sdcpd.protocol.logprobs import PromptLogprobs
from sdcpd.protocol.messages import ImageSpan, Proposal, SessionOpen
from sdcpd.protocol.problems import Problem, to_base64url
from sdcpd.protocol.records import Record
from sdcpd.protocol.sampling import Logits, SparseRow
from sdcpd.verifier.context import VerifierContext
from sdcpd.verifier.session import Session

# The rows of an image are nearly always at hand, but encoding one again may take minutes.
ROWS_ATTEMPTS = 10
ROWS_TIMEOUT_S = 1800

T = TypeVar("T")


class CannotGoOn(Exception):
    """No further token can be decided. The message is the reason with which the session fails."""


class NoRows(Exception):
    """The router gave no rows for an image. Only it can tell whether that is the request's end."""


class Decoder:
    """Holds a session's claim on the KV memory. It commits nothing, which is left to its caller.

    Its coroutines run one at a time. They raise CannotGoOn, NoRows, or ClaimClosed after `close`.
    """

    def __init__(self, session: Session, context: VerifierContext) -> None:
        self._session = session
        self._context = context
        images = SessionImages(session.images, self._fetch_rows) if session.images else None
        self._claim = context.scheduler.pool.open_claim(session.contract.scope, images)
        # The router's reference to saved KV, which spares the first placement a search.
        self._saved_kv: str | None = None
        self._has_been_placed = False
        # From the prefill. They spare the first round its pass, if that round has no draft.
        self._opening_logits: Logits | None = None
        # They are made for a session that has no output yet, and kept until it has ended.
        self.prompt_logprobs: PromptLogprobs | None = None

    def close(self) -> None:
        """Interrupts any pass that is waiting, and lets other sessions have the KV memory."""
        self._context.scheduler.close_claim(self._claim)
        self.prompt_logprobs = None

    async def prefill(self, request: SessionOpen) -> None:
        if len(self._session.tokens) > self._context.scheduler.model.capacity:
            return  # it was resumed with a full context, which its next round will report
        self._saved_kv = (request.resume and request.resume.target_kv) or request.prompt_kv
        tokens, options = self._session.tokens, self._session.logit_options
        # A router fetches the prompt's logprobs before it asks for any output.
        count = options.prompt_logprobs if options and not self._session.committed else None
        if prefix_cache := self._context.prefix_cache:
            await prefix_cache.save_before_overwriting(self._claim, tokens, count is None)
        if count is None:
            self._opening_logits = await self._score((), 1, np.copy)
        else:
            self.prompt_logprobs = await self._score_prompt(count)
        self._session.note_cached(len(tokens) - self._claim.num_computed)

    async def _score_prompt(self, num_alternatives: int) -> PromptLogprobs:
        """Computes every position, since saved KV has no logits, and reads a few rows at a time."""
        prompt = self._session.tokens
        logprobs = PromptLogprobs(len(prompt), num_alternatives)

        def read(rows: Logits) -> None:
            for row in rows:
                if logprobs.is_complete:
                    self._opening_logits = row[np.newaxis].copy()
                else:
                    logprobs.add(row, prompt[len(logprobs) + 1])

        while self._opening_logits is None:
            # After a preemption, what has been scored may come from a cache.
            restore = partial(self._restore_kv, len(logprobs))
            with _ending_at_model_failure():
                await self._context.scheduler.score_prompt(
                    self._claim, prompt, len(logprobs), read, restore
                )
        return logprobs

    async def _restore_kv(self, end: int = -1) -> None:
        """Loads KV up to `end`. The last token is always computed, for its logits."""
        prefix_cache = self._context.prefix_cache
        tokens = self._session.tokens[:end]
        if prefix_cache and tokens and self._has_been_placed:
            await prefix_cache.restore(self._claim, tokens)
        elif prefix_cache and tokens and self._saved_kv:
            await prefix_cache.restore(self._claim, tokens, self._saved_kv)
        self._has_been_placed = True

    async def _fetch_rows(self, span: ImageSpan) -> Rows:
        """Gets a tile's rows from the router, which may have to have it encoded again."""
        path = f"sessions/{to_base64url(self._session.id)}/images/{span.start}"
        num_bytes = 4 * span.num_rows * self._context.row_width
        data = bytearray()
        try:
            for piece in range(num_pieces(num_bytes)):
                data += await self._context.router.call(
                    "GET", f"{path}?piece={piece}", attempts=ROWS_ATTEMPTS, timeout_s=ROWS_TIMEOUT_S
                )
        except Problem as problem:
            if self._claim.is_closed:
                raise ClaimClosed from None
            raise NoRows(f"an image could not be had: {problem}") from None
        if len(data) != num_bytes:
            raise CannotGoOn("an image's rows are not as wide as this model's")
        return np.frombuffer(data, "<f4").reshape(span.num_rows, -1)

    async def judge(self, proposal: Proposal, q: list[SparseRow]) -> Record:
        """Scores a draft and decides the round: steps 6 and 7 of section 6.3."""
        session = self._session
        # Tokens beyond either limit could never be committed.
        draft = proposal.tokens[: min(session.room, self._context_left())]
        self._opening_logits = None
        # Nothing after a stop token is committed, and a grammar allows nothing there.
        stop = session.contract.stop if session.logit_options else ()
        judged = tuple(takewhile(lambda token: token not in stop, draft))
        this_round = session.begin_round(self._context.random_bytes)
        try:
            await self._score(draft, len(draft) + 1, partial(this_round.decide, draft=judged, q=q))
        except GrammarFailed as error:
            raise CannotGoOn(f"{GRAMMAR_FAILED}: {error}") from None
        # The last of them has not been through the model.
        num_right = len(session.tokens) + len(this_round.tokens) - 1
        await self._context.scheduler.take_back(self._claim, num_right)
        return session.round_record(this_round, proposal, self._context.other_load())

    async def decode_alone(self, most: int = 1, round_s: float = 0) -> Record:
        """Decides a round of one token without a draft, and more until `round_s` is over."""
        session = self._session
        most = min(most, ladder.M_MAX, session.room, self._context_left() + 1)
        deadline = now() + round_s
        this_round = session.begin_round(self._context.random_bytes)
        while True:
            logits, self._opening_logits = self._opening_logits, None
            try:
                if logits is None or self._claim.is_closed:
                    await self._score(this_round.tokens, 1, this_round.decide)
                else:
                    this_round.decide(logits)
            except GrammarFailed as error:
                if this_round.tokens:
                    break  # they are sound, and the next round will meet the failure again
                raise CannotGoOn(f"{GRAMMAR_FAILED}: {error}") from None
            decided = this_round.tokens
            if len(decided) >= most or decided[-1] in session.contract.stop or now() >= deadline:
                break
        return session.round_record(this_round, None, self._context.other_load())

    def _context_left(self) -> int:
        """Returns the context's room, or raises CannotGoOn: its `max_new` may lie beyond that."""
        context_left = self._context.scheduler.model.capacity - len(self._session.tokens)
        if context_left < 0:
            raise CannotGoOn("the verifier's context is full")
        return context_left

    async def _score(self, tail: Sequence[int], num_logits: int, read: Callable[[Logits], T]) -> T:
        """Has `read` read the logits after the last tokens of the committed prefix and `tail`."""
        with _ending_at_model_failure():
            return await self._context.scheduler.evaluate_draft(
                self._claim,
                self._session.tokens,
                tail,
                num_logits,
                read,
                self._restore_kv,
                is_guess=num_logits > 1,
            )


@contextlib.contextmanager
def _ending_at_model_failure() -> Iterator[None]:
    try:
        yield
    except ModelFailed as error:
        raise CannotGoOn(f"the model failed again and again: {error}") from None
