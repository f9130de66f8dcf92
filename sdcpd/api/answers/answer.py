"""One answer in the making: from a session's tokens to what a client is sent."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from typing import Literal, Protocol

from msgspec import structs

from sdcpd.api_errors import ApiError
from sdcpd.prompting.formats.parser import OutputParser
from sdcpd.prompting.formats.stream import Kind, Piece
from sdcpd.prompting.marks import StopFilter
from sdcpd.prompting.request import Dropped, Json, ToolCall
from sdcpd.prompting.token_pieces import TokenPieces
from sdcpd.protocol.messages import Counts, Logprob, Origin, Output
from sdcpd.router.contracts import Job
from sdcpd.router.generation import Generation, GenerationFailed

# A resumed session delivers all its tokens at once. Other work gets a turn after this many.
MAX_STEP_TOKENS = 256

log = logging.getLogger(__name__)


class Observer(Protocol):
    """A listener that is told how long an answer's tokens took to arrive."""

    def first_tokens(self, waited_s: float) -> None: ...
    def more_tokens(self, count: int, waited_s: float) -> None: ...


@dataclass(frozen=True)
class Token:
    """One token of an answer, with where it came from."""

    id: int
    origin: Origin
    logprob: Logprob | None
    # What became safe to send with this token, which may include the ends of earlier ones.
    pieces: list[Piece]


@dataclass
class Step:
    """What one or more rounds added."""

    tokens: list[Token] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    # The stop token that ended the answer, which is no part of its text.
    stop_token: Token | None = None

    def ids(self) -> list[int]:
        return [token.id for token in (*self.tokens, self.stop_token) if token]


def new_answer_id() -> str:
    return secrets.token_hex(12)


@dataclass(eq=False)
class Answer:
    """A session's output as reasoning, text and calls, with figures that `steps()` completes."""

    job: Job
    generation: Generation
    tokenizer: TokenPieces
    parser: OutputParser
    stops: StopFilter
    observer: Observer
    # The time that its images took before the session began, which counts as the prompt's.
    encoding_s: float = 0
    dropped: Dropped = field(default_factory=Dropped)
    id: str = field(default_factory=new_answer_id)

    def __post_init__(self) -> None:
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.counts = Counts()
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self._num_calls = 0
        self._failure = ""
        self._started = self._first_token_at = self._last_token_at = time.perf_counter()
        self._started -= self.encoding_s
        self._num_in_first_round = 0

    async def steps(self) -> AsyncIterator[Step]:
        """Yields the answer as it is committed. Raises ApiError if the session fails."""
        try:
            async for output in self.generation.outputs():
                self._note_arrival(len(output.tokens))
                self.counts = output.x_counts or self.counts
                for index, part in enumerate(_in_parts(output)):
                    if index:
                        await asyncio.sleep(0)
                    step = self._read(part)
                    if self.finish_reason and not output.final:
                        # At once, since the reader may have other answers to wait for.
                        self.generation.stop()
                    yield step
                    if self.finish_reason:
                        return
        except GenerationFailed as failure:
            self._failure = str(failure)
            raise ApiError(str(failure), status=400 if failure.is_bad_request else 503) from None

    def cut_short(self) -> None:
        """Makes the step that was just read the last, as a limit would have."""
        if not self.finish_reason:
            self.generation.stop()
        self.finish_reason = "length"

    async def whole(self) -> Step:
        whole = Step()
        async for step in self.steps():
            whole.tokens += step.tokens
            whole.pieces += step.pieces
            whole.stop_token = step.stop_token
        return whole

    def _note_arrival(self, count: int) -> None:
        now = time.perf_counter()
        if self.num_tokens:
            self.observer.more_tokens(count, now - self._last_token_at)
        else:
            self.observer.first_tokens(now - self._started)
            self._first_token_at = now
            self._num_in_first_round = count
        self._last_token_at = now

    def _read(self, output: Output) -> Step:
        step = Step()
        has_ended = False
        notes = zip_longest(output.x_origins or b"", output.x_logprobs or ())
        for token in output.tokens:
            origin, logprob = next(notes, (None, None))
            self.num_tokens += 1
            if has_ended := token in self.job.stop:
                step.stop_token = Token(token, Origin(origin or 0), logprob, [])
                break
            pieces = self._released(self.parser.feed(token, self.tokenizer.piece(token)))
            if any(piece.kind == "reasoning" for piece in pieces):
                self.num_reasoning_tokens += 1
            step.tokens.append(Token(token, Origin(origin or 0), logprob, pieces))
            step.pieces += pieces
            if self.stops.matched:
                break
        if output.final or has_ended or self.stops.matched:
            step.pieces += self._released(self.parser.finish()) + self._held_text()
            self.finish_reason = "stop" if has_ended or self.stops.matched else "length"
            if has_ended and self._num_calls:
                self.finish_reason = "tool_calls"
        return step

    def _released(self, pieces: list[Piece]) -> list[Piece]:
        """Returns what may be sent of `pieces`, and gives each call its id.

        Stop strings apply to the text alone: one must not cut a call or a thought in two.
        """
        released = []
        options = self.job.logit_options
        is_too_short = options is not None and self.num_tokens <= options.min_tokens
        watch = self.stops.pass_unread if is_too_short else self.stops.feed
        for piece in pieces:
            if self.stops.matched:
                break
            if piece.kind == "text":
                piece = replace(piece, text=watch(piece.text))
            elif piece.kind == "call":
                released += self._held_text()
                piece = replace(piece, call_id=call_id(self.id, self._num_calls, piece.call_id))
                self._num_calls += 1
            released += [piece] if piece.text else []
        return released

    def _held_text(self) -> list[Piece]:
        return [Piece("text", text)] if (text := self.stops.flush()) else []

    def timings(self) -> dict[str, float]:
        """Returns the answer's figures under llama-server's names, and our own `failovers`."""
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
            # A session begins in epoch 1, and each resumption begins another.
            "failovers": self.generation.epoch - 1,
        }

    def losses(self) -> Json:
        """Returns the member by which a reply says what its prompt lost, if it lost anything."""
        return {"dropped": asdict(self.dropped)} if self.dropped else {}

    def write_to_log(self, model_name: str, asker: str) -> None:
        # A stream has had its 200 by the time it fails, so no other line would give the reason.
        early_end = f"failed, {self._failure[:300]!a}" if self._failure else "unfinished"
        end = self.finish_reason or early_end
        if self.dropped:
            counts = (f"{n} {kind}" for kind, n in asdict(self.dropped).items() if n)
            log.info("%s dropped %s to fit the context", self.id, " and ".join(counts))
        log.info(
            "%(id)s %(end)s: prompt %(prompt_n)d + %(cache_n)d cached in %(prompt_ms).0f ms, "
            "%(predicted_n)d tokens at %(predicted_per_second).1f/s, "
            "%(draft_n_accepted)d of %(draft_n)d drafted accepted; %(model)s for %(asker)s",
            self.timings() | {"id": self.id, "end": end, "model": model_name, "asker": asker},
        )


def _in_parts(output: Output) -> Iterator[Output]:
    """Yields an output in parts of at most MAX_STEP_TOKENS. Only the last can be final."""
    for start in range(0, len(output.tokens) or 1, MAX_STEP_TOKENS):
        end = start + MAX_STEP_TOKENS
        yield structs.replace(
            output,
            start=output.start + start,
            tokens=output.tokens[start:end],
            final=output.final and end >= len(output.tokens),
            x_origins=output.x_origins and output.x_origins[start:end],
            x_logprobs=output.x_logprobs and output.x_logprobs[start:end],
        )


def call_id(answer_id: str, index: int, models_own: str) -> str:
    """Gives an answer's call an id that is unique, and the same when the answer is resumed.

    It ends in the model's own, which the next prompt needs.
    """
    digits = hashlib.sha256(f"{answer_id} {index}".encode()).hexdigest()
    return f"call_{digits[:16]}_{models_own}" if models_own else f"call_{digits[:24]}"


def joined(pieces: list[Piece], kind: Kind) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def calls_in(pieces: list[Piece]) -> list[ToolCall]:
    calls: list[ToolCall] = []
    for piece in pieces:
        if piece.kind == "call":
            calls.append(ToolCall(piece.call_id, piece.text, ""))
        elif piece.kind == "arguments":
            calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + piece.text)
    return calls
