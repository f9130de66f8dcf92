import asyncio

import cbor2

from sdcpd.protocol.messages import Sampling
from sdcpd.protocol.records import read_records
from tests.conformance.actors import HandSession, is_pending, one_hot_rows
from tests.support.cluster import PROMPT, Cluster, job, until
from tests.support.toy_model import decode_plainly
from tests.support.virtual_time import virtually

HOT = {"temperature_milli": 50_000}


async def test_6_6_a_policy_governs_from_its_round_and_changes_nothing_else(new_session):
    session = await new_session(rule=2, sampling=HOT).start()

    async def next_round_is_greedy():
        tokens = session.right(8)
        return (await session.propose(tokens, one_hot_rows(tokens)))["accepted"] == 8

    assert not await next_round_is_greedy()
    assert (await session.set_policy(1, temperature_milli=0)).problem == 409
    state = await session.set_policy(3, temperature_milli=0)
    assert state["digest"] == session.digest
    assert [await next_round_is_greedy() for _ in range(3)] == [False, True, True]
    assert (await session.set_policy(3, temperature_milli=0)).status == 200  # a late retry
    assert (await session.poll(0))["tokens"] == session.output


@virtually
async def test_6_6_an_update_reaches_the_working_drafter_and_later_assignments():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_s=0.05)
        first, second = cluster.start_drafter(), cluster.start_drafter()
        await cluster.joined(verifier, first, second)
        received = []
        answer = asyncio.create_task(cluster.generate(job(300, Sampling(seed=1, **HOT)), received))
        await until(lambda: received)
        await cluster.generation.change_sampling(Sampling(temperature_milli=0))
        await asyncio.sleep(0.5)
        first.kill()
        settled = len(received)
        await answer
        assert received[settled:] == decode_plainly([*PROMPT, *received[:settled]], 300 - settled)
        profile = {"temperature_milli": 0, "seed": 1}
        verdicts = [e.answer for e in cluster.exchanges("proposals") if e.caller == first.uri]
        assert profile in [verdict.get("x_sampling") for verdict in verdicts]
        assert cluster.exchanges("assignments", second)[0].sent["sampling"] == profile


async def test_6_7_output_waits_for_tokens_and_keeps_their_indices(new_session):
    session = await new_session(max_new=6).start()
    waiting = asyncio.create_task(session.poll(0))
    assert await is_pending(waiting)
    await session.propose(session.right(2))
    first = await waiting
    assert (first["epoch"], first["from"], first["final"]) == (1, 0, False)
    assert (await session.poll(4)).problem == 400
    assert (await session.poll("x")).problem == 400
    await session.propose(session.right(2))
    for start in range(7):
        output = await session.poll(start)
        assert (output["from"], output["tokens"]) == (start, session.output[start:])
        assert (output["final"], output["finish"]) == (True, 4)


@virtually
async def test_6_7_a_poll_ends_empty_in_time_and_an_unread_session_is_closed():
    async with Cluster() as cluster:
        session = await HandSession(cluster, cluster.start_verifier()).start()
        async with asyncio.timeout(16):
            output = await session.poll(0)
        assert (output["tokens"], output["final"]) == ([], False)
        await asyncio.sleep(50)
        assert (await session.propose([1])).problem == (410, "sdcp-session-closed")
        await asyncio.sleep(61)
        assert (await session.poll(0)).problem == 404


async def test_6_8_an_append_is_conditional_and_fails_behind_a_fence(new_session):
    session = new_session()

    async def append(index, **record):
        path = f"cache/logs/{session.log}?index={index}"
        return await session.router.send(session.cluster.node, "PUT", path, cbor2.dumps(record))

    assert (await append(0, epoch=1, round=1)).status == 204
    assert (await append(0, epoch=1, round=1)).status == 204  # a repeat of the same
    assert (await append(0, epoch=1, round=2)).problem == 409
    assert (await append(2, epoch=1, round=2)).problem == 409
    await session.fence()
    for index in (1, 2):
        assert (await append(index, epoch=1, round=2)).problem == (409, "sdcp-stale-epoch")
    assert (await append(2, epoch=2, round=2)).status == 204
    assert await session.records() == [
        {"epoch": 1, "round": 1},
        {"epoch": 2},
        {"epoch": 2, "round": 2},
    ]


def test_6_8_a_reader_skips_what_was_written_behind_a_fence():
    stored = [{"epoch": 1, "round": 1}, {"epoch": 2}, {"epoch": 1, "round": 2}]
    assert [record.round for record in read_records(map(cbor2.dumps, stored))] == [1, None]
