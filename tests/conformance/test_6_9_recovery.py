import asyncio

import cbor2
import pytest

from sdcpd.protocol.messages import Output, Rule, Sampling
from sdcpd.protocol.records import LogHeader
from sdcpd.router.contracts import Target, make_contract
from sdcpd.router.generation import Generation, GenerationFailed
from sdcpd.transport.identity import Role
from tests.conformance.actors import Actor, HandSession, one_hot_rows
from tests.support.cluster import PROMPT, TARGET, TOKENIZER, Cluster, job, until
from tests.support.toy_model import ToyModel, decode_plainly
from tests.support.virtual_time import virtually


async def in_mid_stream(cluster, request):
    received = []
    answer = asyncio.create_task(cluster.generate(request, received))
    await until(lambda: len(received) >= 10)
    return answer


@virtually
async def test_6_9_an_expired_drafter_is_replaced_and_then_refused():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_s=0.1)
        old, new = (cluster.start_drafter(step_s=step_s) for step_s in (0.002, 0.01))
        await cluster.joined(verifier, old, new)
        answer = await in_mid_stream(cluster, job(200))
        old.freeze()
        (assignment,) = await until(lambda: cluster.exchanges("assignments", new))
        assert assignment.sent["committed"] >= 10
        old.thaw()
        assert await answer == decode_plainly(PROMPT, 200)
        last = [e for e in cluster.traffic if (e.caller, e.server) == (old.uri, verifier.uri)][-1]
        assert last.answer["title"] == "sdcp-not-assigned"


@virtually
async def test_6_9_failover_fences_then_resumes_then_assigns():
    async with Cluster() as cluster:
        verifiers = [cluster.start_verifier(pass_s=0.1) for _ in range(2)]
        drafter = cluster.start_drafter()
        await cluster.joined(*verifiers, drafter)
        answer = await in_mid_stream(cluster, job(100))
        verifiers[0].kill()
        assert await answer == decode_plainly(PROMPT, 100)

        (stored,) = cluster.world.logs.records.values()
        records = [cbor2.loads(record) for record in stored]
        before_fence = records[records.index({"epoch": 2}) - 1]
        steps = [
            cluster.exchanges("sessions", verifiers[1])[0],
            cluster.exchanges("/drafter", verifiers[1])[0],
            cluster.exchanges("assignments", drafter)[1],
        ]
        assert sorted(steps, key=cluster.traffic.index) == steps
        assert [step.sent["epoch"] for step in steps] == [2, 2, 2]
        for name in ("round", "committed", "digest"):
            assert steps[0].sent["resume"][name] == before_fence[name]
            assert steps[2].sent[name] == steps[1].answer[name]


async def test_6_9_a_new_verifier_takes_the_ladder_and_the_policy_from_the_log(cluster, verifier):
    session = await HandSession(
        cluster, verifier, rule=2, sampling={"top_k": 3}, low_rounds=2, fallback=[1]
    ).start()
    await session.set_policy(1, temperature_milli=0)

    async def miss():
        return await session.propose(session.wrong(), one_hot_rows(session.wrong()))

    await miss()
    old_round = session.proposal([1], round=1, epoch=2)
    await session.fence()
    refused = await session.resume_at(cluster.start_verifier(), digest=bytes(32))
    assert refused.problem == 409
    assert (await session.resume_at(session.verifier))["epoch"] == 2
    await session.assign()
    assert (await session.send(old_round)).problem == (409, "sdcp-stale-base")
    assert (await miss())["action"] == 1
    assert session.output == decode_plainly(PROMPT, 2)


async def test_6_9_a_finished_session_reopens_finished(cluster, new_session):
    session = await new_session(max_new=3).start()
    await session.propose(session.right(2))
    await session.fence()
    await session.resume_at(cluster.start_verifier())
    output = await session.poll(0)
    assert (output["epoch"], output["tokens"], output["finish"]) == (2, session.output, 4)


@virtually
async def test_6_9_a_drafter_without_a_verdict_sends_the_same_proposal_again():
    async with Cluster() as cluster:
        sent = []

        def lose_the_first(sender, request):
            sent.extend([request.body] if request.path == "proposals" else [])
            return request.path == "proposals" and len(sent) == 1

        cluster.world.loses = lose_the_first
        session = HandSession(cluster, cluster.start_verifier(), rule=2, max_new=9)
        drafter = cluster.start_drafter()
        await session.open()
        await session.assign(drafter=drafter.uri)
        assignment = session.assignment(drafter=drafter.uri)
        await session.router.send(drafter, "POST", "assignments", assignment)
        await until(session.events)
        assert sent[0] == sent[1]


def test_6_7_the_front_end_drops_output_of_an_older_epoch():
    contract = make_contract(job(), Target(TARGET, TOKENIZER, 16), Rule.GREEDY, False, 0)
    session = Generation(LogHeader(session=bytes(16), contract=contract, prompt=()), job(), None)
    session.epoch = 2
    for epoch, token in ((1, 7), (2, 8)):
        session.deliver(
            Output(session=bytes(16), epoch=epoch, start=0, tokens=(token,), final=False)
        )
    assert session.delivered == [8]


@virtually
async def test_6_9_a_long_prefill_is_not_taken_for_a_hang():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_s=lambda chunks: len(chunks[0].tokens) / 10)
        drafter = cluster.start_drafter(step_s=0.001)
        await cluster.joined(verifier, drafter)
        prompt = [1, 2, 3] * 1000
        assert await cluster.generate(job(10, prompt=prompt)) == decode_plainly(prompt, 10)
        assert asyncio.get_running_loop().time() > 300
        assert cluster.router.num_failovers == 0


async def test_6_9_a_late_status_from_before_a_restart_is_ignored(cluster):
    verifier = Actor(cluster, Role.VERIFIER)
    for boot in (b"1", b"2", b"1"):
        await verifier.report(x_boot=boot * 16)
    assert cluster.registry.instances[verifier.uri].status.x_boot == b"2" * 16


@virtually
async def test_6_9_a_verifier_that_only_goes_silent_never_gets_a_request_blamed():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier()
        verifier.gate.clear()
        answer = asyncio.create_task(cluster.generate(job()))
        for _ in range(8):
            await asyncio.sleep(2)
            verifier.freeze()
            await asyncio.sleep(6)
            verifier.thaw()
        verifier.gate.set()
        assert await answer == decode_plainly(PROMPT, 40)
        assert cluster.router.num_failovers == 8


@virtually
async def test_6_9_a_request_that_keeps_killing_the_verifier_fails_alone():
    poison = [9, 9, 9, 9]

    class Fragile(ToyModel):
        def forward(self, chunks):
            if any((chunk.start, chunk.tokens[0]) == (0, poison[0]) for chunk in chunks):
                cluster.world.nodes[uri].kill()
            return super().forward(chunks)

    async def supervise():
        while True:
            await until(lambda: not cluster.world.nodes[uri].is_alive, 1000)
            cluster.registry.forget(uri)
            await asyncio.sleep(1)
            cluster.start_verifier(Fragile(), 0.1, node=cluster.world.add_node(Role.VERIFIER, uri))

    async with Cluster() as cluster:
        uri = cluster.start_verifier(Fragile(), 0.1).uri
        cluster.start_drafter()
        cluster.node.spawn(supervise())
        profile = Sampling(seed=5)
        innocents = [
            asyncio.create_task(cluster.generate(job(80, profile, prompt=[n, 2]))) for n in range(5)
        ]
        await asyncio.sleep(0.5)
        with pytest.raises(GenerationFailed, match="cannot serve this request"):
            await cluster.generate(job(prompt=poison))
        for n, answer in enumerate(innocents):
            assert await answer == decode_plainly([n, 2], 80, profile)
