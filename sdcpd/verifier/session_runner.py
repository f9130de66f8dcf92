"""Runs one session's rounds: score, decide, write the log, and only then reveal."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from sdcpd.clock import now
from sdcpd.engine.scheduler import ClaimClosed
from sdcpd.errors import InvariantBroken
from sdcpd.protocol import draft_rows, ladder
from sdcpd.protocol.messages import (
    Action,
    Assignment,
    Output,
    Phase,
    Policy,
    Proposal,
    Resume,
    Rule,
    SelfDecode,
    SessionOpen,
    SessionState,
    Verdict,
)
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import LogHeader, Record, read_records
from sdcpd.protocol.references import Reference, rows_prefix, scope_of
from sdcpd.protocol.sampling import SparseRow
from sdcpd.transport.identity import Identity, Role
from sdcpd.verifier.context import VerifierContext
from sdcpd.verifier.decoder import CannotGoOn, Decoder, NoRows
from sdcpd.verifier.log_writer import LogWriter
from sdcpd.verifier.phases import PhaseTrigger
from sdcpd.verifier.session import Session

POLL_TIMEOUT_S = 15
# An open session that nobody polls or drafts for is given up after this long, and one that has
# ended or been given up is forgotten.
IDLE_LIMIT_S = 60
EVENT_ATTEMPTS = 30
# Refused proposals never move the ladder, so after this many we ask the router for another
# drafter. Until it names one, this one is still the assigned drafter and is served (section 6.3).
MAX_REFUSALS_IN_A_ROW = 3
DRAFTERS_FAULT = (Code.LIMIT, Code.BAD_PROPOSAL, Code.Q_UNAVAILABLE)
# With so many rounds outside the log, the next waits for it.
MAX_UNLOGGED_ROUNDS = 128

T = TypeVar("T")

log = logging.getLogger(__name__)


class SessionRunner:
    """Answers requests about a Session, with a Decoder's rounds and a LogWriter's appends.

    Requests about the session take turns, so a round is never interleaved with anything else.
    Nothing of a round is revealed until its record is in the log, except to a drafter that asks for
    early answers. Its next round does not wait for the log either, but every other request does.

    If we cannot tell whether an append landed, the session is abandoned: every later request is
    refused, and the router finds out the truth from the log.
    """

    def __init__(
        self, session: Session, commit_log: Reference, takes_groups: bool, context: VerifierContext
    ) -> None:
        self.session = session
        self._writer = LogWriter(commit_log, context, takes_groups, self._release, self._give_up)
        self._context = context
        self._decoder = Decoder(session, context)
        self._lock = asyncio.Lock()
        # Set at the next round. It exists only while a poll waits for that.
        self._advanced: asyncio.Event | None = None
        self._is_over = asyncio.Event()
        self._is_open = False
        # Why this verifier no longer serves the session.
        self._abandoned: Problem | None = None
        self._idle_s = 0.0
        self._refusals_in_a_row = 0

    @property
    def is_active(self) -> bool:
        return self.session.ending is None and self._abandoned is None

    @property
    def is_abandoned(self) -> bool:
        return self._abandoned is not None

    def tick_and_check_idle(self, seconds: float) -> bool:
        """Returns True each time that nobody has wanted the session for IDLE_LIMIT_S."""
        if not self._lock.locked():  # a prefill, or a wait for room, may take any time
            self._idle_s += seconds
        if self._idle_s < IDLE_LIMIT_S:
            return False
        self._idle_s = 0
        return True

    def state(self) -> SessionState:
        self._check_served()
        is_busy = self._lock.locked() or self._writer.num_unlogged > 0
        return replace(self.session.state(), x_busy=is_busy)

    def abandon(self, reason: Problem) -> None:
        self._abandoned = self._abandoned or reason
        self._writer.stop()
        self._decoder.close()
        self._wake_pollers()

    def _check_served(self) -> None:
        if self._abandoned:
            raise Problem(self._abandoned.code, str(self._abandoned))

    @contextlib.asynccontextmanager
    async def _turn(self, early_round: int | None = None) -> AsyncIterator[Session]:
        """Waits for the session, to which one thing happens at a time, in the order asked.

        It waits for the log too, unless a drafter wants the next round and an early answer.
        """
        async with self._lock:
            is_early = early_round == self.session.round + 1
            if not is_early or self._writer.num_unlogged >= MAX_UNLOGGED_ROUNDS:
                await self._writer.drain()
            self._check_served()
            try:
                yield self.session
            except InvariantBroken as error:
                self._stop_verifier(error)
                raise

    def _stop_verifier(self, error: InvariantBroken) -> None:
        self.abandon(Problem(Code.NOT_FOUND, "the verifier dropped the session"))
        self._context.stop_with(error)

    async def open(self, request: SessionOpen) -> SessionState:
        """Reads the log and the prompt. A repeat waits for the first, and gets the same answer."""
        async with self._turn() as session:
            if not self._is_open:
                try:
                    await self._recover(request.resume)
                except BaseException:
                    self.abandon(Problem(Code.NOT_FOUND, "the session could not be opened"))
                    raise
                try:
                    if not session.ending:
                        await self._computed(self._decoder.prefill(request))
                except Problem:
                    # A refusal would make the router open a session that has failed once more.
                    if not session.ending:
                        raise
                finally:
                    self._is_open = True
        return replace(self.state(), x_counts=self.session.counts)

    async def _recover(self, resume: Resume | None) -> None:
        session = self.session
        prompt = tuple(session.tokens)
        header = LogHeader(
            session=session.id,
            contract=session.contract,
            prompt=prompt,
            shaping=session.logit_options,
        )
        records = list(read_records(await self._writer.read()))
        if records and records[-1].epoch > session.epoch:
            raise Problem(Code.STALE_EPOCH, f"the log is fenced at epoch {records[-1].epoch}")
        if any(record.x_open not in (None, header) for record in records):
            raise Problem(Code.CONFLICT, "the commit log is another session's")
        try:
            for record in records:
                session.replay(record)
        except InvariantBroken as error:
            raise Problem(Code.CONFLICT, f"the commit log does not fit: {error}") from None
        reached = (session.round, session.committed, session.digest)
        if resume and reached != (resume.round, resume.committed, resume.digest):
            raise Problem(Code.CONFLICT, "`resume` disagrees with the commit log")
        if not any(record.x_open for record in records):
            await self._commit(Record(epoch=session.epoch, x_open=header))

    def prompt_logprobs(self, start: int) -> bytes:
        self._check_served()
        self.session.check_open()
        if (logprobs := self._decoder.prompt_logprobs) is None:
            raise Problem(Code.CONFLICT, "the session has no logprobs of its prompt")
        self._idle_s = 0
        return logprobs.piece(start)

    async def assign(self, assignment: Assignment, drafter: str) -> SessionState:
        # Waits for a round in flight, so the answer is what the new drafter must build on.
        async with self._turn() as session:
            session.assign(assignment, drafter)
            self._refusals_in_a_row = 0
        return self.state()

    async def set_policy(self, policy: Policy) -> SessionState:
        async with self._turn() as session:
            if record := session.policy_record(policy):
                await self._commit(record)
        return self.state()

    async def close(self, finish: Action, reason: str) -> None:
        """Ends the session before its stop token or `max_new`, interrupting any prefill."""
        self._decoder.close()
        async with self._turn() as session:
            if not session.ending:
                await self._commit(session.ending_record(finish, reason))

    async def release(self, epoch: int) -> None:
        """Lets go of the session once its rounds are in the log, and leaves that open."""
        self.session.check_epoch(epoch)
        self._decoder.close()
        async with self._lock:
            await self._writer.drain()
            self.abandon(Problem(Code.NOT_FOUND, "the router has suspended the session"))

    async def poll(self, start: int, is_quiet: bool = False) -> Output:
        """Waits a while for output beyond the first `start` tokens, and returns what there is.

        A quiet poll's caller reads each round from the log, so only the end wakes it early.
        """
        self._check_served()
        # The router may have read further in the log than we have been told that it goes.
        if start > self.session.committed:
            committed = self.session.logged.committed
            raise Problem(Code.MALFORMED, f"only {committed} tokens are committed")
        self._idle_s = 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_TIMEOUT_S):
                if is_quiet and self.is_active:
                    await self._is_over.wait()
                while self.is_active and start >= self.session.logged.committed:
                    self._advanced = self._advanced or asyncio.Event()
                    await self._advanced.wait()
        self._check_served()
        return self.session.output(start)

    async def propose(self, caller: str, proposal: Proposal) -> Verdict:
        # Checked before queueing too, so that a stranger never waits behind a round.
        self.session.check_drafter(caller)
        async with self._turn(proposal.round if proposal.x_early else None) as session:
            session.check_drafter(caller)
            session.check_epoch(proposal.epoch)
            if verdict := session.stored_verdict(proposal.round):
                return verdict
            try:
                session.check_proposal(proposal, self._context.scheduler.model.vocabulary_size)
                q = await self._fetch_rows(proposal)
            except Problem as problem:
                self._count_refusal(problem)
                raise
            self._refusals_in_a_row = 0
            self._idle_s = 0
            record = await self._computed(self._decoder.judge(proposal, q))
            verdict = session.verdict_in(record)
            if proposal.x_early and verdict.action == Action.CONTINUE:
                await self._commit_behind(record)
                return verdict
            await self._commit(record)
            if session.phase == Phase.WAITING:
                self._tell_router(Action.SWITCH)
            elif session.phase == Phase.SELF_DECODING:
                self._context.spawn(self._self_decode_period())
            return verdict

    def _count_refusal(self, problem: Problem) -> None:
        if problem.code == Code.STALE_BASE:
            self._context.tally.num_stale_bases += 1
        if problem.code in DRAFTERS_FAULT:
            self._refusals_in_a_row += 1
            if self._refusals_in_a_row % MAX_REFUSALS_IN_A_ROW == 0:
                self._tell_router(Action.SWITCH)

    async def _fetch_rows(self, proposal: Proposal) -> list[SparseRow]:
        """Gets the distribution that each drafted token was drawn from, as rule 2 needs."""
        if self.session.contract.rule != Rule.SAMPLED:
            return []
        session = self.session
        width = self._context.scheduler.model.vocabulary_size
        if proposal.x_rows:
            return draft_rows.read_sparse(proposal.x_rows, proposal.tokens, width)
        try:
            rows = Reference.parse(proposal.q_rows or "", scope_of(session.id, session.contract))
            if not rows.name.startswith(rows_prefix(session.id)):
                raise Problem(Code.UNUSABLE, f"q_rows must be named {rows_prefix(session.id)}*")
            data = await self._context.objects.get(rows)
        except Problem as problem:
            raise Problem(Code.Q_UNAVAILABLE, str(problem)) from None
        return draft_rows.read_dense(data, proposal.tokens, width)

    async def self_decode(self, caller: Identity, request: SelfDecode) -> SessionState:
        """Decodes rounds without drafts. A repeat decodes nothing, and reports what followed."""
        round, num_left = request.round, request.count
        is_early = request.early and caller.role == Role.DRAFTER
        while num_left > 0:
            async with self._turn(round if is_early else None) as session:
                if caller.role == Role.DRAFTER:
                    session.check_drafter(caller.uri)
                session.check_epoch(request.epoch)
                if session.ending or round != session.round + 1:
                    break
                if caller.role == Role.DRAFTER:
                    session.check_drafting()
                else:
                    session.move(PhaseTrigger.ROUTER_DECODES)
                started = now()
                record = await self._computed(
                    self._decoder.decode_alone(num_left, request.round_ms / 1000)
                )
                if is_early and not record.x_end:
                    decode_us = int(1e6 * (now() - started))
                    await self._commit_behind(record)
                    return replace(
                        session.early_state(),
                        x_tokens=record.emitted,
                        x_load=self._context.other_load(),
                        x_decode_us=decode_us,
                    )
                await self._commit(record)
                num_left -= len(record.emitted)
                round += 1
        tokens = self.session.output_since_round(request.round)
        return replace(self.state(), x_tokens=tokens, x_load=self._context.other_load())

    async def _self_decode_period(self) -> None:
        """Runs the ladder's own self-decoding (section 6.5.2), for which no request waits."""
        contract = self.session.contract
        round = self.session.round
        last_round = round + (contract.self_max or contract.max_new)
        with contextlib.suppress(Problem):  # the session has ended, or is another verifier's
            while True:
                async with self._turn() as session:
                    if session.phase != Phase.SELF_DECODING or session.round != round:
                        return  # an assignment ended the period
                    await self._commit(await self._computed(self._decoder.decode_alone()))
                    round += 1
                    may_go_on = ladder.may_self_decode(contract, self._context.other_load())
                    if self.is_active and (round >= last_round or not may_go_on):
                        session.move(PhaseTrigger.END_PERIOD)
                        self._tell_router(Action.SELF_DECODE)
                        return

    async def _computed(self, work: Awaitable[T]) -> T:
        """Waits for passes of the model, and turns their failure into the session's."""
        try:
            return await work
        except ClaimClosed:
            self._check_served()
            raise Problem(Code.SESSION_CLOSED, "the session was cancelled") from None
        except NoRows as error:
            # The router may have died, and its successor must find the log open.
            refusal = Problem(Code.NOT_FOUND, f"the verifier gave the session up: {error}")
            self.abandon(refusal)
            raise refusal from None
        except CannotGoOn as error:
            await self._commit(self.session.ending_record(Action.FAIL, str(error)))
            raise Problem(Code.SESSION_CLOSED, str(error)) from None

    async def _commit_behind(self, record: Record) -> None:
        """Commits a round that does not change the phase, without waiting for the log."""
        self._check_served()
        try:
            self.session.run_ahead(record)
        except Exception:
            # The record may be half applied.
            self.abandon(Problem(Code.NOT_FOUND, "the verifier gave the session up"))
            raise
        await self._writer.write_behind(record)

    async def _commit(self, record: Record) -> None:
        await self._writer.write(record)
        self._check_served()
        self.session.apply(record)
        self._wake_pollers()
        if ending := self.session.ending:
            self._decoder.close()
            self._tell_router(ending.finish)

    def _release(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.round is not None:
                self.session.note_logged(record.round)
            self._context.tally.add(record)
        self._wake_pollers()

    def _give_up(self, problem: Problem) -> None:
        # The records may or may not be in the log. Deciding their rounds again could contradict
        # them, so the session is left to the router, which fences the log and reads it.
        code = problem.code if problem.code == Code.STALE_EPOCH else Code.NOT_FOUND
        # A fence is the router's own doing, as when a stop overtakes a cancellation.
        level = logging.INFO if code == Code.STALE_EPOCH else logging.WARNING
        log.log(level, "Giving up a session: %s", problem)
        self.abandon(Problem(code, f"the verifier gave the session up: {problem}"))

    def _wake_pollers(self) -> None:
        if self._advanced:
            self._advanced.set()
            self._advanced = None
        if not self.is_active:
            self._is_over.set()

    def _tell_router(self, kind: int) -> None:
        event = self.session.event(kind)

        async def send() -> None:
            with contextlib.suppress(Problem):  # the router's watchdog will notice instead
                await self._context.router.call("POST", "events", event, attempts=EVENT_ATTEMPTS)

        self._context.spawn(send())
