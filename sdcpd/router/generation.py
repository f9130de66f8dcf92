"""A session as the router holds it: all that outlasts any one verifier."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import asdict, replace

from sdcpd.protocol import codec
from sdcpd.protocol.logit_processor import GRAMMAR_FAILED
from sdcpd.protocol.logprobs import PromptLogprobs
from sdcpd.protocol.messages import Action, Counts, Output, Resume, Rule, Sampling
from sdcpd.protocol.problems import Code, Problem, to_base64url
from sdcpd.protocol.records import Ending, LogHeader, Record, read_records
from sdcpd.protocol.references import Reference, scope_of
from sdcpd.protocol.sampling import is_greedy
from sdcpd.router.contracts import Job, as_begun
from sdcpd.router.log_reader import LogReader
from sdcpd.router.stages import ENDS, Stage, StageTrigger, next_stage
from sdcpd.router.verifier_client import VerifierClient
from sdcpd.store import Store
from sdcpd.tasks import first_of

LEASE_OWNER = "router"


class GenerationFailed(Exception):
    """The request cannot be finished. The message is for the client."""

    def __init__(self, message: str, is_bad_request: bool = False) -> None:
        super().__init__(message)
        # Whether the request itself is the cause, so that sending it again cannot help.
        self.is_bad_request = is_bad_request


def log_of(header: LogHeader) -> Reference:
    """Names a session's commit log."""
    return _reference(header, "log")


def _reference(header: LogHeader, kind: str, suffix: str = "") -> Reference:
    scope = scope_of(header.session, header.contract)
    return Reference.within(scope, f"{kind}.{to_base64url(header.session)}{suffix}")


class Generation:
    """One session, from its admission to its end, through any number of epochs.

    The front end reads `outputs()`, and the router's EpochRunner feeds it through `deliver`.
    Whatever happens to the workers, each committed token is delivered once and in order. Its
    stage changes only in `_move`, by the table in stages.py.

    The header is all that a later router needs beside the log. If the session `is_resumed` from an
    earlier one, the job was prepared anew, and the header overrules it.
    """

    def __init__(self, header: LogHeader, job: Job, store: Store, is_resumed: bool = False) -> None:
        self.header = header
        self.id = header.session
        self.contract = header.contract
        self.is_resumed = is_resumed
        self.job = as_begun(job, header) if is_resumed else job
        # What a verifier must hold. The job fits today's context, and an old contract may not.
        self.context = min(len(each.prompt) + each.max_new for each in (job, self.job))
        self.commit_log = log_of(header)
        self.log_reader = LogReader(store, self.commit_log, self.contract, header.prompt)
        self.epoch = 1
        # The output tokens that have been handed to the front end.
        self.delivered: list[int] = []
        # If the job asks for them, they are complete before the first output. No log holds them,
        # so a resumed session has none.
        self.prompt_logprobs: PromptLogprobs | None = None
        count = job.logit_options.prompt_logprobs if job.logit_options else None
        if count is not None and not is_resumed:
            self.prompt_logprobs = PromptLogprobs(len(job.prompt), count)
        # The sampling profile in force, once the client has changed it.
        self.updated_profile: Sampling | None = None
        self.assignment_seq = 0
        # How often each drafter has died, hung, refused or committed nothing in this session.
        self.strikes: Counter[str] = Counter()
        # Why the rows of an image could not be had, if the last attempt failed.
        self.rows_problem: Problem | None = None
        self._store = store
        # The counts that go with the tokens that have been delivered.
        self._counts = Counts()
        self._stage = Stage.QUEUED
        self._has_moved = asyncio.Event()
        self._verifier: VerifierClient | None = None
        self._updates: asyncio.Queue[Output | GenerationFailed] = asyncio.Queue()
        self._has_token_or_end = asyncio.Event()
        self._published: Reference | None = None

    @property
    def stage(self) -> Stage:
        return self._stage

    def _move(self, trigger: StageTrigger) -> None:
        self._stage = next_stage(self._stage, trigger)
        self._has_moved.set()
        self._has_moved = asyncio.Event()
        if self._stage in ENDS:
            self._has_token_or_end.set()

    async def until_ended(self) -> None:
        while self._stage not in ENDS:
            await self._has_moved.wait()

    async def until_first_token(self) -> None:
        """Waits for the first token, or for the session to end without one."""
        await self._has_token_or_end.wait()

    # For the front end.

    async def outputs(self) -> AsyncIterator[Output]:
        """Yields the output up to a final message, or raises GenerationFailed."""
        while True:
            update = await self._updates.get()
            if isinstance(update, GenerationFailed):
                raise update
            yield update
            if update.final:
                return

    def stop(self) -> None:
        """Ends an answer that is complete before the verifier knows it, as at a stop string."""
        self._move(StageTrigger.STOP)

    def cancel(self) -> None:
        """Ends an answer whose rest nobody wants."""
        self._move(StageTrigger.CANCEL)

    def suspend(self) -> None:
        """Ends the session here as `cancel` does, but leaves its log open for a later router."""
        self._move(StageTrigger.SUSPEND)

    async def change_sampling(self, changes: Sampling) -> Sampling:
        """Changes the given members of the profile, and returns the whole. Raises Problem."""
        given = {name: value for name, value in asdict(changes).items() if value is not None}
        profile = replace(self.updated_profile or self.contract.sampling or Sampling(), **given)
        if self.contract.rule == Rule.GREEDY and not is_greedy(profile):
            raise Problem(
                Code.CONFLICT,
                "a request that began at temperature 0 stays greedy; begin above 0, or set `rule`",
            )
        if self._stage is Stage.QUEUED:
            raise Problem(Code.UNAVAILABLE, "the request is still queued")
        # If a failover begins before the verifier has answered, we ask the new one.
        while self.updated_profile is not profile:
            if self._stage in ENDS:
                raise Problem(Code.SESSION_CLOSED, "the request has ended")
            if self._stage is Stage.RUNNING:
                await first_of(self._send_profile(profile), self._has_moved.wait())
            else:
                await self._has_moved.wait()
        return profile

    async def _send_profile(self, profile: Sampling) -> None:
        if self._verifier:
            await self._verifier.set_profile(profile, len(self.delivered))
            self.updated_profile = profile

    # For the router.

    def admit(self) -> None:
        self._move(StageTrigger.ADMIT)

    def note_opened(self, verifier: VerifierClient) -> None:
        self._verifier = verifier
        self._move(StageTrigger.OPEN)

    def next_assignment(self) -> None:
        self.assignment_seq += 1

    def strike(self, drafter: str) -> None:
        self.strikes[drafter] += 1

    def following_log(
        self, counts: Counts, on_progress: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Delivers rounds as they are appended, from a verifier that has `counts` so far.

        The last round is left to a poll, whose answer shows that the verifier has let go too.
        """
        self._counts = counts

        def deliver_records(records: Sequence[Record]) -> None:
            if output := self._output_in(records):
                on_progress()
                self.deliver(output)

        return self._store.commit_log.followed(self.commit_log, deliver_records)

    def _output_in(self, records: Sequence[Record]) -> Output | None:
        """Joins the rounds that go on from what has been delivered, but for a last one."""
        rounds, end = [], len(self.delivered)
        for record in records:
            follows = record.committed == end + len(record.emitted)
            if record.emitted and follows and not record.x_end:
                rounds.append(record)
                end += len(record.emitted)
        if not rounds:
            return None
        return self._joined(rounds, rounds[0].epoch, len(self.delivered), self._counts)

    def _joined(self, rounds: Sequence[Record], epoch: int, start: int, counts: Counts) -> Output:
        """Makes one output of rounds that follow `start` tokens, which had these `counts`."""
        for record in rounds:
            counts = record.x_verdict.added_to(counts) if record.x_verdict else counts
        return Output(
            session=self.id,
            epoch=epoch,
            start=start,
            tokens=tuple(token for record in rounds for token in record.emitted),
            final=False,
            x_counts=counts,
            x_origins=b"".join(record.origins() for record in rounds),
            x_logprobs=tuple(each for record in rounds for each in record.x_logprobs) or None,
        )

    def deliver(self, output: Output) -> None:
        """Hands on what is new in the output, unless it is of an earlier epoch or leaves a gap."""
        num_known = len(self.delivered) - output.start
        if output.epoch < self.epoch or not 0 <= num_known <= len(output.tokens):
            return
        if num_known:
            output = _without_first(output, num_known)
        has_failed = output.final and output.finish != Action.FINISH
        if has_failed:
            output = replace(output, final=False)  # its tokens are committed all the same
        if output.tokens or output.final:
            self.delivered += output.tokens
            self._counts = output.x_counts or self._counts
            self._updates.put_nowait(output)
            self._has_token_or_end.set()
        if output.final:
            self._move(StageTrigger.FINISH)
        elif has_failed:
            reason = output.x_reason or "no reason given"
            is_bad_request = reason.startswith(GRAMMAR_FAILED)
            self.fail(GenerationFailed(f"Generation failed: {reason}.", is_bad_request))

    def fail(self, failure: GenerationFailed) -> None:
        self._updates.put_nowait(failure)
        self._move(StageTrigger.FAIL)

    async def take_over(self) -> None:
        """Fences the log that an earlier router left, and delivers all of it, with any ending."""
        self.epoch = await self._store.commit_log.take_over(self.commit_log)
        await self._deliver_log()

    async def _deliver_log(self) -> None:
        log = self.log_reader
        await log.catch_up()
        records = list(read_records(await self._store.commit_log.read(self.commit_log)))
        if policies := [record.x_policy for record in records if record.x_policy]:
            self.updated_profile = policies[-1].sampling
        output = self._joined(records, self.epoch, 0, Counts(cached=self._counts.cached))
        if ending := log.ending:
            output = replace(output, final=True, finish=ending.finish, x_reason=ending.reason)
        self.deliver(output)

    def lowered_limit(self, verifiers_context: int | None) -> int | None:
        """Returns the output that a verifier has room for, if that is less than the contract's."""
        room = (verifiers_context or self.context) - len(self.job.prompt)
        return room if room < self.contract.max_new else None

    async def finish_if_full(self, verifiers_context: int | None) -> bool:
        """Finishes as at a token limit if the log already fills the context. Says if it did."""
        limit = self.lowered_limit(verifiers_context)
        if limit is None or len(self.log_reader.tokens) < limit:
            return False
        await self.end_log(Ending(finish=Action.FINISH, reason="length"))
        await self._deliver_log()
        return True

    async def end_log(self, ending: Ending) -> None:
        """Shuts out every verifier and records the ending, unless the log is known to have one."""
        if self.log_reader.ending is None:
            await self._store.commit_log.end(self.commit_log, self.epoch + 1, ending)

    async def fence(self, used_epoch: int = 0) -> None:
        """Begins a new epoch. Nothing more can be committed before it, so the log is the truth.

        `used_epoch` is one that a verifier has seen, though the log may have lost it.
        """
        self._move(StageTrigger.LOSE_VERIFIER)
        self.epoch = max(self.epoch, used_epoch) + 1
        await self._store.commit_log.fence(self.commit_log, self.epoch)
        log = self.log_reader
        await log.catch_up()
        if log.tokens[: len(self.delivered)] != self.delivered:
            raise GenerationFailed("The commit log has lost tokens that were already sent.")

    def resume_point(self) -> Resume | None:
        """Says where the log stood at its last fence, or returns None in the first epoch."""
        if self.epoch == 1:
            return None
        log = self.log_reader
        return Resume(
            round=log.round,
            committed=len(log.tokens),
            digest=log.digest,
            committed_tokens=self._publish(log.tokens),
        )

    async def saved_kv(self, kv_fingerprint: bytes | None) -> str | None:
        """Returns a reference to the target's KV for as much of the text as the cache holds."""
        cache = self._store.prefix_cache
        if cache is None or kv_fingerprint is None or self.contract.scope is None:
            return None
        tokens = [*self.job.prompt, *self.delivered]
        return await cache.target_kv(kv_fingerprint, self.contract.scope, tokens)

    async def piece_of_rows(self, start: str, piece: int) -> bytes:
        """Returns a piece of the tile that starts at this index of the prompt. Raises Problem."""
        images = self.job.images
        span = next((each for each in self.job.spans if str(each.start) == start), None)
        if images is None or span is None:
            raise Problem(Code.UNUSABLE, "no image starts there")

        async def refuse_at_end() -> bytes:
            await self.until_ended()
            raise Problem(Code.SESSION_CLOSED, "the request has ended")

        self.rows_problem = None
        try:
            return await first_of(images.piece_of_rows(span, piece), refuse_at_end())
        except Problem as problem:
            self.rows_problem = problem
            raise

    async def committed_tokens(self, count: int) -> str:
        """Publishes the first `count` output tokens, and returns a reference to them."""
        tokens = self.delivered
        if len(tokens) < count:
            await self.log_reader.catch_up()
            tokens = self.log_reader.tokens
        return self._publish(tokens[:count])

    def _publish(self, tokens: list[int]) -> str:
        self.end_leases()
        self._published = _reference(self.header, "tokens", f".{len(tokens)}")
        self._store.objects.leased.put(self._published, codec.encode(tokens), LEASE_OWNER)
        return str(self._published)

    def end_leases(self) -> None:
        if self._published:
            self._store.objects.leased.end_lease(self._published, LEASE_OWNER)


def _without_first(output: Output, count: int) -> Output:
    return replace(
        output,
        start=output.start + count,
        tokens=output.tokens[count:],
        x_origins=output.x_origins and output.x_origins[count:],
        x_logprobs=output.x_logprobs and output.x_logprobs[count:],
    )
