"""The router's calls to one verifier about one epoch of one session."""

import asyncio
from abc import ABC, abstractmethod
from typing import TypeVar

from msgspec.structs import replace

from sdcpd.protocol.logprobs import PromptLogprobs
from sdcpd.protocol.messages import (
    Action,
    Assignment,
    Output,
    Policy,
    Sampling,
    SelfDecode,
    SessionOpen,
    SessionState,
)
from sdcpd.protocol.problems import Code, Problem, to_base64url
from sdcpd.router.log_reader import LogReader
from sdcpd.router.registry import Instance
from sdcpd.transport.exchange import Network, Peer
from sdcpd.transport.heartbeat import TICK_S

# A prefill may take any time, so calls go on for as long as the verifier reports its status;
# this bounds them for one that reports but cannot be reached.
ATTEMPTS = 600
TIMEOUT_S = 20
# For a request that the spec does not promise is safe to repeat.
SPEC_ONLY_TIMEOUT_S = 3600
POLICY_ATTEMPTS = 8
ASSIGNMENT_ATTEMPTS = 3
NO_DRAFTER_LIMIT_S = 10
# Without a drafter, the tokens of this much time share a record and its cost. A stream then has
# about the pace that it has with one.
SELF_DECODE_ROUND_MS = 100

T = TypeVar("T")


def verifier_client(
    instance: Instance, network: Network, session: bytes, epoch: int, log: LogReader
) -> "VerifierClient":
    kind = ExtendedClient if instance.has_extensions else SpecOnlyClient
    return kind(instance, network, session, epoch, log)


class VerifierClient(ABC):
    """Hides from the rest of the router whether a verifier has sdcpd's extra routes.

    Every method raises Problem if the verifier cannot go on with the session.
    """

    # How long an unanswered request waits before it is sent again.
    _timeout_s: float

    def __init__(
        self, instance: Instance, network: Network, session: bytes, epoch: int, log: LogReader
    ) -> None:
        self.instance = instance
        self._peer = Peer(network, instance.uri)
        self._session = session
        self._epoch = epoch
        self._log = log
        self._path = f"sessions/{to_base64url(session)}"

    async def _ask(self, answer: type[T], method: str, path: str, message: object = None) -> T:
        timeout_s = TIMEOUT_S if method == "GET" else self._timeout_s
        return await self._peer.ask(
            answer, method, path, message, attempts=ATTEMPTS, timeout_s=timeout_s
        )

    async def open(self, request: SessionOpen) -> SessionState:
        return await self._ask(SessionState, "POST", "sessions", request)

    async def assign(self, assignment: Assignment) -> SessionState:
        return await self._ask(SessionState, "PUT", f"{self._path}/drafter", assignment)

    async def poll(self, start: int) -> Output:
        """Waits a while for output beyond the first `start` tokens."""
        output = await self._ask(Output, "GET", f"{self._path}/output?from={start}")
        if not (output.tokens or output.final):
            await asyncio.sleep(0.01)  # another party's verifier may not wait at all
        return output

    async def poll_quietly(self, start: int) -> Output:
        """Waits a while for the session's end. Only a verifier with our extensions can."""
        return await self._ask(Output, "GET", f"{self._path}/output?from={start}&quiet=1")

    async def fetch_prompt_logprobs(self, logprobs: PromptLogprobs) -> None:
        """Adds those that are missing. Only a verifier with our extensions has any."""
        while not logprobs.is_complete:
            path = f"{self._path}/prompt-logprobs?from={len(logprobs)}"
            piece = await self._peer.call("GET", path, attempts=ATTEMPTS, timeout_s=TIMEOUT_S)
            logprobs.add_piece(piece)

    async def set_profile(self, profile: Sampling, num_delivered: int) -> None:
        """Changes the sampling from a round that has not been decided yet (section 6.6).

        Rounds go on meanwhile, so each time that we are too late we aim twice as far ahead.
        """
        state = await self.inspect()
        # Each round commits a token, so this is at least the round that the front end has seen.
        round = state.round if state else num_delivered
        for attempt in range(1, POLICY_ATTEMPTS + 1):
            policy = Policy(
                session=self._session,
                from_round=round + 2**attempt,
                sampling=profile,
                x_epoch=self._epoch,
            )
            try:
                await self._ask(SessionState, "POST", f"{self._path}/policy", policy)
            except Problem as problem:
                if problem.code != Code.CONFLICT:
                    raise
                round = problem.state.round if problem.state else round
            else:
                return
        raise Problem(Code.UNAVAILABLE, "the session's rounds outran the policy")

    @abstractmethod
    async def inspect(self) -> SessionState | None:
        """Asks for the session's present state. Returns None if this verifier cannot be asked."""

    @abstractmethod
    async def go_without_drafter(self, state: SessionState, count: int) -> SessionState:
        """Has up to `count` tokens decoded if that is possible, and otherwise waits a little."""

    @abstractmethod
    async def close(self, finish: Action) -> bool:
        """Ends the session early. Returns whether the verifier has logged that it has ended."""

    @abstractmethod
    async def release(self) -> bool:
        """Has the verifier let go of the session without ending it. Returns whether it has."""


class ExtendedClient(VerifierClient):
    _timeout_s = TIMEOUT_S

    async def inspect(self) -> SessionState:
        return await self._ask(SessionState, "GET", self._path)

    async def go_without_drafter(self, state: SessionState, count: int) -> SessionState:
        request = SelfDecode(
            epoch=self._epoch, round=state.round + 1, count=count, round_ms=SELF_DECODE_ROUND_MS
        )
        return await self._ask(SessionState, "POST", f"{self._path}/self-decode", request)

    async def close(self, finish: Action) -> bool:
        return await self._tell("DELETE", f"{self._path}?finish={finish:d}")

    async def release(self) -> bool:
        return await self._tell("POST", f"{self._path}/release?epoch={self._epoch}")

    async def _tell(self, method: str, path: str) -> bool:
        try:
            await self._peer.call(method, path, attempts=2)
        except Problem:
            return False
        return True


class SpecOnlyClient(VerifierClient):
    """Uses only the routes of section 5.1. What they cannot tell, it learns from the commit log."""

    _timeout_s = SPEC_ONLY_TIMEOUT_S
    # The spec can be read as counting output from 0 or from 1.
    _first_index = 0
    _without_drafter_s = 0.0

    async def assign(self, assignment: Assignment) -> SessionState:
        """Assigns a drafter at the log's position, which a verifier may check (section 6.1)."""
        self._without_drafter_s = 0
        attempts = ASSIGNMENT_ATTEMPTS
        while True:
            log = self._log
            await log.catch_up()
            if log.round > assignment.round:
                assignment = replace(
                    assignment, round=log.round, committed=len(log.tokens), digest=log.digest
                )
            try:
                return await super().assign(assignment)
            except Problem as problem:
                attempts -= 1
                # The last drafter may have committed one more round meanwhile.
                if problem.code not in (Code.STALE_BASE, Code.CONFLICT) or not attempts:
                    raise

    async def poll(self, start: int) -> Output:
        output = await self._poll_and_check(start)
        if output is None and self._first_index == 0:
            self._first_index = 1
            output = await self._poll_and_check(start)
        if output is None:
            raise Problem(Code.UNUSABLE, "the verifier's output is not what its commit log holds")
        if output.final and output.finish != Action.FINISH:
            raise Problem(Code.UNUSABLE, "the verifier ended the session with an error")
        return output

    async def _poll_and_check(self, start: int) -> Output | None:
        """Polls, and returns None if the log shows that `_first_index` is not the verifier's."""
        try:
            output = await super().poll(start + self._first_index)
        except Problem as problem:
            if problem.code != Code.MALFORMED:
                raise
            return None
        await self._log.catch_up()
        logged = tuple(self._log.tokens[start:])
        if not output.final:
            logged = logged[: len(output.tokens)]
        # A verifier that keeps no log at all cannot be checked, nor recovered from.
        if self._log.round and output.tokens != logged:
            return None
        return replace(output, start=start)

    async def inspect(self) -> None:
        return None

    async def go_without_drafter(self, state: SessionState, count: int) -> SessionState:
        await asyncio.sleep(TICK_S)
        self._without_drafter_s += TICK_S
        if self._without_drafter_s >= NO_DRAFTER_LIMIT_S:
            raise Problem(Code.UNAVAILABLE, "the verifier needs a drafter, and there is none")
        return state

    async def close(self, finish: Action) -> bool:
        return False

    async def release(self) -> bool:
        return False
