"""Sessions whose prompts hold images: who gets them, and where their rows come from."""

import asyncio

import numpy as np
import pytest
from msgspec.structs import replace

from sdcpd.models.kv_sizes import MAX_HELD_TILES
from sdcpd.protocol.images import FIRST_IMAGE_ID, ids_of
from sdcpd.protocol.messages import FixedDraft, ImageSpan, LogitOptions, Sampling
from sdcpd.protocol.problems import Code, Problem, to_base64url
from sdcpd.router.generation import GenerationFailed
from sdcpd.transport.exchange import Peer
from tests.conformance.minimal_peers import MinimalDrafter, MinimalVerifier
from tests.support.cluster import Cluster, job, until
from tests.support.toy_model import ROW_WIDTH, WIDTH, decode_plainly
from tests.support.virtual_time import virtually

BEFORE, AFTER = (3, 1), (4, 1, 5)


class ToyImage:
    """One tile between two texts, as the router's PromptImages."""

    def __init__(self, seed=0, num_rows=50, is_causal=True):
        chance = np.random.default_rng(seed)
        span = ImageSpan(
            name=chance.bytes(32), start=len(BEFORE), num_rows=num_rows, is_causal=is_causal
        )
        self.spans = (span,)
        self.rows = chance.integers(0, WIDTH, (num_rows, ROW_WIDTH)).astype("<f4")
        self.prompt = (*BEFORE, *ids_of(span.name, num_rows), *AFTER)
        self.num_reads, self.wait_s, self.problem = 0, 0, None

    async def piece_of_rows(self, span, piece):
        self.num_reads += 1
        await asyncio.sleep(self.wait_s)
        if self.problem:
            raise self.problem
        return self.rows.tobytes()

    def job(self, count=40, **options):
        return job(count, prompt=self.prompt, images=self, **options)

    def answer(self, count=40):
        return decode_plainly([*BEFORE, *self.rows[:, 0].astype(int).tolist(), *AFTER], count)


@pytest.mark.parametrize(("model", "source"), [(None, "model"), ("lookup", "lookup")])
async def test_drafters_propose_from_the_text_alone(cluster, model, source):
    drafter = cluster.start_drafter(model)
    await cluster.joined(cluster.start_verifier(image_rows=256), drafter)
    image = ToyImage()
    output = await cluster.generate(image.job(120, fixed_draft=FixedDraft(source=source, length=3)))
    assert output == image.answer(120)
    assert cluster.last_output.x_counts.drafted > 0


async def test_rows_are_not_fetched_where_their_kv_is_at_hand(cluster):
    await cluster.joined(cluster.start_verifier(image_rows=256))
    image, other = ToyImage(), ToyImage(1)
    for each in (image, other, image):
        assert await cluster.generate(each.job()) == each.answer()
    assert (image.num_reads, other.num_reads) == (1, 1)


async def test_a_penalty_counts_only_the_text(cluster):
    await cluster.joined(cluster.start_verifier(image_rows=256), cluster.start_drafter())
    options = {"logit_options": LogitOptions(repeat_penalty=1.5), "sampling": Sampling(seed=1)}
    assert len(await cluster.generate(ToyImage().job(**options))) == 40


@virtually
async def test_the_next_verifier_fetches_the_rows_again_however_long_that_takes():
    async with Cluster() as cluster:
        first = cluster.start_verifier(pass_s=0.05, image_rows=256)
        await cluster.joined(first)
        image, received = ToyImage(), []
        answering = asyncio.create_task(cluster.generate(image.job(), received))
        await until(lambda: len(received) > 5)
        image.wait_s = 400
        first.kill()
        cluster.start_verifier(image_rows=256)
        assert await answering == image.answer()
        assert (image.num_reads, cluster.router.num_failovers) == (2, 1)


@virtually
async def test_waiting_for_rows_holds_up_no_other_session_and_ends_with_the_request():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(image_rows=256)
        await cluster.joined(verifier)
        slow, quick = ToyImage(), ToyImage(1)
        slow.wait_s = 1000
        with cluster.router.start(slow.job()):
            await until(lambda: slow.num_reads)
            assert await asyncio.wait_for(cluster.generate(quick.job()), 5) == quick.answer()
        await until(
            lambda: not verifier.scheduler.pool.num_claims and not cluster.router.num_active
        )


@virtually
async def test_peers_that_take_no_images_are_given_none():
    async with Cluster() as cluster:
        outsiders = [MinimalDrafter(cluster), MinimalVerifier(cluster)]
        cluster.registry.trusted_drafters.append(outsiders[0].uri)
        for each in outsiders:
            await each.report()
        blind, small = cluster.start_verifier(), cluster.start_verifier(image_rows=49)
        await cluster.joined(blind, small, cluster.start_verifier(image_rows=50))
        image = ToyImage(is_causal=False)
        assert await cluster.generate(image.job()) == image.answer()
        passed_over = {each.uri for each in (*outsiders, blind, small)}
        assert not [each for each in cluster.traffic if each.server in passed_over]


async def test_only_the_sessions_verifier_gets_its_rows(cluster):
    verifiers = [cluster.start_verifier(image_rows=256), cluster.start_verifier()]
    await cluster.joined(*verifiers)
    image = ToyImage()
    image.wait_s = 60
    with cluster.router.start(image.job()) as generation:
        await until(lambda: image.num_reads)
        path = f"sessions/{to_base64url(generation.id)}/images/{len(BEFORE)}"
        for stranger in (verifiers[1], cluster.start_drafter()):
            with pytest.raises(Problem) as refusal:
                await Peer(stranger.network, cluster.node.uri).call("GET", path, attempts=1)
            assert refusal.value.code == Code.FORBIDDEN


def without_its_span(image):
    image.spans = ()


def under_another_name(image):
    image.spans = (replace(image.spans[0], name=bytes(32)),)


def at_the_prompts_end(image):
    image.prompt = image.prompt[: -len(AFTER)]


def with_a_stray_id(image):
    image.prompt += (FIRST_IMAGE_ID, 1)


def too_narrow(image):
    image.rows = image.rows[:, :1]


def not_encodable(image):
    image.problem = Problem(Code.UNUSABLE, "it kills the encoder")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (without_its_span, "outside the vocabulary"),
        (with_a_stray_id, "outside the vocabulary"),
        (under_another_name, "do not come from its name"),
        (at_the_prompts_end, "end before the prompt does"),
        (too_narrow, "not as wide"),
        (not_encodable, "it kills the encoder"),
    ],
)
@virtually
async def test_a_faulty_image_fails_its_own_session_alone(spoil, reason):
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(image_rows=256))
        spoil(faulty := ToyImage())
        with pytest.raises(GenerationFailed, match=reason):
            await cluster.generate(faulty.job())
        assert await cluster.generate(ToyImage().job()) == ToyImage().answer()


@virtually
async def test_few_sessions_hold_rows_at_once_and_a_cancelled_one_holds_none():
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_s=0.05, image_rows=256)
        await cluster.joined(verifier)
        images = [ToyImage(seed, 400) for seed in range(5)]
        runners, most = verifier.service._sessions.values(), 0

        def num_holding():
            return sum(bool(runner._decoder._claim.images.fetched) for runner in runners)

        answering = asyncio.gather(*(cluster.generate(image.job()) for image in images))
        while not answering.done():
            most = max(most, num_holding())
            await asyncio.sleep(0.01)
        assert answering.result() == [image.answer() for image in images]
        assert most == MAX_HELD_TILES
        with cluster.router.start(ToyImage(9, 400).job()):
            await until(num_holding)
        await until(lambda: not num_holding())
