"""One session as the verifier sees it. Its output changes only by applying log records."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sdcpd.errors import InvariantBroken
from sdcpd.protocol import acceptance, ladder
from sdcpd.protocol.digests import extend_digest, prompt_digest, proposal_digest
from sdcpd.protocol.logit_processor import LogitProcessor
from sdcpd.protocol.messages import (
    Action,
    Assignment,
    Contract,
    Counts,
    Event,
    ImageSpan,
    Logprob,
    Output,
    Phase,
    Policy,
    Proposal,
    Rule,
    Sampling,
    SessionState,
    Verdict,
)
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Ending, Record, VerdictRecord
from sdcpd.verifier.phases import PhaseTrigger, next_phase
from sdcpd.verifier.round import Round

MAX_PENDING_POLICIES = 64
TRIGGER_OF_ACTION: dict[int, PhaseTrigger] = {
    Action.SWITCH: PhaseTrigger.SWITCH,
    Action.SELF_DECODE: PhaseTrigger.SELF_DECODE,
}


class Progress(NamedTuple):
    round: int
    committed: int
    digest: bytes
    counts: Counts


class Session:
    """What a verifier knows of one session, and every decision that it makes about it.

    There is no I/O here. A round is decided into a Record, which changes nothing; SessionRunner
    appends that to the commit log, and hands it to `apply`. So replaying the log rebuilds the
    session. The phase changes only in `move`, by the table in phases.py.

    For a drafter that asks for early answers, the session may `run_ahead` of its log. `state`,
    `output` and `event` show only what is in the log, so the output is always what the log says.
    """

    def __init__(
        self,
        id: bytes,
        epoch: int,
        contract: Contract,
        prompt: Sequence[int],
        processor: LogitProcessor | None = None,
        images: Sequence[ImageSpan] = (),
        max_new: int | None = None,
    ) -> None:
        self.logit_options = processor.options if processor else None
        self._processor = processor
        self._origins = bytearray()
        self._logprobs: list[Logprob] = []
        self.id = id
        self.epoch = epoch
        self.contract = contract
        self.images = images
        self._max_new = min(max_new or contract.max_new, contract.max_new)
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)  # the committed prefix
        self.first_digest = self.digest = prompt_digest(contract, prompt)
        self._phase = Phase.WAITING
        self.ending: Ending | None = None
        self.ladder = ladder.Ladder(m_cap=contract.m_max)
        self.counts = Counts()
        # The drafter named last. It may propose only while the phase is DRAFTING.
        self.drafter: str | None = None
        self.assignment_seq: int | None = None
        # The number of output tokens after each round.
        self._committed_after = [0]
        # The record of each of this epoch's rounds that had a proposal.
        self._judged: dict[int, Record] = {}
        self._policies: list[Policy] = []
        # Where the session stood before each round that is not in the log yet.
        self._before_unlogged: deque[Progress] = deque()

    @property
    def phase(self) -> Phase:
        return self._phase

    def move(self, trigger: PhaseTrigger) -> None:
        self._phase = next_phase(self._phase, trigger)

    @property
    def round(self) -> int:
        return len(self._committed_after) - 1

    @property
    def committed(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def room(self) -> int:
        return self._max_new - self.committed

    @property
    def _latest(self) -> Progress:
        return Progress(self.round, self.committed, self.digest, self.counts)

    @property
    def logged(self) -> Progress:
        """How far the commit log goes."""
        return self._before_unlogged[0] if self._before_unlogged else self._latest

    def state(self) -> SessionState:
        return self._state_at(self.logged)

    def early_state(self) -> SessionState:
        """Returns the state with the rounds that are not in the log yet, for their drafter."""
        return self._state_at(self._latest)

    def _state_at(self, progress: Progress) -> SessionState:
        return SessionState(
            session=self.id,
            epoch=self.epoch,
            round=progress.round,
            committed=progress.committed,
            digest=progress.digest,
            state=self.phase,
            x_state=self.phase,
        )

    def verdict_in(self, record: Record) -> Verdict:
        """Returns what the record of a proposal's round says to the drafter."""
        verdict, after = record.x_verdict, record.x_ladder
        if not (verdict and after and record.round and record.committed and record.digest):
            raise InvariantBroken("a proposal's record holds no verdict")
        return Verdict(
            session=self.id,
            epoch=record.epoch,
            round=record.round,
            accepted=verdict.accepted,
            emitted=record.emitted,
            committed=record.committed,
            digest=record.digest,
            action=verdict.action,
            m_cap=after.m_cap,
            low=after.low_streak,
            load=verdict.load,
            x_proposal=verdict.proposal,
            x_sampling=verdict.sampling,
        )

    def output(self, start: int) -> Output:
        end = self.logged.committed
        return Output(
            session=self.id,
            epoch=self.epoch,
            start=start,
            tokens=tuple(self.tokens[self.prompt_length + start : self.prompt_length + end]),
            final=self.ending is not None,
            finish=self.ending.finish if self.ending else None,
            x_reason=self.ending.reason if self.ending else None,
            x_counts=self.logged.counts,
            x_origins=bytes(self._origins[start:end]),
            x_logprobs=tuple(self._logprobs[start:end]) or None,
        )

    def output_since_round(self, round: int) -> tuple[int, ...]:
        return self.output(self._committed_after[min(round - 1, self.round)]).tokens

    def event(self, kind: int) -> Event:
        return Event(
            session=self.id,
            epoch=self.epoch,
            kind=kind,
            committed=self.logged.committed,
            digest=self.logged.digest,
            x_seq=self.assignment_seq,
        )

    def note_cached(self, num_tokens: int) -> None:
        self.counts = replace(self.counts, cached=max(0, min(num_tokens, self.prompt_length)))

    def _updated_profile(self, round: int) -> Sampling | None:
        return next((p.sampling for p in reversed(self._policies) if p.from_round <= round), None)

    # What may happen. Section 6.3 fixes the order of these checks.

    def check_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            raise Problem(Code.STALE_EPOCH, f"the epoch is {self.epoch}", self.state())

    def check_open(self) -> None:
        if self.ending:
            raise Problem(Code.SESSION_CLOSED, f"the session has ended: {self.ending.reason}")

    def check_drafter(self, caller: str) -> None:
        if caller != self.drafter:
            raise Problem(Code.NOT_ASSIGNED, "the session is not assigned to this drafter")

    def check_drafting(self) -> None:
        self.check_open()
        if self.phase != Phase.DRAFTING:
            raise Problem(Code.NOT_ASSIGNED, "this drafter was dismissed from the session")

    def stored_verdict(self, round: int) -> Verdict | None:
        return self.verdict_in(record) if (record := self._judged.get(round)) else None

    def check_proposal(self, proposal: Proposal, vocabulary_size: int) -> None:
        self.check_drafting()
        base = (proposal.round, proposal.base, proposal.base_digest)
        if base != (self.round + 1, self.committed, self.digest):
            raise Problem(Code.STALE_BASE, "the proposal does not extend the prefix", self.state())
        if len(proposal.tokens) > self.ladder.m_cap:
            raise Problem(Code.LIMIT, f"at most {self.ladder.m_cap} tokens may be proposed")
        if max(proposal.tokens) >= vocabulary_size:
            raise Problem(Code.BAD_PROPOSAL, f"token ids must be below {vocabulary_size}")
        if self.contract.rule == Rule.SAMPLED and proposal.q_rows is None and not proposal.x_rows:
            raise Problem(Code.BAD_PROPOSAL, "rule 2 needs q_rows")

    def assign(self, assignment: Assignment, drafter: str) -> None:
        self.check_epoch(assignment.epoch)
        if assignment.contract != self.contract:
            raise Problem(Code.BAD_CONTRACT, "the contract is not the session's")
        seq, last_seq = assignment.x_seq, self.assignment_seq
        if self.ending or (seq is not None and last_seq is not None and seq <= last_seq):
            return
        self.move(PhaseTrigger.ASSIGN)
        self.drafter = drafter
        self.assignment_seq = seq
        self.ladder = replace(
            self.ladder, m_cap=max(1, min(assignment.m_init, self.contract.m_max))
        )

    # Records to append. Nothing changes until they are applied.

    def policy_record(self, policy: Policy) -> Record | None:
        """Checks a policy and makes its record, or returns None if it is in force already."""
        self.check_epoch(self.epoch if policy.x_epoch is None else policy.x_epoch)
        policy = replace(policy, x_epoch=None)
        if policy in self._policies:
            return None
        self.check_open()
        if policy.from_round <= self.round:
            raise Problem(Code.CONFLICT, f"round {self.round} is already committed", self.state())
        if self.contract.rule == Rule.KEYED and policy.sampling.seed is None:
            raise Problem(Code.UNUSABLE, "rule 192 needs a seed")
        if sum(p.from_round > self.round for p in self._policies) >= MAX_PENDING_POLICIES:
            raise Problem(Code.UNUSABLE, f"at most {MAX_PENDING_POLICIES} policies may be pending")
        return Record(epoch=self.epoch, x_policy=policy)

    def ending_record(self, finish: Action, reason: str) -> Record:
        return Record(epoch=self.epoch, x_end=Ending(finish=finish, reason=reason))

    def begin_round(self, random_bytes: Callable[[int], bytes]) -> Round:
        return Round(
            session=self.id,
            number=self.round + 1,
            base=self.committed,
            rule=self.contract.rule,
            profile=self._updated_profile(self.round + 1) or self.contract.sampling or Sampling(),
            processor=self._processor.fork() if self._processor else None,
            random_bytes=random_bytes,
        )

    def round_record(self, decided: Round, proposal: Proposal | None, load: int) -> Record:
        emitted = acceptance.cut_at_end(decided.tokens, self.contract.stop, self.room)
        record = Record(
            epoch=self.epoch,
            x_logprobs=tuple(decided.logprobs[: len(emitted)]),
            round=self.round + 1,
            emitted=emitted,
            committed=self.committed + len(emitted),
            digest=extend_digest(self.digest, emitted),
            x_end=self._natural_ending(emitted),
        )
        if proposal is None:
            return record
        drafted = len(proposal.tokens)
        accepted = min(len(decided.tokens) - 1, len(emitted))
        after, action = ladder.after_round(self.ladder, self.contract, drafted, accepted, load)
        if record.x_end:
            action = Action.FINISH
        elif action == Action.FAIL:
            record = replace(record, x_end=Ending(finish=action, reason="the ladder ran out"))
        verdict = VerdictRecord(
            proposal=proposal_digest(proposal),
            drafted=drafted,
            accepted=accepted,
            action=action,
            load=load,
            # Only the bits of accepted tokens are kept.
            looked_up=(proposal.x_looked_up or 0) % (1 << accepted),
            sampling=self._updated_profile(self.round + 2),
        )
        after = ladder.limit_for_load(after, self.contract, load)
        return replace(record, x_ladder=after, x_verdict=verdict)

    def _natural_ending(self, emitted: Sequence[int]) -> Ending | None:
        if emitted and emitted[-1] in self.contract.stop:
            return Ending(finish=Action.FINISH, reason="stop")
        return Ending(finish=Action.FINISH, reason="length") if len(emitted) >= self.room else None

    def apply(self, record: Record) -> None:
        """Takes in a record that this verifier has just appended to the log, and acts on it."""
        self.replay(record)
        if record.x_verdict and record.x_verdict.action in TRIGGER_OF_ACTION:
            self.move(TRIGGER_OF_ACTION[record.x_verdict.action])

    def run_ahead(self, record: Record) -> None:
        """Takes in a round that does not change the phase, before its record is in the log."""
        self._before_unlogged.append(self._latest)
        self.replay(record)

    def note_logged(self, round: int) -> None:
        """Lets the rounds up to this one be seen."""
        while self._before_unlogged and self._before_unlogged[0].round < round:
            self._before_unlogged.popleft()

    def replay(self, record: Record) -> None:
        """Takes in a record from the log, but not what it said to a drafter that is gone."""
        ending = record.x_end
        if record.round is not None:
            digest = extend_digest(self.digest, record.emitted)
            if (record.round, record.digest) != (self.round + 1, digest) or self.ending:
                raise InvariantBroken(f"round {record.round} does not follow round {self.round}")
            # A verifier that knows only the spec does not log how a session ended.
            ending = ending or self._natural_ending(record.emitted)
            self._extend(record)
            self.digest = digest
            self._committed_after.append(self.committed)
        self.ladder = record.x_ladder or self.ladder
        if record.x_verdict:
            self._note_verdict(record, record.x_verdict)
        if policy := record.x_policy:
            self._policies = [p for p in self._policies if p.from_round < policy.from_round]
            self._policies.append(policy)
        if ending and not self.ending:
            self.ending = ending
            self.move(PhaseTrigger.FINISH if ending.finish == Action.FINISH else PhaseTrigger.FAIL)

    def _extend(self, record: Record) -> None:
        self.tokens += record.emitted
        self._logprobs += record.x_logprobs
        self._origins += record.origins()
        if self._processor:
            for token in record.emitted:
                self._processor.advance(token)

    def _note_verdict(self, record: Record, verdict: VerdictRecord) -> None:
        self.counts = verdict.added_to(self.counts)
        # The drafter of an earlier epoch will get a new assignment, not a replay.
        if record.epoch == self.epoch:
            self._judged[self.round] = record
