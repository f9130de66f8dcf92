"""Saving and loading between the real roles, with toy models that count what they compute."""

import asyncio
import contextlib
import os

import pytest

from sdcpd.prefix_cache.memory_tier import MemoryTier
from sdcpd.prefix_cache.server.disk_tier import DiskTier
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.prefix_cache.server.routes import PrefixCacheServer
from sdcpd.protocol.problems import Code, Problem
from sdcpd.transport.identity import Role
from tests.conformance.actors import Actor, HandSession
from tests.support.cluster import Cluster, job, until
from tests.support.toy_model import ToyModel, decode_plainly
from tests.support.virtual_time import virtually

CHAT = decode_plainly([7], 300)


@contextlib.asynccontextmanager
async def caching(folder, memory=1 << 26, is_shared=True):
    tiers = MemoryTier(memory, is_shared), DiskTier(folder, 1 << 26)
    kv = PrefixCacheServer(PrefixIndex(*tiers, 3600))
    with contextlib.closing(kv):
        async with Cluster(kv=kv) as cluster:
            yield cluster


async def cached(cluster, prompt, **options):
    assert await cluster.generate(job(20, prompt=prompt, **options)) == decode_plainly(prompt, 20)
    await asyncio.sleep(2)
    return cluster.last_output.x_counts.cached


@virtually
async def test_a_prefix_is_reused_to_its_last_matching_token_within_its_scope(tmp_path):
    async with caching(tmp_path) as cluster:
        await cluster.joined(cluster.start_verifier(ToyModel(num_sequences=1)))
        edited = [*CHAT[:213], (CHAT[213] + 1) % 16, *CHAT[214:]]
        assert await cached(cluster, CHAT) == 0
        for prompt, expected in ((edited, 213), (CHAT, 299), ([*CHAT, 15, 15], 300)):
            assert await cached(cluster, CHAT, scope=os.urandom(16)) == 0
            assert await cached(cluster, prompt) == expected
        before = cluster.store.prefix_cache.index.stats()
        assert await cached(cluster, CHAT[::-1], scope=None) == 0
        assert cluster.store.prefix_cache.index.stats() == before


@pytest.mark.parametrize("room", [{"num_sequences": 1}, {"capacity": 330}])
@virtually
async def test_a_prompt_is_saved_although_the_next_follows_at_once(tmp_path, room):
    async with caching(tmp_path) as cluster:
        await cluster.joined(cluster.start_verifier(ToyModel(**room), pass_s=1))
        for prompt in (CHAT, CHAT[::-1]):
            await cluster.generate(job(2, prompt=prompt))
        assert await cached(cluster, CHAT) == 299


@virtually
async def test_after_a_restart_both_models_load_from_disk_even_without_shared_memory(tmp_path):
    for memory in (1 << 26, 0):
        async with caching(tmp_path, memory) as cluster:
            verifier, drafter = cluster.start_verifier(), cluster.start_drafter()
            await cluster.joined(verifier, drafter)
            await cached(cluster, CHAT)
    assert cluster.exchanges("sessions")[0].sent["prompt_kv"]
    for worker in (verifier, drafter):
        assert worker.model.passes[0][0].start >= 299


@virtually
async def test_a_failover_and_a_switch_of_drafter_do_not_start_from_nothing(tmp_path):
    async with caching(tmp_path) as cluster:
        verifiers = [cluster.start_verifier(pass_s=0.3) for _ in range(2)]
        drafters = [cluster.start_drafter(step_s=step_s) for step_s in (0.02, 0.03)]
        await cluster.joined(*verifiers, *drafters)
        received = []
        answer = asyncio.create_task(cluster.generate(job(600, prompt=CHAT), received))
        await until(lambda: len(received) > 400, 100)
        verifiers[0].kill()
        drafters[0].kill()
        assert await answer == decode_plainly(CHAT, 600)
        assert cluster.exchanges("sessions", verifiers[1])[0].sent["resume"]["target_kv"]
        assert any("draft_kv" in exchange.sent for exchange in cluster.exchanges("proposals"))
        for successor in (verifiers[1], drafters[1]):
            first = next(chunk for (chunk,) in successor.model.passes if any(chunk.tokens))
            assert first.start >= 64


@virtually
async def test_a_damaged_or_swapped_block_is_a_miss_and_is_saved_again(tmp_path):
    async def restarted():
        async with caching(tmp_path) as cluster:
            await cluster.joined(cluster.start_verifier())
            return await cached(cluster, CHAT)

    await restarted()
    files = [path for path in tmp_path.glob("blocks/*") if path.stat().st_size == 8 * 17]
    contents = [path.read_bytes() for path in files]
    for path, other in zip(files, contents[1:] + contents[:1], strict=True):
        path.write_bytes(other)
    assert [await restarted(), await restarted()] == [0, 299]


@virtually
async def test_kv_of_another_model_or_role_is_out_of_reach(tmp_path):
    async with caching(tmp_path) as cluster:
        verifier, drafter = cluster.start_verifier(), cluster.start_drafter()
        await cluster.joined(verifier, drafter)
        await cached(cluster, CHAT)
        await cached(cluster, [*CHAT, 1, 2, 3])
        drafts = next(
            e.sent["draft_kv"] for e in cluster.exchanges("proposals") if "draft_kv" in e.sent
        )
        fresh = cluster.start_verifier()
        await HandSession(cluster, fresh, prompt=CHAT).open(prompt_kv=drafts)
        assert fresh.model.num_rows_computed == len(CHAT)

        targets = (
            cluster.exchanges("sessions")[1].sent["prompt_kv"].replace("mlc://local", "cache/kv")
        )
        for role, status in ((Role.VERIFIER, 200), (Role.DRAFTER, 404)):
            assert (await Actor(cluster, role).send(cluster.node, "GET", targets)).status == status


@virtually
async def test_saving_searches_once_and_goes_on_after_a_passing_error(tmp_path, monkeypatch):
    async with caching(tmp_path) as cluster:
        index = cluster.store.prefix_cache.index
        add, failures = index.add, [Problem(Code.STORAGE_FAILED, "the disk is full")]

        def add_or_fail(*arguments):
            if failures:
                raise failures.pop()
            add(*arguments)

        monkeypatch.setattr(index, "add", add_or_fail)
        await cluster.joined(cluster.start_verifier(pass_s=0.3))
        await cluster.generate(job(200, prompt=CHAT))
        await asyncio.sleep(2)
        assert not failures and index.stats()["memory"]["blocks"] == 32
        assert len(cluster.exchanges("search")) == 1


@virtually
async def test_saved_kv_is_loaded_when_room_appears_and_after_a_preemption(tmp_path):
    async with caching(tmp_path) as cluster:
        verifier = cluster.start_verifier(ToyModel(capacity=450), pass_s=0.01)
        await cluster.joined(verifier)
        await cached(cluster, CHAT)
        # The first of these leaves no room for the second, which has to wait for it.
        other = asyncio.create_task(cluster.generate(job(100, prompt=CHAT[::-1])))
        await asyncio.sleep(0.3)
        assert await cached(cluster, CHAT) == 299
        await other

        # Now both fit at first, and the earlier one then grows into the later one's room.
        before = verifier.model.num_rows_computed
        jobs = [job(400, prompt=[9] * 40), job(140, prompt=CHAT)]
        _, output = await asyncio.gather(*map(cluster.generate, jobs))
        assert output == decode_plainly(CHAT, 140)
        assert verifier.model.num_rows_computed - before < 440 + 140 + 100


@virtually
async def test_a_block_that_ends_beyond_a_smaller_context_is_left_out(tmp_path):
    for capacity, prompt, expected in ((4096, CHAT, 0), (238, CHAT[:236], 224)):
        async with caching(tmp_path) as cluster:
            await cluster.joined(cluster.start_verifier(ToyModel(capacity=capacity)))
            assert await cluster.generate(job(2, prompt=prompt)) == decode_plainly(prompt, 2)
            await asyncio.sleep(2)
            assert cluster.last_output.x_counts.cached == expected
