import asyncio
import contextlib

from sdcpd.serve.hosting.spare_preparer import IDLE_PERIOD_S, SparePreparer
from tests.support.virtual_time import virtually

A, B = "a", "b"


@virtually
async def test_one_spare_vocabulary_is_open_at_a_time_and_none_for_long():
    opened = []
    live = []

    @contextlib.asynccontextmanager
    async def open_preparer(entry):
        await asyncio.sleep(1)
        opened.append(entry)
        live.append(entry)
        try:
            yield entry
        finally:
            live.remove(entry)

    async def count_tokens(entry, seconds):
        async with spare.use(entry) as preparer:
            await asyncio.sleep(seconds)
            assert live == [preparer] == [entry]

    spare = SparePreparer(open_preparer)
    running = asyncio.create_task(spare.run())
    await asyncio.gather(count_tokens(A, 0), count_tokens(A, 5 * IDLE_PERIOD_S), count_tokens(B, 0))
    assert opened == [A, B] and live == [B]
    await asyncio.sleep(2 * IDLE_PERIOD_S + 1)
    assert not live
    running.cancel()
