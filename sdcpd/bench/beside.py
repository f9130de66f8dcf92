"""Times servers with and without another program at work beside them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

from sdcpd.bench.estimate import Estimate, divide, estimate
from sdcpd.bench.figures import Figures
from sdcpd.bench.measure import (
    Sample,
    Server,
    Workload,
    decode_rate,
    measure,
    warm_up,
    with_its_model,
)
from sdcpd.bench.prompts import Prompt
from sdcpd.bench.report import decode_ratio
from sdcpd.bench.turns import in_turn, paced
from sdcpd.errors import UserError

SHARE_LEFT = "share of the speed that is left"
# An untimed answer after the load has come or gone, in which the daemon's team of threads shrinks
# or grows back. Answers are short here, and the figures are of a load that lasts.
SETTLING = Prompt("settling", "Tell a long story about a lighthouse.")
SETTLING_TOKENS = 48


@dataclass(frozen=True)
class Contender:
    """A server and its samples, of which each list has one for each step."""

    server: Server
    is_timed_idle: bool = True
    # A server that is not ours may remember an answer whatever the request says.
    may_remember: bool = False
    idle: list[Sample] = field(default_factory=list)
    busy: list[Sample] = field(default_factory=list)

    @property
    def share_left(self) -> Estimate:
        return decode_ratio(self.busy, self.idle)


async def as_contenders(peers: Sequence[Server]) -> list[Contender]:
    return [Contender(await with_its_model(peer), may_remember=True) for peer in peers]


async def take_turns(
    contenders: Sequence[Contender],
    other_program: Callable[[], AbstractAsyncContextManager[None]],
    workload: Workload,
) -> None:
    """Fills the contenders' samples. The first is our daemon as it comes.

    One that may remember gets another prompt when it is idle.
    """
    prompts, spare_prompts = workload.sent, workload.prompts[::-1]
    if any(contender.may_remember for contender in contenders):
        prompts = prompts[: len(workload.prompts) // 2]
    if not prompts:
        raise UserError("A named server needs two prompts for each step; give more prompts.")
    fields = workload.fields
    for contender in contenders:
        await warm_up(contender.server)
    was_busy = False
    for index, prompt in paced(prompts, workload.limit_s):
        for is_busy in in_turn((False, True), index):
            async with other_program() if is_busy else nullcontext():
                if is_busy != was_busy:
                    await measure(contenders[0].server, SETTLING, {"max_tokens": SETTLING_TOKENS})
                was_busy = is_busy
                # The order moves on at every other step, so each comes first in both states.
                for contender in in_turn(contenders, index // 2):
                    if is_busy:
                        contender.busy.append(await measure(contender.server, prompt, fields))
                    elif contender.is_timed_idle:
                        own = spare_prompts[index] if contender.may_remember else prompt
                        contender.idle.append(await measure(contender.server, own, fields))
    if not all(decode_rate(contender.busy) for contender in contenders):
        raise UserError("The answers were too short to time; give other prompts.")


def shares_left(own: Contender, peers: Sequence[Contender], what: str) -> Figures:
    """Reports what each kept of its speed while `what`, such as "disk", was busy."""
    figures: Figures = {}
    for contender in (own, *peers):
        whose = "" if contender is own else f"{contender.server.name}: "
        figures[f"{whose}tokens a second, {what} idle"] = decode_rate(contender.idle)
        figures[f"{whose}tokens a second, {what} busy"] = decode_rate(contender.busy)
        figures[whose + SHARE_LEFT] = contender.share_left
    for peer in peers:
        figures[f"our share over that of {peer.server.name}"] = _ratio_of_shares(own, peer)
    return figures


def _ratio_of_shares(own: Contender, peer: Contender) -> Estimate:
    def share(contender: Contender, steps: Sequence[int]) -> float | None:
        busy, idle = ([each[step] for step in steps] for each in (contender.busy, contender.idle))
        return divide(decode_rate(busy), decode_rate(idle))

    return estimate(range(len(own.busy)), lambda some: divide(share(own, some), share(peer, some)))
