import asyncio

import numpy as np
import pytest

from sdcpd.protocol.acceptance import accept_matching, cut_at_end
from sdcpd.transport.identity import Role
from tests.conformance.actors import Actor, base64url, is_pending, one_hot_rows
from tests.support.cluster import until
from tests.support.toy_model import WIDTH
from tests.support.vectors import VECTORS

NOT_ASSIGNED = (403, "sdcp-not-assigned")
STALE_EPOCH = (409, "sdcp-stale-epoch")
STALE_BASE = (409, "sdcp-stale-base")
BAD_PROPOSAL = (422, "sdcp-bad-proposal")


async def test_6_3_step_1_only_the_drafter_assigned_last_may_propose(cluster, session):
    first, second = session.drafter, Actor(cluster, Role.DRAFTER)
    in_firsts_name = session.proposal([1])
    session.drafter = second
    assert (await session.propose([1])).problem == NOT_ASSIGNED
    assert (await session.send(in_firsts_name)).problem == NOT_ASSIGNED
    await session.assign()
    assert (await session.propose([1])).status == 200
    session.drafter = first
    assert (await session.propose([1])).problem == NOT_ASSIGNED


async def test_6_3_step_2_any_other_epoch_is_stale(session):
    for epoch in (0, 2):
        assert (await session.propose([1], epoch=epoch)).problem == STALE_EPOCH


async def test_6_3_step_3_a_decided_round_gets_its_verdict_again(session):
    proposal = session.proposal(session.wrong(3, after=1))
    verdict = await session.send(proposal)
    await session.propose(session.right(2))
    assert (await session.send(proposal)).body == verdict.body
    assert (await session.send(proposal | {"tokens": [9], "base": 77})).body == verdict.body
    assert len(await session.commits()) == 2


async def test_6_3_step_3_rivals_for_a_round_in_progress_share_one_verdict(session, verifier):
    verifier.gate.clear()
    same, other = session.proposal(session.right(3)), session.proposal(session.wrong(2))
    requests = [asyncio.create_task(session.send(p)) for p in (same, same, other, same)]
    assert await is_pending(requests[1])
    verifier.gate.set()
    first, *others = await asyncio.gather(*requests)
    assert [answer.body for answer in others] == [first.body] * 3
    assert len(await session.commits()) == 1


async def test_6_3_step_4_a_stale_base_is_answered_with_the_sessions_state(session):
    await session.propose(session.right(2))
    for changes in ({"base": 2}, {"base_digest": bytes(32)}, {"round": 3}, {"round": 0}):
        answer = await session.propose([1], **changes)
        assert answer.problem == STALE_BASE
        state = answer.body["session_state"]
        assert (state["epoch"], state["round"], state["committed"]) == (1, 1, 3)
        assert state["session"] == base64url(session.id)
        assert state["digest"] == base64url(session.digest)


async def test_6_3_the_checks_come_in_order(cluster, session):
    await session.propose(session.right(1))
    faults = {"epoch": 9, "round": 1, "base": 77, "tokens": [WIDTH] * 9}
    stranger = Actor(cluster, Role.DRAFTER)
    proposal = session.proposal([1], drafter=stranger.uri) | faults
    answer = await stranger.send(session.verifier, "POST", "proposals", proposal)
    assert answer.problem == NOT_ASSIGNED
    assert (await session.send(session.proposal([1]) | faults)).problem == STALE_EPOCH
    del faults["epoch"]
    assert (await session.send(session.proposal([1]) | faults))["round"] == 1
    del faults["round"]
    assert (await session.send(session.proposal([1]) | faults)).problem == STALE_BASE
    assert (await session.propose([WIDTH] * 9)).problem == (422, "sdcp-limit")
    assert (await session.propose([WIDTH])).problem == BAD_PROPOSAL


def spoiled(value, column=5):
    rows = one_hot_rows([3, 4])
    rows[1, column] = value
    return rows


@pytest.mark.parametrize(
    "rows",
    [
        None,
        one_hot_rows([3, 5]),
        one_hot_rows([3]),
        one_hot_rows([3, 4, 4]),
        spoiled(np.nan),
        spoiled(np.nan, column=4),
        spoiled(np.inf),
        spoiled(-1e-5),
        spoiled(0.5),
    ],
    ids=["absent", "zero", "few", "many", "nan", "nan drafted", "inf", "negative", "sum"],
)
async def test_6_3_step_5_every_row_is_checked_before_anything_is_drawn(
    new_session, verifier, rows
):
    session = await new_session(rule=2).start()
    assert (await session.propose([3, 4], rows)).problem == BAD_PROPOSAL
    assert verifier.num_draws == 0
    assert await session.commits() == []
    assert (await session.propose([3, 4], one_hot_rows([3, 4])))["round"] == 1


async def test_6_3_step_5_rows_that_cannot_be_fetched_commit_nothing(new_session):
    session = await new_session(rule=2).start()
    reference = await session.drafter.publish_rows(session.id, one_hot_rows([3]))
    answer = await session.propose([3], q_rows=reference + "-gone")
    assert answer.problem == (409, "sdcp-q-unavailable")
    assert await session.commits() == []


async def test_6_3_step_6_sessions_share_a_pass(new_session, verifier):
    sessions = [await new_session(prompt=[n, 2, 3]).start() for n in range(4)]
    verifier.gate.clear()
    rounds = asyncio.gather(*(session.propose(session.right(3)) for session in sessions))
    await until(lambda: verifier.service.status().queue == 4)
    verifier.gate.set()
    assert [verdict["accepted"] for verdict in await rounds] == [3] * 4
    assert max(len(chunks) for chunks in verifier.model.passes) > 1


@pytest.mark.parametrize("accepted", range(4))
async def test_6_3_step_7_a_round_emits_the_accepted_tokens_and_one_more(session, accepted):
    expected = session.right(accepted + 1)
    verdict = await session.propose(session.wrong(4, after=accepted)[:3])
    assert (verdict["accepted"], verdict["emitted"]) == (accepted, expected)
    assert (verdict["committed"], verdict["digest"]) == (accepted + 1, session.digest)
    assert verdict["action"] == 0


@pytest.mark.parametrize("case", VECTORS["truncation"]["cases"])
def test_6_3_step_7_truncation_matches_the_vectors(case):
    decided = accept_matching(case["tokens"], case["argmax"].__getitem__)
    assert list(cut_at_end(decided, case["stop"], case["room"])) == case["emitted"]


@pytest.mark.parametrize("ends_by", ["stop", "max_new"])
async def test_6_3_step_7_output_ends_at_a_stop_token_or_at_max_new(new_session, ends_by):
    tokens = new_session().right(6)
    length = tokens.index(tokens[2]) + 1
    limit = {"stop": [tokens[2]]} if ends_by == "stop" else {"max_new": length}
    session = await new_session(**limit).start()
    last = session.proposal(tokens)
    verdict = await session.send(last)
    assert (verdict["emitted"], verdict["action"]) == (tokens[:length], 4)
    assert (await session.propose([1])).problem == (410, "sdcp-session-closed")
    assert (await session.send(last)).body == verdict.body


async def test_6_3_step_8_nothing_is_revealed_before_the_append(cluster, session, monkeypatch):
    may_write, transact = asyncio.Event(), cluster.world.logs.transact

    async def slowly(work):
        await may_write.wait()
        return await transact(work)

    monkeypatch.setattr(cluster.world.logs, "transact", slowly)
    verdict = asyncio.create_task(session.propose(session.right(2)))
    output = asyncio.create_task(session.poll(0))
    assert await is_pending(verdict) and await is_pending(output)
    may_write.set()
    assert (await verdict)["emitted"] == (await output)["tokens"]
    (commit,) = await session.commits()
    assert commit.items() >= (session.position | {"epoch": 1, "emitted": session.output}).items()


async def test_6_3_step_8_a_fenced_verifier_releases_nothing(session):
    output = asyncio.create_task(session.poll(0))
    proposal = session.proposal(session.right(2))
    await session.fence()
    assert (await session.send(proposal)).problem == STALE_EPOCH
    assert (await output).problem == STALE_EPOCH
    assert (await session.send(proposal)).problem == STALE_EPOCH
    assert await session.commits() == []
