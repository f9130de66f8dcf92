"""First tokens beside a slow disk, on virtual time, in which only a wait takes any."""

import asyncio
import random

import pytest

from sdcpd.clock import now
from sdcpd.engine.rollback.recurrent import RecurrentModel
from sdcpd.prefix_cache.client.patience import MIN_SLACK_S
from sdcpd.prefix_cache.server import disk_tier
from sdcpd.prefix_cache.server.disk_files import DiskFiles
from sdcpd.prefix_cache.server.disk_tier import DiskTier
from tests.prefix_cache.test_client import CHAT, cached, caching
from tests.support.cluster import BLOCK_TOKENS, job
from tests.support.toy_model import ToyHybrid, ToyModel, decode_plainly
from tests.support.virtual_time import virtually

ROW_S = 0.001
COMPUTING_S = len(CHAT) * ROW_S
MODELS = {
    "attention": lambda: ToyModel(num_sequences=1),
    "hybrid": lambda: RecurrentModel(ToyHybrid(3, num_sequences=1), 8),
}


def slow_down(monkeypatch, function, seconds):
    """Makes each call of the function take so long, and holds up the thread that it is given to."""
    loop = asyncio.get_running_loop()
    run_at_once, busy_until = loop.run_in_executor, {}

    def run_in_executor(threads, work, *arguments):
        is_slow = getattr(getattr(work, "func", work), "__func__", None) is function
        start = max(now(), busy_until.get(threads, 0))
        end = busy_until[threads] = start + seconds * is_slow

        async def run():
            await asyncio.sleep(end - now())
            return await run_at_once(threads, work, *arguments)

        return loop.create_task(run())

    monkeypatch.setattr(loop, "run_in_executor", run_in_executor)


async def start_verifier(cluster, kind):
    def pass_s(chunks):
        return ROW_S * sum(len(chunk.tokens) for chunk in chunks)

    await cluster.joined(cluster.start_verifier(MODELS[kind](), pass_s=pass_s))


async def first_token(cluster, prompt):
    """Returns the seconds that it took, and how many tokens of the prompt were cached."""
    started = now()
    assert await cluster.generate(job(1, prompt=prompt)) == decode_plainly(prompt, 1)
    return now() - started, cluster.last_output.x_counts.cached


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("memory", [1 << 26, 0])
@virtually
async def test_slow_writes_delay_no_first_token_and_lose_no_block(
    tmp_path, monkeypatch, kind, memory
):
    monkeypatch.setattr(disk_tier, "MAX_QUEUED_BYTES", 500)
    async with caching(tmp_path, memory) as cluster:
        slow_down(monkeypatch, DiskTier.perform, 2)
        await start_verifier(cluster, kind)
        for prompt in (CHAT, CHAT[::-1], CHAT[1:]):  # Each overwrites the unsaved one before it.
            seconds, _ = await first_token(cluster, prompt)
            assert seconds < 1.2 * COMPUTING_S
        await first_token(cluster, CHAT[::-1])
        await asyncio.sleep(1)
        await first_token(cluster, CHAT)
        if memory:
            seconds, num_cached = await first_token(cluster, [*CHAT[::-1], 1, 2])
            assert num_cached > 280 and seconds < 0.3 * COMPUTING_S
            await first_token(cluster, CHAT)
        await asyncio.sleep(200)
    async with caching(tmp_path) as cluster:
        await start_verifier(cluster, kind)
        assert await cached(cluster, [*CHAT, 1, 2]) > 280


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("memory", [1 << 26, 0])
@pytest.mark.parametrize("read_s", [0.2 * BLOCK_TOKENS * ROW_S, 4 * BLOCK_TOKENS * ROW_S, 60])
@virtually
async def test_a_read_is_waited_for_only_while_that_beats_computing(
    tmp_path, monkeypatch, kind, memory, read_s
):
    async with caching(tmp_path) as cluster:
        await start_verifier(cluster, kind)
        await first_token(cluster, CHAT)
        await asyncio.sleep(1)
    async with caching(tmp_path, memory) as cluster:
        slow_down(monkeypatch, DiskFiles.read, read_s)
        await start_verifier(cluster, kind)
        seconds, num_cached = await first_token(cluster, [*CHAT, 1, 2])
        if read_s < BLOCK_TOKENS * ROW_S:
            assert num_cached > 280 and seconds < 0.6 * COMPUTING_S
        else:
            assert num_cached < 150 and seconds < 1.5 * COMPUTING_S + MIN_SLACK_S
        if read_s == 60:  # The disk has still not answered, so nobody else waits for it.
            await first_token(cluster, CHAT[::-1])
            seconds, _ = await first_token(cluster, [*CHAT, 1, 2])
            assert seconds < 1.2 * COMPUTING_S


@virtually
async def test_waiting_for_another_sessions_passes_is_not_held_against_the_disk(
    tmp_path, monkeypatch
):
    async def start(cluster):
        def pass_s(chunks):
            return 10 * ROW_S * sum(len(chunk.tokens) for chunk in chunks)

        model = ToyModel(num_sequences=2, capacity=4096)
        await cluster.joined(cluster.start_verifier(model, pass_s=pass_s))

    dice = random.Random(0)
    chat, other = ([dice.randrange(1, 15) for _ in range(length)] for length in (300, 900))
    async with caching(tmp_path) as cluster:
        await start(cluster)
        await cluster.generate(job(1, prompt=chat))
        await asyncio.sleep(5)
    async with caching(tmp_path) as cluster:
        slow_down(monkeypatch, DiskFiles.read, 0.004)
        await start(cluster)
        prefill = asyncio.create_task(cluster.generate(job(1, prompt=other)))
        await asyncio.sleep(0.5)
        with cluster.router.start(job(1, prompt=[*chat, 1, 2])) as generation:
            *_, last = [output async for output in generation.outputs()]
        await prefill
    assert last.x_counts.cached == len(chat)
