"""The calls that wait for an encoder's worker, and who is to blame when that worker dies."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from sdcpd.api_errors import ApiError
from sdcpd.processes.encoder_wire import SLICE_TOKENS

# A call that was in this many workers as they died is taken to be the cause.
MAX_DEATHS = 3
# For one slice, with the other requests' slices before it and any restarts.
REPLY_WAIT_S = 1800
# A call of this many tokens goes to the worker without any other.
ALONE = SLICE_TOKENS + 1


class _MayRefuse(Protocol):
    @property
    def refusal(self) -> ApiError | None: ...


Call = TypeVar("Call")
Reply = TypeVar("Reply", bound=_MayRefuse)


@dataclass
class _Waiting(Generic[Call, Reply]):
    call: Call
    num_tokens: int
    reply: asyncio.Future[Reply]
    num_deaths: int = 0


class CallQueue(Generic[Call, Reply]):
    """Holds calls in the order of their arrival. A request has one at a time, so all take turns."""

    def __init__(self) -> None:
        self._waiting: deque[_Waiting[Call, Reply]] = deque()
        self._taken: list[_Waiting[Call, Reply]] = []
        self._has_calls = asyncio.Event()
        self._problem: str | None = None

    async def call(self, call: Call, num_tokens: int = ALONE, is_urgent: bool = False) -> Reply:
        """Queues a call, and waits for the worker's reply. Raises ApiError.

        `num_tokens` may be a guess. An urgent call, which must be quick, goes before all others.
        Cancelling withdraws a call that has not been taken.
        """
        if self._problem:
            raise ApiError(self._problem, status=503)
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        waiting = _Waiting(call, num_tokens, future)
        (self._waiting.appendleft if is_urgent else self._waiting.append)(waiting)
        self._has_calls.set()
        try:
            async with asyncio.timeout(REPLY_WAIT_S):
                reply = await waiting.reply
        except TimeoutError:
            message = f"The model did not answer within {REPLY_WAIT_S} s."
            raise ApiError(message, status=503) from None
        finally:
            if waiting.reply.cancelled():
                self._waiting = deque(each for each in self._waiting if each is not waiting)
        if reply.refusal:
            raise reply.refusal
        return reply

    async def wait(self) -> None:
        while not self._waiting:
            self._has_calls.clear()
            await self._has_calls.wait()

    def take(self) -> list[Call]:
        """Takes the next calls: as many as share a pass, but alone one that has seen a death."""
        self._taken = []
        num_tokens = 0
        while self._waiting:
            following = self._waiting[0]
            num_tokens += ALONE if following.num_deaths else following.num_tokens
            if self._taken and num_tokens > SLICE_TOKENS:
                break
            self._taken.append(self._waiting.popleft())
        return [each.call for each in self._taken]

    def deliver(self, replies: list[Reply]) -> None:
        for each, reply in zip(self._taken, replies, strict=True):
            if not each.reply.done():
                each.reply.set_result(reply)
        self._taken = []

    def worker_died(self, reason: str, is_conclusive: bool) -> bool:
        """Queues the taken calls again, or fails one. Returns whether there were any.

        A death `is_conclusive` if it can only have come from what the worker was given.
        """
        taken, self._taken = self._taken, []
        for each in taken:
            if each.reply.done():
                continue
            each.num_deaths += 1
            if each.num_deaths >= MAX_DEATHS or (is_conclusive and len(taken) == 1):
                message = f"This request's input made the model's worker fail: {reason}."
                each.reply.set_exception(ApiError(message, code="encoding_limit"))
            else:
                self._waiting.append(each)
        return bool(taken)

    def put_back(self) -> None:
        """Queues the taken calls again, after a worker has ended through no fault of theirs."""
        self._waiting.extend(each for each in self._taken if not each.reply.done())
        self._taken = []

    def set_problem(self, problem: str | None) -> None:
        """Fails every call with `problem`, those to come too, until it is set to None."""
        self._problem = problem
        if problem is None:
            return
        self.put_back()
        while self._waiting:
            if not (reply := self._waiting.popleft().reply).done():
                reply.set_exception(ApiError(problem, status=503))
