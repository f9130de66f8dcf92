"""Status reports, and the tick by which instances measure one another's silence."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

from sdcpd.clock import now
from sdcpd.protocol.messages import Status
from sdcpd.protocol.problems import Problem, to_base64url
from sdcpd.transport.exchange import Peer

TICK_S = 0.5
REPORT_PERIOD_S = 3 * TICK_S
STATUS_TTL_MS = round(3 * REPORT_PERIOD_S * 1000)

log = logging.getLogger(__name__)


async def _next_beat(period_s: float) -> None:
    """Sleeps about a period, to a multiple of it on the clock that all our processes share.

    Waking with cold caches is most of what an idle daemon costs, so its timers wake together.
    """
    time_s = now()
    await asyncio.sleep((round(time_s / period_s) + 1) * period_s - time_s)


async def ticks() -> AsyncIterator[float]:
    """Yields TICK_S again and again, however long each sleep really took.

    Time that is counted this way stands still while the process is frozen, so a laptop that wakes
    does not find every status, lease and session expired.
    """
    while True:
        await _next_beat(TICK_S)
        yield TICK_S


async def report_status(router: Peer, status: Callable[[], Status]) -> None:
    """Sends the router our status for ever, and warns of a refusal unless it is a repeat."""
    last_complaint = ""
    while True:
        report = status()
        path = f"instances/{to_base64url(report.instance.encode())}/status"
        try:
            await router.call("PUT", path, report, attempts=2, timeout_s=REPORT_PERIOD_S)
            last_complaint = ""
        except Problem as problem:
            if str(problem) != last_complaint:
                log.warning("The router did not take our status: %s", problem)
            last_complaint = str(problem)
        await _next_beat(REPORT_PERIOD_S)
