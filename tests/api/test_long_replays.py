"""A resumed session's output, which arrives all at once, as the front end reads it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sdcpd.api.answers.answer import MAX_STEP_TOKENS, Answer, joined
from sdcpd.prompting.formats.stream import Piece
from sdcpd.prompting.marks import StopFilter
from sdcpd.protocol.messages import Origin, Output, Sampling
from sdcpd.router.contracts import Job


@pytest.mark.parametrize("length", [0, 8 * MAX_STEP_TOKENS, 8 * MAX_STEP_TOKENS + 1])
async def test_other_work_gets_its_turns_and_no_token_is_lost(length):
    tokens = tuple(range(length))
    origins = [list(Origin)[token % len(Origin)] for token in tokens]
    num_turns, read_in_turn = 0, []

    async def outputs():
        where = {"session": bytes(16), "epoch": 2, "start": 0}
        yield Output(**where, tokens=tokens, final=True, x_origins=bytes(origins))

    def feed(token, text):
        read_in_turn.append(num_turns)
        return [Piece("text", text)]

    answer = Answer(
        Job((1,), length, (), Sampling(), None),
        SimpleNamespace(outputs=outputs),
        SimpleNamespace(piece="{} ".format),
        SimpleNamespace(feed=feed, finish=list),
        StopFilter((), ()),
        Mock(),
    )
    reading = asyncio.create_task(answer.whole())
    while not reading.done():
        num_turns += 1
        await asyncio.sleep(0)
    whole = reading.result()
    assert joined(whole.pieces, "text").split() == list(map(str, tokens))
    assert [token.origin for token in whole.tokens] == origins and answer.finish_reason == "length"
    assert max(map(read_in_turn.count, set(read_in_turn)), default=0) <= MAX_STEP_TOKENS
