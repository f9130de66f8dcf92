"""Admits requests and sees each session to its end, whatever happens to the workers."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from sdcpd.protocol.messages import Action, Event, Rule, Status, StatusRole
from sdcpd.protocol.problems import Code, Problem, from_base64url
from sdcpd.protocol.records import Ending, LogHeader
from sdcpd.router.contracts import Job, Target, choose_rule, make_contract, why_not_resumable
from sdcpd.router.epoch import EpochRunner
from sdcpd.router.failures import FailureCount
from sdcpd.router.generation import Generation, GenerationFailed
from sdcpd.router.registry import Instance, Registry
from sdcpd.router.stages import ENDS, Stage
from sdcpd.store import Store
from sdcpd.tasks import first_of
from sdcpd.transport.exchange import Network
from sdcpd.transport.heartbeat import ticks
from sdcpd.transport.identity import Role, same_uri
from sdcpd.transport.routes import Call, Route

MAX_QUEUED = 128
# A large model may take this long to load again.
VERIFIER_WAIT_S = 600
# Refusals of the request itself, which another epoch would meet too.
HOPELESS = (Code.BAD_CONTRACT, Code.UNUSABLE, Code.TOO_LARGE)
ROLES = {Role.DRAFTER: StatusRole.DRAFTER, Role.VERIFIER: StatusRole.VERIFIER}

log = logging.getLogger(__name__)


class Overloaded(Exception):
    pass


class Router:
    """The role that admits requests, and sees each session through the loss of any worker.

    At most `max_sessions` run at once, and the rest queue in order of arrival. Each session has
    one task, `_drive`, which runs one epoch after another until the session ends.
    """

    def __init__(
        self,
        target: Target,
        registry: Registry,
        store: Store,
        network: Network,
        max_sessions: int,
        random_bytes: Callable[[int], bytes],
        forced_rule: Rule | None = None,
        preferred_verifier: str = "",
    ) -> None:
        self.registry = registry
        self.num_failovers = 0
        # Set while it is known that no verifier can start. Waiting sessions then fail with it.
        self.verifier_problem: str | None = None
        self._target = target
        self._store = store
        self._network = network
        self._max_sessions = max_sessions
        self._random_bytes = random_bytes
        self._forced_rule = forced_rule
        self._preferred_verifier = preferred_verifier
        self._admission = asyncio.Semaphore(max_sessions)
        self._quarantine = asyncio.Lock()
        self._generations: dict[Generation, asyncio.Task[None]] = {}
        # The latest epoch of each session that has had one.
        self._epochs: dict[bytes, EpochRunner] = {}

    @property
    def num_active(self) -> int:
        return min(len(self._generations), self._max_sessions)

    @property
    def num_queued(self) -> int:
        return len(self._generations) - self.num_active

    @property
    def live_logs(self) -> set[str]:
        return {each.commit_log.key for each in self._generations if each.stage not in ENDS}

    def routes(self) -> list[Route]:
        return [
            Route("PUT", "instances/*/status", set(ROLES), self._take_status, Status),
            Route("POST", "events", {Role.VERIFIER}, self._take_event, Event),
            Route("GET", "sessions/*/images/*", {Role.VERIFIER}, self._give_rows),
        ]

    async def run(self) -> None:
        try:
            async for seconds in ticks():
                self.registry.age(seconds)
                self._store.objects.leased.age(seconds)
        finally:
            for generation, task in self._generations.items():
                generation.fail(GenerationFailed("The server is shutting down."))
                task.cancel()

    @contextlib.contextmanager
    def start(
        self, job: Job, after: Generation | None = None, resumed: LogHeader | None = None
    ) -> Iterator[Generation]:
        """Queues a session for the length of the block. Raises Overloaded if the queue is full.

        Leaving the block cancels the session, unless it has ended. With `after`, the session
        waits until that one has a token, and so has KV to share.

        `resumed` is the header of an earlier router's session, which goes on from its log and
        delivers its output again from the first token. It has had its place in a queue already,
        and so is never refused one.
        """
        if self.num_queued >= MAX_QUEUED and not resumed:
            raise Overloaded(f"The server is busy: {MAX_QUEUED} requests are already waiting.")
        header = resumed or self._new_header(job)
        generation = Generation(header, job, self._store, is_resumed=resumed is not None)
        if resumed and (reason := why_not_resumable(resumed, job, self._target)):
            generation.fail(GenerationFailed(reason))
        task = self._generations[generation] = asyncio.create_task(self._drive(generation, after))
        task.add_done_callback(lambda _: self._forget(generation))
        try:
            yield generation
        finally:
            generation.cancel()

    def _new_header(self, job: Job) -> LogHeader:
        rule = choose_rule(job, self._forced_rule)
        can_switch = len(self.registry.drafters_for(rule)) > 1
        spare_seed = int.from_bytes(self._random_bytes(8), "big")
        return LogHeader(
            session=self._random_bytes(16),
            contract=make_contract(job, self._target, rule, can_switch, spare_seed),
            prompt=job.prompt,
            shaping=job.logit_options,
        )

    def _forget(self, generation: Generation) -> None:
        del self._generations[generation]
        self._epochs.pop(generation.id, None)
        generation.end_leases()

    async def _drive(self, generation: Generation, after: Generation | None) -> None:
        # Its admission lasts until the workers have let go of the session too.
        async with contextlib.AsyncExitStack() as admission:

            async def queue_and_run() -> None:
                if generation.is_resumed and generation.stage not in ENDS:
                    await generation.take_over()
                if generation.stage in ENDS:
                    return
                if after:
                    await after.until_first_token()
                await admission.enter_async_context(self._admission)
                generation.admit()
                await self._run_epochs(generation)

            try:
                await first_of(generation.until_ended(), queue_and_run())
            except Exception as error:
                generation.fail(_as_failure(error))
            if generation.stage is Stage.SUSPENDED:
                await self._release(generation)
            elif generation.stage is not Stage.FINISHED:
                await self._close_early(generation)

    async def _release(self, generation: Generation) -> None:
        epoch = self._epochs.get(generation.id)
        if epoch and not await epoch.release():
            # This stops a verifier that cannot be told, or that the open reaches only later.
            with contextlib.suppress(Problem):
                await self._store.commit_log.fence(generation.commit_log, generation.epoch + 1)

    async def _close_early(self, generation: Generation) -> None:
        epoch = self._epochs.get(generation.id)
        if epoch is None and not generation.is_resumed:
            return  # it has no log
        finish = Action.FINISH if generation.stage is Stage.STOPPED else Action.FAIL
        is_logged = False
        try:
            is_logged = epoch is not None and await epoch.close(finish)
        finally:
            if not is_logged:
                # This stops a verifier that cannot be told, or that the open reaches only later.
                # Without an ending, a stop would keep the log as that of an unfinished answer.
                with contextlib.suppress(Problem):
                    await generation.end_log(Ending(finish=finish, reason="ended by the router"))

    async def _run_epochs(self, generation: Generation) -> None:
        """Runs epochs to the end, and fences the log whenever a verifier is lost (section 6.9)."""
        failures = FailureCount(self._quarantine)
        try:
            while True:
                await failures.wait_if_suspect()
                verifier = await self._find_verifier(generation, failures.ruled_out)
                if await generation.finish_if_full(verifier.status.x_context):
                    return
                epoch = self._epochs[generation.id] = EpochRunner(
                    generation,
                    verifier,
                    self.registry,
                    self._network,
                    self._target.vocabulary_size,
                    on_progress=failures.reset,
                )
                try:
                    await epoch.run()
                    return
                except Problem as problem:
                    await self._judge_failure(generation, verifier, problem, failures)
                    log.warning(
                        "Resuming a session under epoch %d: %s", generation.epoch + 1, problem
                    )
                    used_epoch = problem.state.epoch if problem.state else 0
                self.num_failovers += 1
                await generation.fence(used_epoch)
        finally:
            failures.reset()

    async def _judge_failure(
        self, generation: Generation, verifier: Instance, problem: Problem, failures: FailureCount
    ) -> None:
        """Counts an epoch's failure, and raises GenerationFailed if another would be in vain."""
        if generation.rows_problem and problem.code == Code.NOT_FOUND:  # it gave the session up
            raise GenerationFailed(
                f"Generation failed: an image could not be had: {generation.rows_problem}."
            )
        message = f"The verifier cannot serve this request: {problem}"
        if not verifier.has_extensions:
            failures.add_foreign(verifier, is_final=problem.code in HOPELESS)
            # Our own verifier may be restarting, and is then worth waiting for.
            has_other = self._preferred_verifier or any(
                other not in failures.ruled_out
                for other in self.registry.of_role(StatusRole.VERIFIER)
            )
            if verifier in failures.ruled_out and not has_other:
                raise GenerationFailed(message)
            return
        if problem.code in HOPELESS:
            raise GenerationFailed(message, is_bad_request=True)
        failures.add(verifier)
        if failures.is_too_many and verifier.lost.is_set():
            # If it is our only verifier, this shows whether it died or was only silent.
            await self._find_verifier(generation, failures.ruled_out)
        if failures.is_too_many:
            raise GenerationFailed(message)

    async def _find_verifier(self, generation: Generation, ruled_out: set[Instance]) -> Instance:
        context = generation.context
        image_rows = generation.job.image_rows

        def choice() -> Instance | None:
            preferred = self._preferred_verifier
            excluded = ruled_out | self.registry.unable_to_see(image_rows)
            excluded |= self.registry.unable_to_apply(generation.job.logit_options)
            return self.registry.choose_verifier(generation.contract, context, preferred, excluded)

        async def give_up() -> None:
            waited_s = 0.0
            async for seconds in ticks():
                waited_s += seconds
                if self.verifier_problem:
                    raise GenerationFailed(self.verifier_problem)
                if waited_s >= VERIFIER_WAIT_S:
                    raise GenerationFailed(
                        "No verifier that can serve this request is running. See the server's log."
                    )

        while (verifier := choice()) is None:
            await first_of(self.registry.until(choice), give_up())
        return verifier

    async def _take_status(self, call: Call, status: Status) -> None:
        uri = call.caller.uri
        # The spec does not say what the {id} in the path is, so only the certificate counts.
        if not same_uri(status.instance, uri):
            raise Problem(Code.FORBIDDEN, "an instance may report only its own status")
        if status.role != ROLES[call.caller.role]:
            raise Problem(Code.FORBIDDEN, "the role is not the one in the certificate")
        translates = status.role == StatusRole.DRAFTER and status.x_translates
        if status.x_tokenizer not in (None, self._target.tokenizer_digest) and not translates:
            raise Problem(Code.CONFLICT, "this model's vocabulary is not the target's")
        if status.role == StatusRole.VERIFIER and status.x_model not in (None, self._target.digest):
            raise Problem(
                Code.CONFLICT,
                "a verifier needs the very model file that the router serves, and the same LoRA "
                "adapter and scale, if any",
            )
        self.registry.report(uri, status)

    async def _take_event(self, call: Call, event: Event) -> None:
        epoch = self._epochs.get(event.session)
        if epoch and event.epoch == epoch.number:
            if call.caller.uri != epoch.verifier.instance.uri:
                raise Problem(Code.FORBIDDEN, "only a session's verifier may send its events")
            epoch.on_event(event)

    async def _give_rows(self, call: Call) -> bytes:
        session, start = call.names
        epoch = self._epochs.get(from_base64url(session))
        if epoch is None or call.caller.uri != epoch.verifier.instance.uri:
            raise Problem(Code.FORBIDDEN, "only a session's verifier may read its images")
        return await epoch.generation.piece_of_rows(start, call.number("piece"))


def _as_failure(error: Exception) -> GenerationFailed:
    if isinstance(error, GenerationFailed):
        return error
    if isinstance(error, Problem):
        return GenerationFailed(f"Generation failed: {error}.")
    log.error("A session failed", exc_info=error)
    return GenerationFailed("Generation failed with an internal error. See the server's log.")
