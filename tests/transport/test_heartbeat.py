import asyncio

from sdcpd.clock import now
from sdcpd.transport.heartbeat import TICK_S, ticks
from tests.support.virtual_time import virtually


async def times_of_ticks(start_s, busy_s=0.0):
    await asyncio.sleep(start_s)
    times = []
    async for _ in ticks():
        times.append(round(now(), 6))
        if len(times) == 20:
            break
        await asyncio.sleep(busy_s)
    return times


@virtually
async def test_timers_wake_together_whenever_they_were_started():
    first, *others = await asyncio.gather(*map(times_of_ticks, (0, 0.07, 0.2)))
    assert others == [first, first]


@virtually
async def test_a_late_timer_never_counts_more_time_than_has_passed():
    for busy_s in (0.1, 0.3, 0.49, 0.8):
        times = await times_of_ticks(0.13, busy_s)
        assert times[-1] - times[0] >= 19 * TICK_S
