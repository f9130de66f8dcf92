"""The verifier's routes and its table of sessions."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from sdcpd.commit_log.client import CommitLogClient
from sdcpd.engine.scheduler import Scheduler
from sdcpd.objects.client import ObjectClient
from sdcpd.prefix_cache.client.client import PrefixCacheClient
from sdcpd.protocol.digests import prompt_digest
from sdcpd.protocol.images import pass_rows_for, text_around
from sdcpd.protocol.logit_processor import (
    CompileGrammar,
    Grammar,
    GrammarFailed,
    LogitProcessor,
    fits,
)
from sdcpd.protocol.messages import (
    OPTIONS_REVISION,
    Action,
    Assignment,
    ImageSpan,
    Output,
    Policy,
    Proposal,
    Rule,
    SelfDecode,
    SessionOpen,
    SessionState,
    Status,
    Verdict,
)
from sdcpd.protocol.problems import Code, Problem, from_base64url
from sdcpd.protocol.references import Reference, scope_of
from sdcpd.transport.exchange import Peer
from sdcpd.transport.heartbeat import report_status, ticks
from sdcpd.transport.identity import BaseUri, Role, same_uri
from sdcpd.transport.routes import Call, Route
from sdcpd.verifier.context import VerifierContext
from sdcpd.verifier.session import Session
from sdcpd.verifier.session_runner import SessionRunner

MAX_REMEMBERED_SESSIONS = 4096
# Requests for a round in one tick. A model gives far fewer rounds than these.
SESSION_ROUNDS_PER_TICK = 1000
DRAFTER_ROUNDS_PER_TICK = 4000


class Verifier:
    """The role that runs the target model, and alone commits output.

    This class finds the session that a request is for, checks who is asking, and bounds the number
    of sessions and the rate of rounds. A SessionRunner does the rest. `base_status` is the part of
    its status that never changes, which names its model and tokenizer.
    """

    def __init__(
        self,
        base_status: Status,
        scheduler: Scheduler,
        objects: ObjectClient,
        router: Peer,
        max_sessions: int,
        random_bytes: Callable[[int], bytes],
        prefix_cache: PrefixCacheClient | None = None,
        compile_grammar: CompileGrammar | None = None,
        row_width: int = 0,
    ) -> None:
        self._compile_grammar = compile_grammar
        self._base_status = base_status
        self._model = scheduler.model
        self._max_sessions = max_sessions
        self._context = VerifierContext(
            scheduler=scheduler,
            objects=objects,
            commit_log=CommitLogClient(router),
            prefix_cache=prefix_cache,
            router=router,
            random_bytes=random_bytes,
            other_load=lambda: self._load_of(self._count_active() - 1),
            row_width=row_width,
        )
        self._sessions: dict[bytes, SessionRunner] = {}
        self._active: set[SessionRunner] = set()
        self._rounds_this_tick: Counter[bytes | str] = Counter()

    def routes(self) -> list[Route]:
        router, drafter = {Role.ROUTER}, {Role.DRAFTER}
        return [
            Route("POST", "proposals", drafter, self._propose, Proposal, Code.NOT_ASSIGNED),
            Route("GET", "sessions/*/output", router | drafter, self._output),
            Route(
                "POST", "sessions/*/self-decode", router | drafter, self._self_decode, SelfDecode
            ),
            Route("POST", "sessions", router, self._open, SessionOpen),
            Route("PUT", "sessions/*/drafter", router, self._assign, Assignment),
            Route("POST", "sessions/*/policy", router, self._policy, Policy),
            Route("POST", "sessions/*/release", router, self._release),
            Route("GET", "sessions/*/prompt-logprobs", router, self._prompt_logprobs),
            Route("GET", "sessions/*", router, self._state),
            Route("DELETE", "sessions/*", router, self._close),
        ]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._context.scheduler.run())
                if self._context.prefix_cache:
                    group.create_task(self._context.prefix_cache.run())
                group.create_task(report_status(self._context.router, self.status))
                async for seconds in ticks():
                    if self._context.broken:
                        raise self._context.broken
                    self._age(seconds)
        finally:
            for task in self._context.background:
                task.cancel()

    def status(self) -> Status:
        scheduler = self._context.scheduler
        return replace(
            self._base_status,
            load=self._load_of(self._count_active()),
            queue=scheduler.num_waiting,
            x_pass_ms=scheduler.current_pass_ms,
            x_model_ms=round(1000 * self._model.busy_s),
            x_live_tokens=sum(len(slot.tokens) for slot in scheduler.pool.slots),
            x_live_hits=scheduler.pool.num_hits,
            x_options_revision=OPTIONS_REVISION,
            x_sessions=self._max_sessions,
            x_shared_passes=scheduler.num_shared_passes,
            x_totals=self._context.tally.totals(),
        )

    def _count_active(self) -> int:
        self._active = {runner for runner in self._active if runner.is_active}
        return len(self._active)

    def _load_of(self, num_sessions: int) -> int:
        return max(0, min(100, 100 * num_sessions // self._max_sessions))

    def _age(self, seconds: float) -> None:
        self._rounds_this_tick.clear()
        surplus = len(self._sessions) - MAX_REMEMBERED_SESSIONS
        for id, runner in list(self._sessions.items()):
            is_overdue = runner.tick_and_check_idle(seconds)
            if runner.is_active and is_overdue:
                # Its router may be asleep, or have a successor, so the log gets no ending.
                runner.abandon(Problem(Code.SESSION_CLOSED, "nobody was reading the output"))
            elif not runner.is_active and (is_overdue or surplus > 0):
                del self._sessions[id]
                surplus -= 1

    def _find(self, id: bytes) -> SessionRunner:
        if runner := self._sessions.get(id):
            return runner
        raise Problem(Code.NOT_FOUND, "there is no such session")

    def _named(self, call: Call, id_in_body: bytes | None = None) -> SessionRunner:
        id = from_base64url(call.names[0])
        if id_in_body not in (None, id):
            raise Problem(Code.MALFORMED, "the path and the body name different sessions")
        return self._find(id)

    async def _open(self, call: Call, request: SessionOpen) -> SessionState:
        contract = request.contract
        if (contract.target, contract.tokenizer) != (
            self._base_status.x_model,
            self._base_status.x_tokenizer,
        ):
            raise Problem(Code.BAD_CONTRACT, "the contract names another target or tokenizer")
        scope = scope_of(request.session, contract)
        commit_log = Reference.parse(request.commit_log, scope)
        prompt = await self._context.objects.tokens(request.prompt, scope)
        text = self._text_of(prompt, request.x_images)
        if not text or max(text) >= self._model.vocabulary_size:
            raise Problem(
                Code.UNUSABLE, "the prompt is empty or holds an id outside the vocabulary"
            )
        if len(prompt) > self._model.capacity:
            raise Problem(Code.UNUSABLE, f"the prompt exceeds {self._model.capacity} tokens")

        # Before compiling any grammar, since the router repeats its request during a long prefill.
        if known := self._already_open(request, prompt):
            return await known.open(request)
        processor = await self._make_processor(request, text)
        if known := self._already_open(request, prompt):
            return await known.open(request)
        if deposed := self._sessions.get(request.session):
            deposed.abandon(Problem(Code.STALE_EPOCH, f"the epoch is now {request.epoch}"))
        # Twice the limit, because the router admits a request while another's cancel is under way.
        if self._count_active() >= 2 * self._max_sessions:
            raise Problem(Code.UNAVAILABLE, "the verifier has no room for another session")
        session = Session(
            request.session,
            request.epoch,
            contract,
            prompt,
            processor,
            request.x_images,
            request.x_max_new,
        )
        runner = SessionRunner(session, commit_log, request.x_groups, self._context)
        self._sessions[session.id] = runner
        self._active.add(runner)
        return await runner.open(request)

    def _text_of(self, prompt: Sequence[int], images: Sequence[ImageSpan]) -> Sequence[int]:
        """Returns the prompt without its images. Raises Problem if this model cannot take them."""
        if pass_rows_for(images) > self._base_status.x_image_rows:
            raise Problem(Code.UNUSABLE, "this verifier takes no images, or none of that size")
        try:
            return text_around(images, prompt)
        except ValueError as error:
            raise Problem(Code.UNUSABLE, str(error)) from None

    def _already_open(self, request: SessionOpen, prompt: Sequence[int]) -> SessionRunner | None:
        """Returns the session if `request` is a repeat. Raises Problem if it contradicts it."""
        known = self._sessions.get(request.session)
        if known is None:
            return None
        session = known.session
        is_same_text = session.first_digest == prompt_digest(request.contract, prompt)
        if not is_same_text or session.logit_options != request.x_shaping:
            raise Problem(Code.CONFLICT, "the session exists with another contract or prompt")
        if request.epoch > session.epoch:
            if request.resume is None:
                raise Problem(Code.CONFLICT, "a later epoch needs `resume`")
            return None
        session.check_epoch(request.epoch)
        return None if known.is_abandoned else known

    async def _make_processor(
        self, request: SessionOpen, prompt: Sequence[int]
    ) -> LogitProcessor | None:
        if (options := request.x_shaping) is None:
            return None
        if request.contract.rule != Rule.KEYED or not fits(options, self._model.vocabulary_size):
            raise Problem(Code.UNUSABLE, "x_shaping needs rule 192, and ids of the vocabulary")
        if options.prompt_logprobs is not None and request.x_images:
            raise Problem(Code.UNUSABLE, "a prompt with images has no logprobs")
        grammar = None if options.grammar is None else await self._compiled(options.grammar)
        return LogitProcessor(options, prompt, grammar, request.contract.stop)

    async def _compiled(self, lark: str) -> Grammar:
        try:
            if self._compile_grammar is None:
                raise GrammarFailed("this verifier has no vocabulary for grammars")
            return await asyncio.to_thread(self._compile_grammar, lark)
        except GrammarFailed as error:
            raise Problem(Code.UNUSABLE, f"the grammar cannot be used: {error}") from None

    async def _assign(self, call: Call, assignment: Assignment) -> SessionState:
        try:
            drafter = str(BaseUri.parse(assignment.drafter))
        except ValueError as error:
            raise Problem(Code.MALFORMED, str(error)) from None
        return await self._named(call, assignment.session).assign(assignment, drafter)

    async def _propose(self, call: Call, proposal: Proposal) -> Verdict:
        runner = self._find(proposal.session)
        if not same_uri(proposal.drafter, call.caller.uri):
            raise Problem(Code.NOT_ASSIGNED, "`drafter` is not the URI in the certificate")
        self._admit_round(call, runner)
        return await runner.propose(call.caller.uri, proposal)

    async def _self_decode(self, call: Call, request: SelfDecode) -> SessionState:
        runner = self._named(call)
        if call.caller.role == Role.DRAFTER:
            self._admit_round(call, runner)
        return await runner.self_decode(call.caller, request)

    def _admit_round(self, call: Call, runner: SessionRunner) -> None:
        # After the identity check, so that a stranger cannot use up a session's allowance.
        runner.session.check_drafter(call.caller.uri)
        counts = self._rounds_this_tick
        counts[runner.session.id] += 1
        counts[call.caller.uri] += 1
        if (
            counts[runner.session.id] > SESSION_ROUNDS_PER_TICK
            or counts[call.caller.uri] > DRAFTER_ROUNDS_PER_TICK
        ):
            raise Problem(Code.RATE_LIMITED, "too many rounds; slow down")

    async def _output(self, call: Call) -> Output:
        runner = self._named(call)
        if call.caller.role == Role.DRAFTER:
            runner.session.check_drafter(call.caller.uri)
        return await runner.poll(call.number("from"), is_quiet=call.number("quiet") > 0)

    async def _prompt_logprobs(self, call: Call) -> bytes:
        return self._named(call).prompt_logprobs(call.number("from"))

    async def _policy(self, call: Call, policy: Policy) -> SessionState:
        return await self._named(call, policy.session).set_policy(policy)

    async def _state(self, call: Call) -> SessionState:
        return self._named(call).state()

    async def _close(self, call: Call) -> None:
        if call.number("finish") == Action.FINISH:
            await self._named(call).close(Action.FINISH, "stopped early")
        else:
            await self._named(call).close(Action.FAIL, "cancelled")

    async def _release(self, call: Call) -> None:
        await self._named(call).release(call.number("epoch"))
