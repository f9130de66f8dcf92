"""Status reports, and the tick by which instances measure one another's silence."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

from sdcpd.protocol.messages import Status
from sdcpd.protocol.problems import Problem, to_base64url
from sdcpd.transport.exchange import Peer

TICK_S = 0.5
STATUS_TTL_MS = 4000
REPORT_PERIOD_S = STATUS_TTL_MS / 1000 / 3

log = logging.getLogger(__name__)


async def ticks() -> AsyncIterator[float]:
    """Yields TICK_S again and again, however long each sleep really took.

    Time that is counted this way stands still while the process is frozen, so a laptop that wakes
    does not find every status, lease and session expired.
    """
    while True:
        await asyncio.sleep(TICK_S)
        yield TICK_S


async def report_status(router: Peer, status: Callable[[], Status]) -> None:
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
        await asyncio.sleep(REPORT_PERIOD_S)
