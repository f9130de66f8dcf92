"""Our roles with peers that know only the spec: no `x_` members and no extra routes."""

import asyncio

import numpy as np
import pytest

from sdcpd.protocol.messages import Sampling
from sdcpd.router.generation import GenerationFailed
from sdcpd.transport.identity import Role
from sdcpd.verifier.session_runner import IDLE_LIMIT_S
from tests.conformance.actors import Actor, HandSession
from tests.conformance.minimal_peers import MinimalDrafter, MinimalRouter, MinimalVerifier, refusal
from tests.support.cluster import GREEDY, PROMPT, Cluster, job, until
from tests.support.toy_model import WIDTH, ToyModel, decode_plainly, logits_after
from tests.support.virtual_time import virtually

SEEDED = Sampling(seed=7)


@pytest.mark.parametrize(("rule", "profile"), [(1, GREEDY), (2, Sampling(top_k=4))])
async def test_a_minimal_drafter_completes_sessions(cluster, verifier, rule, profile):
    drafter = MinimalDrafter(cluster)
    cluster.registry.trusted_drafters.append(drafter.uri)
    await drafter.report()
    await cluster.joined(verifier)
    output = await cluster.generate(job(120, profile))

    assert cluster.exchanges("sessions")[0].sent["contract"]["rule"] == rule
    assert len(output) == 120
    for index, token in enumerate(output):
        likeliest = np.argsort(-logits_after([*PROMPT, *output[:index]]))
        assert token in likeliest[: profile.top_k or 1]
    counts = cluster.last_output.x_counts
    assert 30 < counts.accepted < counts.drafted
    sent = [e.sent for e in cluster.traffic if e.caller == drafter.uri]
    assert not [
        key for message in sent if isinstance(message, dict) for key in message if "x_" in key
    ]
    assert {e.request.path for e in cluster.traffic if e.server == drafter.uri} == {"assignments"}


@virtually
async def test_a_minimal_drafter_starts_at_round_0_and_is_spared_rule_192():
    async with Cluster() as cluster:
        drafter = MinimalDrafter(cluster)
        cluster.registry.trusted_drafters.append(drafter.uri)
        await drafter.report()
        await cluster.joined(cluster.start_verifier())
        assert await cluster.generate(job(40, SEEDED)) == decode_plainly(PROMPT, 40, SEEDED)
        assert not cluster.exchanges("assignments")
        assert await cluster.generate(job(40)) == decode_plainly(PROMPT, 40)
        (assignment,) = cluster.exchanges("assignments")
        assert assignment.sent["round"] == 0 and "committed_tokens" not in assignment.sent


@pytest.mark.parametrize(
    ("noise", "step_s", "is_better"), [(0, 0, True), (0, 0.1, False), (9, 0, False)]
)
@virtually
async def test_an_outside_drafter_gets_the_work_if_it_is_better(noise, step_s, is_better):
    async with Cluster() as cluster:
        outside = MinimalDrafter(cluster, noise, step_s)
        await cluster.joined(
            cluster.start_verifier(pass_s=0.05), cluster.start_drafter(step_s=0.005)
        )
        for number in range(16):
            await outside.report()
            await cluster.generate(job(60, prompt=[number]))
        chosen = [e.server == outside.uri for e in cluster.exchanges("assignments")]
        assert any(chosen) and chosen[-10:] == [is_better] * 10


@pytest.mark.parametrize("model", [None, "lookup"])
async def test_our_router_and_drafter_work_with_a_minimal_verifier(cluster, model):
    verifier = MinimalVerifier(cluster)
    await verifier.report()
    await cluster.joined(cluster.start_drafter(model))
    assert await cluster.generate(job(60)) == decode_plainly(PROMPT, 60)
    assert verifier.num_refusals == 0


@pytest.mark.parametrize(
    "habits",
    [{"first_index": 1}, {"prefill_s": 45}, {"act": "self-decode"}, {"act": "decode unannounced"}],
    ids=str,
)
@virtually
async def test_any_reading_of_the_spec_will_do_for_a_verifier(habits):
    async with Cluster() as cluster:
        verifier = MinimalVerifier(cluster, **habits)
        await verifier.report()
        await cluster.joined(cluster.start_drafter(step_s=0.001))
        async with asyncio.timeout(habits.get("prefill_s", 0) + 5):
            assert await cluster.generate(job(60)) == decode_plainly(PROMPT, 60)
        assert cluster.router.num_failovers == 0


@pytest.mark.parametrize(
    ("habits", "profile", "has_drafter", "finishes_at"),
    [
        ({}, GREEDY, True, 1),
        ({"act": "strange event"}, GREEDY, True, 2),
        ({}, SEEDED, True, None),
        ({}, GREEDY, False, None),
        ({"has_the_model": False}, GREEDY, True, None),
        ({"act": "fail"}, GREEDY, True, None),
    ],
    ids=str,
)
@virtually
async def test_a_foreign_standby_never_kills_a_stream_that_ours_could_finish(
    habits, profile, has_drafter, finishes_at
):
    """`finishes_at` is the failover after which the standby finishes the answer, if it can."""
    async with Cluster(prefers_first_verifier=True) as cluster:
        ours = cluster.start_verifier()
        await cluster.joined(ours, *([cluster.start_drafter(step_s=0.001)] if has_drafter else []))
        ours.gate.clear()
        await MinimalVerifier(cluster, **habits).report()
        answer = asyncio.create_task(cluster.generate(job(60, profile)))
        await asyncio.sleep(1)
        ours.kill()
        await asyncio.sleep(20)
        assert answer.done() == (finishes_at is not None)
        if answer.done():
            assert cluster.router.num_failovers == finishes_at
        cluster.start_verifier(node=cluster.world.add_node(Role.VERIFIER, ours.uri))
        assert await asyncio.wait_for(answer, 20) == decode_plainly(PROMPT, 60, profile)


@virtually
async def test_a_request_that_no_verifier_can_serve_gets_an_error():
    async with Cluster() as cluster:
        await MinimalVerifier(cluster).report()
        with pytest.raises(GenerationFailed, match="No verifier that can serve"):
            await cluster.generate(job())  # there is no drafter
        await MinimalVerifier(cluster, has_the_model=False).report()
        await cluster.joined(cluster.start_drafter())
        with pytest.raises(GenerationFailed, match="cannot serve this request"):
            await asyncio.wait_for(cluster.generate(job()), 5)


async def test_a_minimal_router_works_with_our_verifier_and_drafter(cluster):
    router = cluster.node = MinimalRouter(cluster)
    verifier, drafter = cluster.start_verifier(), cluster.start_drafter()
    await until(lambda: len(router.statuses) == 2)
    output = await router.generate(verifier, drafter, max_new=60)
    assert (output["tokens"], output["finish"]) == (decode_plainly(PROMPT, 60), 4)


@virtually
async def test_a_router_need_not_poll_nor_know_the_size_of_the_context():
    async with Cluster() as cluster:
        router = cluster.node = MinimalRouter(cluster)
        verifier = cluster.start_verifier(ToyModel(capacity=100), pass_s=4)
        output = await router.generate(verifier, cluster.start_drafter(), max_new=10_000)
        assert asyncio.get_running_loop().time() > 2 * IDLE_LIMIT_S
        assert output["tokens"] == decode_plainly(PROMPT, 101 - len(PROMPT))
        assert (output["finish"], output["x_reason"]) == (5, "the verifier's context is full")


async def test_an_instance_may_call_itself_anything_in_the_path_of_its_status(cluster):
    drafter = MinimalDrafter(cluster)
    answer = await drafter.send(cluster.node, "PUT", "instances/drafter-7/status", drafter.status())
    assert answer.status == 204 and list(cluster.registry.instances) == [drafter.uri]


class HopelessDrafter(MinimalDrafter):
    """Goes on proposing a token that the vocabulary lacks, for as long as it is assigned."""

    async def _draft(self, assignment):
        proposal = {name: assignment[name] for name in ("session", "epoch", "drafter")}
        proposal |= {"round": assignment["round"] + 1, "tokens": [WIDTH], "status": self.status()}
        proposal |= {"base": assignment["committed"], "base_digest": assignment["digest"]}
        while (
            await self.send(assignment["verifier"], "POST", "proposals", proposal)
        ).status == 422:
            await asyncio.sleep(0.05)


@virtually
async def test_two_hopeless_drafters_do_not_pass_a_session_to_and_fro_for_ever():
    async with Cluster() as cluster:
        for _ in range(2):
            await HopelessDrafter(cluster).report()
        await cluster.joined(cluster.start_verifier())
        assert await asyncio.wait_for(cluster.generate(job()), 20) == decode_plainly(PROMPT, 40)


@virtually
async def test_a_minimal_verifier_whose_drafters_all_refuse_gives_an_error():
    async def refuse(caller, request):
        return refusal(422)

    async with Cluster() as cluster:
        await MinimalVerifier(cluster).report()
        await Actor(cluster, Role.DRAFTER, refuse).report()
        with pytest.raises(GenerationFailed, match="no drafter gets the session any further"):
            await asyncio.wait_for(cluster.generate(job()), 50)


@virtually
async def test_a_session_whose_round_is_waiting_is_not_idle():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier()
        session = await HandSession(cluster, verifier).start()
        verifier.gate.clear()
        verdict = asyncio.create_task(session.propose(session.right(2)))
        await asyncio.sleep(2 * IDLE_LIMIT_S)
        verifier.gate.set()
        assert (await verdict)["accepted"] == 2
