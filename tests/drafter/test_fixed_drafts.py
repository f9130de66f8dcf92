"""A request's `fixed_draft` decides what is drafted, even where drafts cannot pay."""

import pytest

from sdcpd.protocol.messages import FixedDraft
from tests.support.cluster import Cluster, job
from tests.support.toy_model import WIDTH, ToyModel, decode_plainly
from tests.support.virtual_time import virtually

# Each row costs two whole passes, so no draft can pay.
DEAR_ROWS_US = tuple(1000 + 2000 * row for row in range(17))
# The model has to read this in several chunks, each of which takes as long as many rounds.
PROMPT = tuple(number * number % (WIDTH - 1) + 1 for number in range(300))
LENGTH = 60


async def proposals_for(fixed_draft, *drafters):
    async with Cluster() as cluster:
        verifier = cluster.start_verifier(pass_us=DEAR_ROWS_US)
        await cluster.joined(verifier, *(cluster.start_drafter(each, 0.2) for each in drafters))
        expected = decode_plainly(PROMPT, LENGTH)
        request = job(LENGTH, prompt=PROMPT, fixed_draft=fixed_draft, prediction=tuple(expected))
        assert await cluster.generate(request) == expected
        return [exchange.sent for exchange in cluster.exchanges("proposals")]


@virtually
async def test_left_to_itself_the_drafter_seldom_proposes_here_and_never_asks_its_model():
    proposals = await proposals_for(None, ToyModel(noise=0.8))
    assert len(proposals) < 5
    assert all(each["x_looked_up"].bit_count() == len(each["tokens"]) for each in proposals)


@pytest.mark.parametrize("source", ["model", "lookup"])
@pytest.mark.parametrize("length", [1, 5])
@virtually
async def test_every_draft_has_the_length_and_the_source(source, length):
    # The drafter without a model is the one that the router would otherwise choose.
    drafters = ("lookup", ToyModel(noise=0.8)) if source == "model" else (ToyModel(noise=0.8),)
    proposals = await proposals_for(FixedDraft(source=source, length=length), *drafters)
    # The last ones may be shorter, since the answer has no room for more.
    full = [each for each in proposals if each["base"] + length < LENGTH]
    assert len(full) >= 8 and {len(each["tokens"]) for each in full} == {length}
    looked_up = (1 << length) - 1 if source == "lookup" else 0
    assert {each.get("x_looked_up", 0) for each in full} == {looked_up}


@virtually
async def test_without_a_draft_model_the_verifier_decodes_alone():
    assert await proposals_for(FixedDraft(source="model", length=3), "lookup") == []
