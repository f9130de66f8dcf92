"""Recurrent models in the real roles, with toy models and checkpoints of several pieces."""

import asyncio
import random

import pytest

from sdcpd.engine.rollback.checkpoints import NEAR_TOKENS, PERIOD_TOKENS, plan_checkpoint
from sdcpd.engine.rollback.recurrent import RecurrentModel
from sdcpd.prefix_cache.blocks import LAST_PIECE
from sdcpd.prefix_cache.client import checkpoint_client
from tests.prefix_cache.test_client import cached, caching
from tests.support.cluster import job
from tests.support.toy_model import STOP, ToyHybrid, decode_plainly
from tests.support.virtual_time import virtually


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoint_client, "MAX_BLOCK_BYTES", 128)


def hybrid(num_snapshots=3, **options):
    return RecurrentModel(ToyHybrid(num_snapshots, **options), max_checkpoints=5)


def message(seed, length):
    return [*random.Random(seed).choices(range(1, 16), k=length - 1), STOP]


SYSTEM = message(0, 100)
CHAT = [*SYSTEM, *message(1, 64), *message(2, 50), *message(3, 40), 5, 6]


@virtually
async def test_after_a_restart_a_prompt_starts_from_its_last_whole_checkpoint(tmp_path):
    async with caching(tmp_path) as cluster:
        await cluster.joined(cluster.start_verifier(hybrid()))
        assert await cached(cluster, CHAT) == 0
    answered = [*CHAT, *decode_plainly(CHAT, 20), 9]
    for prompt, expected in (
        ([*CHAT[:99], 1, 1], 0),
        ([*CHAT[:190], 1], 100),
        ([*CHAT[:240], 1], 214),
        (CHAT, 252),
        (answered, len(answered) - 2),
    ):
        async with caching(tmp_path) as cluster:
            await cluster.joined(cluster.start_verifier(hybrid()))
            assert await cached(cluster, prompt) == expected

    async with caching(tmp_path) as cluster:
        index = cluster.store.prefix_cache.index
        for name, entry in list(index.tree.entries.items()):
            if entry.block.tokens[-1] == LAST_PIECE:
                index.discard(name)
        await cluster.joined(cluster.start_verifier(hybrid()))
        assert await cached(cluster, CHAT) == 0


@pytest.mark.parametrize("seed", range(12))
@virtually
async def test_crowded_sessions_with_a_hybrid_drafter_and_a_failover_keep_the_text(tmp_path, seed):
    chance = random.Random(seed)
    room = {"capacity": chance.choice([400, 700, 4096]), "num_sequences": chance.choice([2, 4])}
    num_snapshots = chance.choice([0, 1, 3, 7])

    async def ask():
        await asyncio.sleep(chance.random() * 0.3)
        prompt = CHAT[: chance.choice([100, 130, 214, 256])] + message(chance.randrange(3), 30)
        assert await cluster.generate(job(60, prompt=prompt)) == decode_plainly(prompt, 60)

    async def replace_the_verifier():
        await asyncio.sleep(0.15)
        first.kill()
        verifiers.append(cluster.start_verifier(hybrid(num_snapshots, **room)))

    async with caching(tmp_path) as cluster:
        first = cluster.start_verifier(hybrid(num_snapshots, **room))
        verifiers = [first]
        drafter = cluster.start_drafter(hybrid(0, noise=0.7, **room))
        await cluster.joined(first, drafter)
        await asyncio.gather(replace_the_verifier(), *(ask() for _ in range(8)))
    chunks = [
        chunk for each in verifiers for chunks in each.model._model.passes for chunk in chunks
    ]
    assert any(chunk.num_logits > 1 for chunk in chunks) and drafter.model._model.passes


@virtually
async def test_with_snapshots_no_accepted_token_is_computed_twice(tmp_path):
    async with caching(tmp_path) as cluster:
        verifier = cluster.start_verifier(hybrid(16))
        await cluster.joined(verifier, cluster.start_drafter(hybrid(0, noise=0.7)))
        prompts = [message(seed, 40) for seed in range(4)]
        await asyncio.gather(*(cluster.generate(job(80, prompt=prompt)) for prompt in prompts))
    passes = verifier.model._model.passes
    assert any(len(chunks) > 1 and len(chunks[0].tokens) > 1 for chunks in passes)
    assert all(c.num_logits == len(c.tokens) for chunks in passes for c in chunks if c.start >= 40)


@virtually
async def test_agents_that_start_together_compute_their_common_start_once(tmp_path):
    common = message(0, 300)[:-1]  # no message ends where they part
    async with caching(tmp_path) as cluster:
        verifier = cluster.start_verifier(hybrid(), pass_s=0.1)
        await cluster.joined(verifier)
        prompts = [[*common, number, *message(number, 40)] for number in range(1, 5)]
        texts = await asyncio.gather(*(cluster.generate(job(5, prompt=each)) for each in prompts))
    assert texts == [decode_plainly(prompt, 5) for prompt in prompts]
    assert verifier.model._model.num_rows_computed < 300 + 4 * (46 + NEAR_TOKENS)


def test_every_wanted_position_gets_a_checkpoint_near_before_it_whatever_the_chunks():
    chance = random.Random(0)
    for _ in range(200):
        wanted = set(chance.sample(range(4500), 3))
        start, kept = 0, []
        while start < 4600:
            takes_one, due = plan_checkpoint(start, wanted, kept)
            kept += [start] * takes_one
            start = min(due, start + chance.choice([1, 5, 32, 128]))
        wanted |= {PERIOD_TOKENS, 2 * PERIOD_TOKENS}
        assert len(kept) <= len(wanted)
        assert all(any(0 <= at - each <= NEAR_TOKENS for each in (0, *kept)) for at in wanted)
