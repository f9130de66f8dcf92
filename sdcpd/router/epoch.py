"""One epoch of a session: one verifier, and the drafters that the router gives it in turn."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from sdcpd.clock import now
from sdcpd.protocol.messages import (
    Action,
    Assignment,
    Counts,
    Event,
    Output,
    Phase,
    SessionOpen,
    SessionState,
    StatusRole,
)
from sdcpd.protocol.problems import Code, Problem, to_base64url
from sdcpd.router.contracts import SELF_DECODE_TOKENS
from sdcpd.router.generation import Generation
from sdcpd.router.registry import Instance, Registry
from sdcpd.router.stages import ENDS
from sdcpd.router.verifier_client import verifier_client
from sdcpd.tasks import first_of
from sdcpd.transport.exchange import Network, Peer
from sdcpd.transport.heartbeat import TICK_S

STALL_S = 5
# A drafter that does not say whether it is drafting gets longer, since it may be in a prefill.
SILENT_DRAFTER_STALL_S = 60
MAX_STRIKES = 2
# Assignments in a row that commit nothing, after which a verifier that needs a drafter is given up.
MAX_FRUITLESS_ASSIGNMENTS = 5


class EpochRunner:
    """Opens a session at one verifier, keeps a drafter on it, and passes its output on.

    Rounds run between the drafter and the verifier, without the router. The router steps in when
    the verifier's ladder dismisses the drafter, or when the drafter dies or stalls. If the
    verifier is lost, `run` raises, and the Router begins the next epoch with a new EpochRunner.
    """

    def __init__(
        self,
        generation: Generation,
        verifier: Instance,
        registry: Registry,
        network: Network,
        vocabulary_size: int,
        on_progress: Callable[[], None],
    ) -> None:
        self.verifier = verifier_client(
            verifier, network, generation.id, generation.epoch, generation.log_reader
        )
        self._can_decode_alone = verifier.has_extensions
        self.generation = generation
        self.number = generation.epoch
        self._registry = registry
        self._network = network
        self._vocabulary_size = vocabulary_size
        self._on_progress = on_progress
        self._drafter: Instance | None = None
        self._num_fruitless = 0
        # The output that the verifier is known to hold. The log may be a few rounds ahead.
        self._num_confirmed = 0
        self._is_drafter_dismissed = asyncio.Event()
        self._has_unknown_event = asyncio.Event()
        # False after a period of self-decoding, when the same drafter may have another go.
        self._wants_another_drafter = False

    async def run(self) -> None:
        """Runs the epoch up to the final output. Raises Problem if this verifier cannot go on."""
        await first_of(self._serve(), self._fail_when_lost(), self._fail_at_unknown_event())

    def on_event(self, event: Event) -> None:
        if event.kind not in set(Action):  # counts as "fail" (section 5.2)
            self._has_unknown_event.set()
        # The spec does not say which kind of event ends self-decoding, so we take either.
        needs_drafter = event.kind in (Action.SWITCH, Action.SELF_DECODE, Action.CONTINUE)
        if needs_drafter and event.x_seq in (None, self.generation.assignment_seq):
            self._wants_another_drafter = event.kind == Action.SWITCH
            self._is_drafter_dismissed.set()

    async def close(self, finish: Action) -> bool:
        """Frees what the workers hold for the session. Returns whether its end is in the log."""
        is_logged, _ = await asyncio.gather(self.verifier.close(finish), self._withdraw_drafter())
        return is_logged

    async def release(self) -> bool:
        """Frees the same, but leaves the log open. Returns whether the verifier has let go."""
        has_let_go, _ = await asyncio.gather(self.verifier.release(), self._withdraw_drafter())
        return has_let_go

    async def _withdraw_drafter(self) -> None:
        if self._drafter and self._drafter.has_extensions:
            path = f"assignments/{to_base64url(self.generation.id)}"
            with contextlib.suppress(Problem):  # its next proposal will be refused instead
                await Peer(self._network, self._drafter.uri).call("DELETE", path, attempts=2)

    async def _fail_when_lost(self) -> None:
        await self.verifier.instance.lost.wait()
        raise Problem(Code.UNAVAILABLE, "the verifier stopped or went silent")

    async def _fail_at_unknown_event(self) -> None:
        await self._has_unknown_event.wait()
        raise Problem(Code.INTERNAL, "the verifier sent an event of an unknown kind")

    async def _serve(self) -> None:
        generation = self.generation
        status = self.verifier.instance.status
        saved_kv = await generation.saved_kv(status.x_binding)
        resume = generation.resume_point()
        request = SessionOpen(
            session=generation.id,
            epoch=self.number,
            contract=generation.contract,
            prompt=generation.job.prompt,
            commit_log=str(generation.commit_log),
            x_shaping=generation.job.logit_options,
            x_groups=True,
            x_images=generation.job.spans,
            x_max_new=generation.lowered_limit(status.x_context),
            prompt_kv=None if resume else saved_kv,
            resume=replace(resume, target_kv=saved_kv) if resume else None,
        )
        state = await self.verifier.open(request)
        if resume and self._can_decode_alone and state.digest != resume.digest:
            # A log that has lost its tail may have lost a fence, and its epoch is then used twice.
            raise Problem(Code.STALE_EPOCH, "the verifier has had this epoch before", state)
        if generation.prompt_logprobs is not None and not _has_ended(state):
            await self.verifier.fetch_prompt_logprobs(generation.prompt_logprobs)
        generation.note_opened(self.verifier)
        if not self.verifier.instance.has_extensions:
            await first_of(self._poll_for_output(), self._assign_drafters(state))
            return
        # The log is in this process, so taking rounds from it spares each of them an exchange.
        # What an earlier epoch left undelivered has to come first.
        while len(generation.delivered) < state.committed and generation.stage not in ENDS:
            self._deliver(await self.verifier.poll(len(generation.delivered)))
        self._num_confirmed = state.committed
        with generation.following_log(state.x_counts or Counts(), self._on_progress):
            await first_of(self._poll_for_end(), self._assign_drafters(state))

    async def _poll_for_output(self) -> None:
        while self.generation.stage not in ENDS:
            self._deliver(await self.verifier.poll(len(self.generation.delivered)))

    async def _poll_for_end(self) -> None:
        """Polls quietly, which keeps the session from idling, until it ends or is given up."""
        while self.generation.stage not in ENDS:
            self._deliver(await self.verifier.poll_quietly(self._num_confirmed))

    def _deliver(self, output: Output) -> None:
        if output.tokens:
            self._on_progress()
        self._num_confirmed = output.start + len(output.tokens)
        self.generation.deliver(output)

    async def _assign_drafters(self, state: SessionState) -> None:
        """Keeps somebody working on the session until it ends."""
        passed_over: str | None = None
        is_first = True
        while not _has_ended(state):
            drafter = self._choose_drafter(passed_over)
            # The first token waits for no drafter. But one that knows only the spec may have no
            # means to fetch committed tokens, so it gets the session before there are any.
            if is_first and self._can_decode_alone and (not drafter or drafter.has_extensions):
                state = await self.verifier.go_without_drafter(state, count=1)
            elif drafter:
                state = await self._draft_with(drafter, state)
                passed_over = drafter.uri if self._wants_another_drafter else None
            else:
                state = await self.verifier.go_without_drafter(state, SELF_DECODE_TOKENS)
                passed_over = None
            is_first = False
        # The verifier is done, but its last output may still be on the way.
        await self.generation.until_ended()

    def _choose_drafter(self, passed_over: str | None) -> Instance | None:
        generation = self.generation
        status = self.verifier.instance.status
        excluded = {passed_over} if passed_over else set()
        excluded |= {each.uri for each in self._registry.unable_to_see(generation.job.image_rows)}
        # A verifier that cannot decode alone has to make do with any drafter.
        if self._can_decode_alone:
            if not (generation.job.speculative and status.x_takes_drafts):
                return None
            excluded |= {uri for uri, count in generation.strikes.items() if count >= MAX_STRIKES}
        if (fixed := generation.job.fixed_draft) and fixed.source == "model":
            drafters = self._registry.of_role(StatusRole.DRAFTER)
            excluded |= {each.uri for each in drafters if each.status.x_step_us is None}
        return self._registry.choose_drafter(generation.contract, excluded, status.x_pass_us)

    async def _draft_with(self, drafter: Instance, state: SessionState) -> SessionState:
        """Assigns a drafter, and waits until the session has ended or needs another assignment."""
        generation = self.generation
        generation.next_assignment()
        self._is_drafter_dismissed.clear()
        self._wants_another_drafter = True
        # The verifier first (section 6.1). Its answer is the position that the drafter builds on.
        try:
            state = await self.verifier.assign(self._assignment(drafter, state))
        except Problem as problem:
            if problem.code != Code.SESSION_CLOSED:
                raise
            state = replace(state, x_state=Phase.FINISHED)
        if _has_ended(state):
            return state
        assignment = self._assignment(drafter, state)
        if state.committed:
            tokens = await generation.committed_tokens(state.committed)
            assignment = replace(assignment, committed_tokens=tokens)
        self._drafter = drafter
        started = now()
        try:
            await first_of(
                self._is_drafter_dismissed.wait(),
                drafter.lost.wait(),
                self._watch(drafter, assignment),
            )
        finally:
            drafter.rate.add(max(0, len(generation.delivered) - state.committed), now() - started)
        has_let_down = not self._is_drafter_dismissed.is_set()
        latest = await self.verifier.inspect() or state
        is_fruitless = max(latest.committed, len(generation.delivered)) <= state.committed
        if has_let_down or is_fruitless:
            generation.strike(drafter.uri)
        self._num_fruitless = self._num_fruitless + 1 if is_fruitless else 0
        if self._num_fruitless >= MAX_FRUITLESS_ASSIGNMENTS and not self._can_decode_alone:
            raise Problem(Code.UNAVAILABLE, "no drafter gets the session any further")
        return latest

    def _assignment(self, drafter: Instance, state: SessionState) -> Assignment:
        generation = self.generation
        verifier = self.verifier.instance
        return Assignment(
            session=generation.id,
            epoch=self.number,
            contract=generation.contract,
            verifier=verifier.uri,
            drafter=drafter.uri,
            prompt=generation.job.prompt,
            round=state.round,
            sampling=generation.updated_profile,
            committed=state.committed,
            digest=state.digest,
            m_init=generation.contract.m_max,
            x_seq=generation.assignment_seq,
            x_vocab=self._vocabulary_size,
            x_pass_us=verifier.status.x_pass_us,
            x_sessions=verifier.status.x_sessions,
            x_boot=verifier.status.x_boot,
            x_fixed_draft=generation.job.fixed_draft,
            x_shaping=generation.job.logit_options,
            x_prediction=generation.job.prediction or None,
        )

    async def _watch(self, drafter: Instance, assignment: Assignment) -> None:
        """Hands over the assignment, then returns if the drafter refuses it or nothing happens."""
        peer = Peer(self._network, drafter.uri)
        try:
            await peer.call("POST", "assignments", assignment, attempts=3)
        except Problem:
            return
        while True:
            await self._until_stalled(drafter)
            num_delivered = len(self.generation.delivered)
            state = await self.verifier.inspect()
            if state and state.x_state == Phase.WAITING:  # its event was lost
                self._is_drafter_dismissed.set()
                return
            if state is None or not (state.x_busy or state.committed > num_delivered):
                return

    async def _until_stalled(self, drafter: Instance) -> None:
        """Waits until there has been neither output nor any sign of drafting for a while."""
        generation = self.generation
        both_say_if_busy = drafter.has_extensions and self._can_decode_alone
        limit_s = STALL_S if both_say_if_busy else SILENT_DRAFTER_STALL_S
        quiet_s = 0.0
        while quiet_s <= limit_s:
            num_delivered = len(generation.delivered)
            await asyncio.sleep(TICK_S)
            is_drafting = generation.id in (drafter.status.x_drafting or ())
            is_quiet = len(generation.delivered) == num_delivered and not is_drafting
            quiet_s = quiet_s + TICK_S if is_quiet else 0


def _has_ended(state: SessionState) -> bool:
    return state.x_state in (Phase.FINISHED, Phase.FAILED)
