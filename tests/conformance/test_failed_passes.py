"""A pass that fails, or that gives logits of no use, in the real roles."""

import asyncio

import numpy as np
import pytest

from sdcpd.engine.failed_passes import FAILURES_TO_GIVE_UP
from sdcpd.engine.model import ModelFailed
from sdcpd.protocol.messages import FixedDraft, Sampling
from sdcpd.router.generation import GenerationFailed
from tests.prefix_cache.test_client import CHAT, caching
from tests.support.cluster import GREEDY, PROMPT, Cluster, job, until
from tests.support.toy_model import ToyModel, decode_plainly
from tests.support.virtual_time import virtually

SEEDED = Sampling(temperature_milli=900, seed=7)
BY_MODEL = FixedDraft(source="model", length=4)
POISON = (9, 9, 9, 9, 9, 9)


class Allergic(ToyModel):
    """A pass with POISON in it fails, or gives every session in it logits that are all `value`.

    As in llama.cpp, such values stay in the KV memory, and spoil every pass until it is wiped.
    """

    def __init__(self, value=None):
        super().__init__()
        self._value, self._is_spoiled = value, False

    def forward(self, chunks):
        results = super().forward(chunks)
        self._is_spoiled |= any(tuple(chunk.tokens[: len(POISON)]) == POISON for chunk in chunks)
        if not self._is_spoiled:
            return results
        self.num_failed_passes += 1
        if self._value is None:
            raise ModelFailed("out of memory")
        return [np.full_like(logits, self._value) for logits in results]

    def wipe(self):
        super().wipe()
        self._is_spoiled = False


def start_streams(cluster, count=3, length=60):
    """Returns tasks that check a stream each, and the lists that their tokens arrive in."""

    async def stream(number, received):
        prompt, sampling = (*PROMPT, number), (GREEDY, SEEDED)[number % 2]
        await cluster.generate(job(length, sampling, prompt, fixed_draft=BY_MODEL), received)
        assert received == decode_plainly(prompt, length, sampling)

    outputs = [[] for _ in range(count)]
    return asyncio.gather(*map(stream, range(count), outputs)), outputs


@pytest.mark.parametrize("num_failures", range(1, FAILURES_TO_GIVE_UP))
@virtually
async def test_every_stream_in_a_failed_pass_goes_on_to_its_own_text(num_failures):
    model = ToyModel()
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(model, 0.02), cluster.start_drafter())
        streams, outputs = start_streams(cluster)
        await until(lambda: all(len(tokens) > 5 for tokens in outputs))
        for _ in range(num_failures):
            model.rows_until_failure = 0
            await until(lambda: model.rows_until_failure is None)
        await streams
        assert model.num_failed_passes == num_failures and cluster.router.num_failovers == 0


@virtually
async def test_after_a_failed_pass_saved_kv_is_loaded_and_not_computed(tmp_path):
    model = ToyModel()
    async with caching(tmp_path) as cluster:
        await cluster.joined(cluster.start_verifier(model))
        await cluster.generate(job(2, prompt=CHAT))
        await asyncio.sleep(2)
        model.rows_until_failure = 10
        assert await cluster.generate(job(20, prompt=CHAT)) == decode_plainly(CHAT, 20)
        assert model.num_failed_passes == 1 and model.num_rows_computed < len(CHAT) + 50


@pytest.mark.parametrize(
    ("value", "cause", "sampling"),
    [
        (None, "out of memory", GREEDY),
        (np.nan, "weights", GREEDY),
        (np.nan, "weights", Sampling()),
        (np.inf, "weights", SEEDED),
        (-np.inf, "weights", SEEDED),
        (0, "weights", GREEDY),
    ],
)
@virtually
async def test_a_request_that_always_fails_ends_alone_and_says_why(value, cause, sampling):
    async with Cluster() as cluster:
        await cluster.joined(cluster.start_verifier(Allergic(value), 0.02), cluster.start_drafter())
        streams, outputs = start_streams(cluster)
        await until(lambda: all(outputs))
        # It takes several passes, of which the first give it no logits.
        with pytest.raises(GenerationFailed, match=f"the model failed again and again.*{cause}"):
            await cluster.generate(job(5, sampling, prompt=[*POISON, *CHAT]))
        assert not streams.done()
        await streams
        assert cluster.router.num_failovers == 0


@virtually
async def test_a_verifier_in_which_no_pass_works_stops_and_another_finishes_the_answers():
    def fail(chunks):
        raise ModelFailed("the device is lost")

    async with Cluster(prefers_first_verifier=True) as cluster:
        first = cluster.start_verifier(pass_s=0.02)
        await cluster.joined(first, cluster.start_verifier(), cluster.start_drafter())
        streams, outputs = start_streams(cluster)
        await until(lambda: all(outputs))
        first.model.forward = fail
        await until(first.running.done)
        assert first.running.exception().subgroup(ModelFailed)
        first.kill()
        await streams


@pytest.mark.parametrize("value", [None, np.nan])
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED, Sampling(top_k=1)])
@virtually
async def test_a_draft_model_that_always_fails_is_soon_left_out_of_the_answer(value, sampling):
    model, prompt = Allergic(value), (*POISON, 1)
    async with Cluster() as cluster:
        drafter = cluster.start_drafter(model)
        await cluster.joined(cluster.start_verifier(), drafter)
        answer = await cluster.generate(job(60, sampling, prompt, fixed_draft=BY_MODEL))
        assert answer == decode_plainly(prompt, 60, sampling if sampling.seed else GREEDY)
        assert model.num_failed_passes == FAILURES_TO_GIVE_UP
        await cluster.generate(job(fixed_draft=BY_MODEL))
        assert cluster.last_output.x_counts.accepted and not drafter.running.done()
