"""The router takes its own verifier's rounds from the log, and polls any other for them."""

import asyncio

import pytest

from sdcpd.protocol.messages import LogitOptions, Rule, Sampling
from sdcpd.transport.identity import Role
from sdcpd.verifier.service import Verifier
from tests.support.cluster import PROMPT, Cluster, UnmarkedVerifier, job, until
from tests.support.toy_model import ToyModel, decode_plainly
from tests.support.virtual_time import run_virtually, virtually


async def outputs_and_polls(kind, request):
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(pass_s=0.3, kind=kind), cluster.start_drafter())
        with cluster.router.start(request) as generation:
            outputs = [output async for output in generation.outputs()]
        return outputs, [e for e in cluster.exchanges("output") if e.response]


def test_the_log_gives_all_that_the_verifier_would_say_of_its_output():
    request = job(300, Sampling(seed=1), logit_options=LogitOptions(top_logprobs=2))
    outputs, polls = run_virtually(outputs_and_polls(Verifier, request))
    # The answer outlasts a poll, whose tokens had all been delivered by then.
    assert 2 <= len(polls) < len(outputs) / 10
    assert [t for o in outputs for t in o.tokens] == [t for e in polls for t in e.answer["tokens"]]
    assert b"".join(o.x_origins for o in outputs) == b"".join(e.answer["x_origins"] for e in polls)
    logprobs = [each.value for output in outputs for each in output.x_logprobs]
    assert logprobs == [each["value"] for e in polls for each in e.answer["x_logprobs"]]
    counts = {o.start + len(o.tokens): (o.x_counts.drafted, o.x_counts.accepted) for o in outputs}
    for answer in (e.answer for e in polls):
        expected = answer["x_counts"]["drafted"], answer["x_counts"]["accepted"]
        assert counts[answer["from"] + len(answer["tokens"])] == expected


def test_a_verifier_without_the_sign_of_our_extensions_is_polled_for_each_round():
    outputs, polls = run_virtually(outputs_and_polls(UnmarkedVerifier, job(300)))
    assert len(polls) == len(outputs) > 50
    assert not any("quiet" in e.request.path for e in polls)


@virtually
async def test_a_round_that_only_the_log_holds_is_delivered_before_the_next_epochs():
    async with Cluster() as cluster:
        first = cluster.start_verifier(pass_s=0.2, kind=UnmarkedVerifier)
        await cluster.joined(first, cluster.start_drafter(ToyModel(noise=3)))
        received = []
        answer = asyncio.create_task(cluster.generate(job(30), received))
        await until(lambda: len(received) >= 5)
        cluster.world.loses = lambda sender, request: "/output" in request.path
        await asyncio.sleep(1)
        first.kill()
        cluster.world.loses = lambda sender, request: False
        num_received = len(received)
        cluster.start_verifier(pass_s=0.2, node=cluster.world.add_node(Role.VERIFIER, first.uri))
        await until(lambda: len(received) > num_received, 5)
        assert len(received) < 30
        assert await answer == decode_plainly(PROMPT, 30)


@pytest.mark.parametrize(("kind", "rows"), [(Verifier, "x_rows"), (UnmarkedVerifier, "q_rows")])
@virtually
async def test_one_sign_decides_every_use_of_an_extension(kind, rows):
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(kind=kind)
        await cluster.joined(verifier, cluster.start_drafter())
        await cluster.generate(job(40, Sampling()))
        proposals = [exchange.sent for exchange in cluster.exchanges("proposals")]
        assert {name for each in proposals for name in each if name.endswith("_rows")} == {rows}
        uses = [
            bool(cluster.exchanges("self-decode")),
            any("quiet" in exchange.request.path for exchange in cluster.exchanges("output")),
            cluster.registry.instances[verifier.uri].knows_rule(Rule.KEYED),
        ]
        assert uses == [kind is Verifier] * 3
