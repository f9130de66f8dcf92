"""A drafter may ask for its answer before the round's record is in the log. Nobody else gets it."""

import asyncio

import pytest

from sdcpd.verifier.session import Session
from tests.conformance.actors import is_pending

STALE_EPOCH = (409, "sdcp-stale-epoch")


@pytest.fixture
def may_write(cluster, session, monkeypatch):
    """Holds up every use of the log until it is set."""
    event, transact = asyncio.Event(), cluster.world.logs.transact

    async def slowly(work):
        await event.wait()
        return await transact(work)

    monkeypatch.setattr(cluster.world.logs, "transact", slowly)
    return event


async def propose_early(session):
    return (await session.propose(session.right(2), x_early=True))["emitted"]


async def decode_early(session):
    request = {"epoch": session.epoch, "round": 1, "count": 3, "round_ms": 1000, "early": True}
    path = f"{session.path}/self-decode"
    state = await session.drafter.send(session.verifier, "POST", path, request)
    session.round, session.output = 1, list(state["x_tokens"])
    assert state.body.items() >= session.position.items()
    return state["x_tokens"]


@pytest.mark.parametrize("first_round", [propose_early, decode_early])
async def test_output_and_the_next_round_still_wait_for_the_record(session, may_write, first_round):
    expected = session.right(3)
    assert await first_round(session) == expected
    output = asyncio.create_task(session.poll(0))
    second_round = asyncio.create_task(session.propose(session.wrong(), x_early=True))
    assert await is_pending(output) and not second_round.done()
    assert (await session.router.send(session.verifier, "GET", session.path))["committed"] == 0
    may_write.set()
    assert (await output)["tokens"][:3] == expected
    assert (await second_round)["committed"] == 4


@pytest.mark.parametrize("first_round", [propose_early, decode_early])
async def test_a_fenced_verifier_releases_nothing_of_what_it_told_its_drafter(session, first_round):
    output = asyncio.create_task(session.poll(0))
    await session.fence()
    session.epoch -= 1
    assert await first_round(session)
    assert (await session.propose(session.right(1), x_early=True)).problem == STALE_EPOCH
    assert (await output).problem == STALE_EPOCH
    assert await session.commits() == []


async def test_an_early_verdict_is_replayed_and_the_last_one_waits(new_session):
    session = await new_session(max_new=5).start()
    proposal = session.proposal(session.right(2), x_early=True)
    assert (await session.send(proposal)).body == (await session.send(proposal)).body
    last = session.proposal(session.right(2), x_early=True)
    await session.fence()
    assert (await session.send(last)).problem == STALE_EPOCH


async def test_a_router_waits_for_the_record_even_if_it_asks_not_to(session, may_write):
    request = {"epoch": session.epoch, "round": 1, "count": 1, "early": True}
    path = f"{session.path}/self-decode"
    state = asyncio.create_task(session.router.send(session.verifier, "POST", path, request))
    assert await is_pending(state)
    may_write.set()
    assert (await state)["committed"] == 1


async def test_a_session_whose_early_round_fails_to_apply_is_given_up(session, monkeypatch):
    def fail(self, record):
        raise RuntimeError("half applied")

    monkeypatch.setattr(Session, "apply", fail)
    await propose_early(session)
    assert (await session.propose(session.wrong())).status == 404
