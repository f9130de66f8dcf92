"""A session outlives its router: the next one goes on from the commit log."""

import asyncio

import pytest
from msgspec.structs import replace

from sdcpd.prefix_cache.memory_tier import PAGE_BYTES, MemoryTier
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.prefix_cache.server.routes import PrefixCacheServer
from sdcpd.protocol.messages import FixedDraft, LogitOptions, Origin, Sampling
from sdcpd.protocol.problems import Code, Problem
from sdcpd.router.generation import GenerationFailed, log_of
from sdcpd.router.service import MAX_QUEUED
from sdcpd.verifier.session_runner import IDLE_LIMIT_S
from tests.conformance.minimal_peers import MinimalDrafter, MinimalVerifier
from tests.conformance.test_endings import only_log
from tests.conformance.test_images import ToyImage
from tests.simulation.scenario import NoDisk
from tests.support.cluster import PROMPT, Cluster, job, until
from tests.support.commit_logs import num_committed
from tests.support.toy_model import ToyGrammar, ToyModel, decode_plainly
from tests.support.virtual_time import virtually

SEEDED = Sampling(temperature_milli=900, seed=7)
LENGTH = 200
DRAFTS = FixedDraft(source="model", length=4)


async def begin(cluster, wanted, resumed=None, more_than=20):
    """Starts a session within `serve`, and returns it once it has delivered enough."""
    started = []

    async def front_end():
        with cluster.router.start(wanted, resumed=resumed) as generation:
            started.append(generation)
            await asyncio.Event().wait()

    cluster.node.spawn(front_end())
    await until(lambda: started and len(started[0].delivered) > more_than)
    return started[0]


async def outputs_of(cluster, wanted, header):
    with cluster.router.start(wanted, resumed=header) as generation:
        return [output async for output in generation.outputs()]


async def pause_decoding(cluster):
    """Loses the router's next request for tokens, so that no append is under way for a while."""
    cluster.world.loses = lambda _, request: "self-decode" in request.path
    await asyncio.sleep(3)
    cluster.world.loses = lambda *_: False


def endings(cluster):
    return [record["x_end"] for record in only_log(cluster) if "x_end" in record]


async def test_a_suspended_session_goes_on_over_tls_and_lmdb(cluster):
    await cluster.joined(cluster.start_verifier(pass_s=0.01), cluster.start_drafter())
    first = await begin(cluster, job(LENGTH, SEEDED))
    first.suspend()
    await until(lambda: not cluster.router.num_active)
    assert len(first.delivered) < LENGTH and log_of(first.header) == first.commit_log
    resumed = await cluster.generate(job(LENGTH, SEEDED), resumed=first.header)
    assert resumed == decode_plainly(PROMPT, LENGTH, SEEDED)
    assert cluster.generation.epoch == 2


@virtually
async def test_the_header_overrules_the_job_and_the_log_is_delivered_as_it_first_was():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_s=0.05, compile_grammar=ToyGrammar, context=4096)
        await cluster.joined(verifier, cluster.start_drafter())
        options = LogitOptions(grammar="a", top_logprobs=1)
        first = await begin(cluster, job(LENGTH, SEEDED, logit_options=options, fixed_draft=DRAFTS))
        cluster.restart_router()
        sent = first.outputs()
        earlier = [await anext(sent) for _ in range(3)]
        await cluster.joined(verifier)
        outputs = await outputs_of(cluster, job(9, prompt=(1, 2), scope=None), first.header)
        tokens = [token for output in outputs for token in output.tokens]
        assert tokens == decode_plainly(PROMPT, LENGTH, SEEDED, grammar="a")
        replayed = outputs[0]
        assert Origin.DRAFT in replayed.x_origins and replayed.x_counts.accepted
        assert replayed.x_origins.startswith(b"".join(output.x_origins for output in earlier))
        assert replayed.x_logprobs[0] == earlier[0].x_logprobs[0]
        assert sum(len(output.x_logprobs) for output in outputs) == LENGTH


@virtually
async def test_a_sampling_policy_stays_in_force_and_the_next_change_builds_on_it():
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(pass_s=0.05))
        first = await begin(cluster, job(LENGTH, SEEDED))
        await first.change_sampling(Sampling(top_k=1))
        cluster.restart_router()
        second = await begin(cluster, job(LENGTH, SEEDED), first.header, more_than=100)
        start = second.delivered[:60]
        assert second.delivered[60:100] == decode_plainly([*PROMPT, *start], 40)
        assert (await second.change_sampling(Sampling(top_p_milli=500))).top_k == 1


@pytest.mark.parametrize("how", ["finish", "stop", "cancel"])
@virtually
async def test_a_log_that_has_its_ending_is_delivered_without_a_verifier(how):
    async with Cluster() as cluster:
        await cluster.joined(verifier := cluster.start_verifier(pass_s=0.05))
        first = await begin(cluster, job(40))
        if how != "finish":
            getattr(first, how)()
        await until(lambda: not cluster.router.num_active)
        verifier.kill()
        cluster.restart_router()
        received = []
        if how == "cancel":
            with pytest.raises(GenerationFailed, match="cancelled"):
                await cluster.generate(job(40), received, first.header)
        else:
            await cluster.generate(job(40), received, first.header)
        await until(lambda: not cluster.router.num_active)
        assert received == decode_plainly(PROMPT, num_committed(only_log(cluster)))
        assert len(endings(cluster)) == 1


@pytest.mark.parametrize("num_restarts", [0, 1, 7])
@pytest.mark.parametrize("num_records", [0, 3])
@virtually
async def test_a_log_that_lost_its_tail_goes_on_at_a_verifier_that_did_not(
    num_records, num_restarts
):
    """With a restart or more, the log has lost fences too, and that verifier knows their epochs."""
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(pass_s=0.05))
        latest = await begin(cluster, job(LENGTH, SEEDED))
        for _ in range(num_restarts):
            cluster.restart_router()
            more_than = num_committed(only_log(cluster)) + 2
            latest = await begin(cluster, job(LENGTH), latest.header, more_than)
        await pause_decoding(cluster)
        cluster.restart_router()
        cluster.world.logs.cut(latest.commit_log.key, num_records)
        resumed = await cluster.generate(job(LENGTH), resumed=latest.header)
        assert resumed == decode_plainly(PROMPT, LENGTH, SEEDED)
        assert cluster.generation.epoch == latest.epoch + 1


@pytest.mark.parametrize("member", ["target", "tokenizer"])
@virtually
async def test_another_model_fails_the_session_at_once_and_ends_its_log(member):
    async with Cluster() as cluster:
        await cluster.joined(verifier := cluster.start_verifier(pass_s=0.05))
        header = (await begin(cluster, job(LENGTH))).header
        verifier.kill()
        cluster.restart_router()
        header = replace(header, contract=replace(header.contract, **{member: bytes(32)}))
        with pytest.raises(GenerationFailed, match="The model has changed since this answer"):
            await outputs_of(cluster, job(LENGTH), header)
        await until(lambda: endings(cluster))


@virtually
async def test_a_prompt_with_images_goes_on_only_if_it_is_the_same():
    async with Cluster() as cluster:
        await cluster.joined(verifier := cluster.start_verifier(pass_s=0.05, image_rows=256))
        header = (await begin(cluster, ToyImage().job(LENGTH))).header
        verifier.kill()
        cluster.restart_router()
        cluster.start_verifier(image_rows=256)
        resumed = await cluster.generate(ToyImage().job(LENGTH), resumed=header)
        assert resumed == ToyImage().answer(LENGTH)
        cluster.restart_router()
        with pytest.raises(GenerationFailed, match="its images differently"):
            await outputs_of(cluster, ToyImage(seed=1).job(LENGTH), header)


@virtually
async def test_a_router_that_dies_while_an_image_is_encoded_leaves_its_log_open():
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(image_rows=256))
        image = ToyImage()
        image.wait_s = 1000
        header = (await begin(cluster, image.job(), more_than=-1)).header
        await until(lambda: image.num_reads)
        cluster.restart_router()
        await asyncio.sleep(30)
        assert await cluster.generate(ToyImage().job(), resumed=header) == image.answer()


@virtually
async def test_an_encoder_that_stays_away_fails_the_session_without_a_failover():
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(image_rows=256))
        image = ToyImage()
        image.problem = Problem(Code.UNAVAILABLE, "the encoder is down")
        with pytest.raises(GenerationFailed, match="could not be had: the encoder is down"):
            await cluster.generate(image.job())
        await until(lambda: endings(cluster))
        assert cluster.router.num_failovers == 0


@pytest.mark.parametrize("says_its_context", [False, True])
@pytest.mark.parametrize("context", [4, 15, 100])
@virtually
async def test_a_smaller_context_ends_the_answer_as_a_token_limit_does(context, says_its_context):
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_s=0.05)
        await cluster.joined(verifier, cluster.start_drafter())
        header = (await begin(cluster, job(4000, fixed_draft=DRAFTS))).header
        verifier.kill()
        cluster.restart_router()
        await asyncio.sleep(1)
        length = max(num_committed(only_log(cluster)), context - len(PROMPT))
        said = context if says_its_context else None
        cluster.start_verifier(ToyModel(capacity=context), context=said)
        anew = job(context - 2, prompt=(1, 2), fixed_draft=DRAFTS)
        assert await cluster.generate(anew, resumed=header) == decode_plainly(PROMPT, length)
        assert endings(cluster) == [{"finish": 4, "reason": "length"}]


@virtually
async def test_a_suspended_sessions_kv_is_saved_and_its_workers_let_go():
    kv = PrefixCacheServer(PrefixIndex(MemoryTier(50 * PAGE_BYTES), NoDisk(), 3600, lambda: 0))
    async with Cluster(kv=kv) as cluster:
        verifier, drafter = cluster.start_verifier(pass_s=0.05), cluster.start_drafter()
        await cluster.joined(verifier, drafter)
        first = await begin(cluster, job(LENGTH), more_than=50)
        first.suspend()
        await asyncio.sleep(0.1)
        assert (verifier.service.status().load, drafter.service.status().load) == (0, 0)
        await verifier.prefix_cache.save_everything()
        assert {record["epoch"] for record in only_log(cluster)} == {1} and not endings(cluster)
        verifier.kill()
        cluster.restart_router()
        rows = []
        cluster.start_verifier(pass_s=lambda chunks: rows.append(len(chunks[0].tokens)) or 0)
        resumed = await cluster.generate(job(LENGTH), resumed=first.header)
        assert resumed == decode_plainly(PROMPT, LENGTH)
        assert rows[0] == 1
    kv.close()


@pytest.mark.parametrize("is_heard", [False, True])
@virtually
async def test_nothing_ends_a_suspended_log_even_if_its_verifier_is_not_told(is_heard):
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(pass_s=0.5), cluster.start_drafter())
        first = await begin(cluster, job(4000))
        cluster.world.loses = lambda _, request: "release" in request.path and not is_heard
        first.suspend()
        await until(lambda: not cluster.router.num_active, limit_s=60)
        length = len(only_log(cluster))
        cluster.node.running.cancel()
        await asyncio.sleep(3 * IDLE_LIMIT_S)
        assert len(only_log(cluster)) == length and not endings(cluster)


@virtually
async def test_a_fence_suspends_a_session_at_a_verifier_that_knows_only_the_spec():
    async with Cluster() as cluster:
        peers = MinimalVerifier(cluster), MinimalDrafter(cluster)
        for peer in peers:
            await peer.report()
        first = await begin(cluster, job(LENGTH))
        first.suspend()
        await until(lambda: not cluster.router.num_active)
        assert only_log(cluster)[-1] == {"epoch": 2}
        cluster.restart_router()
        cluster.start_verifier()
        resumed = await cluster.generate(job(LENGTH), resumed=first.header)
        assert resumed == decode_plainly(PROMPT, LENGTH)


@virtually
async def test_a_verifier_whose_router_sleeps_frees_the_session_but_does_not_end_it():
    async with Cluster() as cluster:
        await cluster.joined(verifier := cluster.start_verifier(pass_s=0.05))
        generation = await begin(cluster, job(LENGTH))
        await pause_decoding(cluster)
        cluster.node.freeze()
        await asyncio.sleep(IDLE_LIMIT_S + 5)
        assert verifier.service.status().load == 0
        cluster.node.thaw()
        await generation.until_ended()
        assert generation.delivered == decode_plainly(PROMPT, LENGTH)


@virtually
async def test_a_resumed_session_has_its_log_while_it_queues_and_a_cancel_ends_that_log():
    async with Cluster(max_sessions=1) as cluster:
        await cluster.joined(verifier := cluster.start_verifier(pass_s=0.05))
        first = await begin(cluster, job(LENGTH))
        verifier.kill()
        cluster.restart_router()
        for _ in range(1 + MAX_QUEUED):
            await begin(cluster, job(), more_than=-1)
        second = await begin(cluster, job(LENGTH), first.header)
        assert second.delivered[:21] == first.delivered[:21]
        second.cancel()
        assert [ending["finish"] for ending in await until(lambda: endings(cluster))] == [5]
