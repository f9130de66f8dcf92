import asyncio
import dataclasses
import os
import signal
from pathlib import Path

import psutil
import pytest
from gguf import PoolingType
from msgspec.structs import replace

from sdcpd.api.answers import encoder_client
from sdcpd.api.answers.encoder_queue import MAX_DEATHS, CallQueue
from sdcpd.api_errors import ApiError
from sdcpd.config.settings import ModelSettings
from sdcpd.errors import UserError
from sdcpd.models.identity import identify
from sdcpd.planning.encoder_plan import (
    MAX_DEFAULT_CONTEXT,
    EncoderPlan,
    context_for,
    needed_bytes,
)
from sdcpd.serve.encoders import supervisor
from tests.support.daemon import is_gone, wait_for
from tests.support.encoders import cosines, running, write_qwen3_encoder

pytestmark = pytest.mark.slow
BATCH = [f"{number} " + "x" * 200 for number in range(40)]


@pytest.fixture
def file(tmp_path):
    path = write_qwen3_encoder(tmp_path / "model.gguf", PoolingType.LAST)
    return identify(path, "mini", tmp_path / "digests")


class Turns:
    """Counts the slices that are sent, and does what a test has planned for just before one."""

    def __init__(self, monkeypatch):
        self.count = 0
        self._planned = {}
        take = CallQueue.take

        def counted(queue):
            self.count += 1
            self._planned.pop(self.count, lambda: None)()
            return take(queue)

        monkeypatch.setattr(CallQueue, "take", counted)

    def before(self, number, action):
        self._planned[self.count + number] = action


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


async def test_requests_take_turns_and_work_stops_when_one_leaves(file, monkeypatch):
    turns = Turns(monkeypatch)
    async with running(file) as deployment:
        encoder, keeper = deployment.encoder, deployment.supervisor
        is_under_way = asyncio.Event()
        turns.before(3, is_under_way.set)
        large = asyncio.create_task(encoder.embed(BATCH * 3, False))
        await is_under_way.wait()
        await encoder.embed(["small"], False)
        assert turns.count <= 6 and not large.done()

        large.cancel()
        await asyncio.wait([large])
        await encoder.embed(["small"], False)
        before = turns.count
        alone = [(await encoder.embed([text], False)).vectors[0] for text in "abcdef"]
        assert turns.count == before + 6

        # Small requests share a slice, in which each gets its own vectors or its own refusal.
        inputs = [*"abc", [10**6], *"def"]
        calls = [encoder.embed([each], False) for each in inputs]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert turns.count == before + 7
        assert results.pop(3).status == 400
        assert cosines([each.vectors[0] for each in results], alone).min() > 0.999

        monkeypatch.setattr(encoder_client, "MAX_REQUESTS", 2)
        calls = [encoder.embed(["a"], False) for _ in range(3)]
        assert (await asyncio.gather(*calls, return_exceptions=True))[2].status == 429

        await encoder.embed(["x" * 5000], True)
        assert deployment.private_bytes() + file.file_bytes < needed_bytes(file, encoder.context)
        worker = psutil.Process(keeper.pid)
        interrupted = asyncio.create_task(encoder.embed(BATCH, False))
    assert is_gone(worker) and keeper.pid is None and not keeper.is_ready
    for late in (interrupted, encoder.embed(["a"], False)):
        with pytest.raises(ApiError, match="not running"):
            await late


async def test_a_worker_that_is_killed_or_frozen_loses_no_request(file, monkeypatch):
    monkeypatch.setattr(supervisor, "FROZEN_S", 1)
    turns = Turns(monkeypatch)
    async with running(file) as deployment:
        encoder, keeper = deployment.encoder, deployment.supervisor
        expected = await encoder.embed(BATCH, False)

        def freeze():
            os.kill(keeper.pid, signal.SIGSTOP)

        turns.before(3, lambda: os.kill(keeper.pid, signal.SIGKILL))
        turns.before(8, freeze)
        assert ((await encoder.embed(BATCH, False)).vectors == expected.vectors).all()
        assert keeper.num_restarts >= 2


async def test_an_input_that_kills_or_hangs_the_worker_fails_only_its_request(
    file, monkeypatch, importable_tests
):
    def launch(plan):
        plan = dataclasses.replace(plan, tokenising_limit_s=tokenising_limit_s)
        return dataclasses.replace(usual_launch(plan), module="tests.support.fragile_encoder")

    usual_launch, tokenising_limit_s = EncoderPlan.launch, 0.2
    monkeypatch.setattr(EncoderPlan, "launch", launch)
    async with running(file) as deployment:
        encoder, keeper = deployment.encoder, deployment.supervisor
        calls = [encoder.embed([text], False) for text in ("before", "crash", "after")]
        before, crashed, after = await asyncio.gather(*calls, return_exceptions=True)
        assert len(before.vectors) == len(after.vectors) == 1
        assert crashed.status == 400 and "signal 6" in str(crashed)
        assert keeper.num_restarts == MAX_DEATHS

        await encoder.embed(["a"], False)
        tokenising_limit_s = 600  # for the process after this one
        with pytest.raises(ApiError, match="tokenising took more than") as refusal:
            await encoder.embed(["spin"], False)
        assert refusal.value.status == 400

        monkeypatch.setattr(supervisor, "SLICE_LIMIT_S", 0.5)
        with pytest.raises(ApiError, match="it ran for"):
            await encoder.embed(["spin"], False)


async def test_a_changed_file_never_gives_another_models_output(file, tmp_path):
    path = Path(file.path)
    original = path.read_bytes()
    other = write_qwen3_encoder(tmp_path / "other.gguf", PoolingType.LAST, seed=1).read_bytes()
    async with running(file) as deployment:
        encoder, keeper = deployment.encoder, deployment.supervisor
        expected = (await encoder.embed(["text"], False)).vectors
        with path.open("r+b") as overwritten:
            overwritten.write(other)
        with pytest.raises(ApiError, match="was changed") as refusal:
            await encoder.embed(["text"], False)
        assert refusal.value.status == 503

        path.write_bytes(original)
        await until(lambda: keeper.is_ready)
        assert ((await encoder.embed(["text"], False)).vectors == expected).all()


async def test_a_first_start_that_fails_says_why(file, tmp_path):
    path = Path(file.path)
    path.write_bytes(path.read_bytes().replace(b"blk.0.attn_q.", b"blk.0.attn_x."))
    broken = identify(path, "mini", tmp_path / "digests")
    with pytest.raises(UserError, match="cannot load"):
        async with running(broken):
            pass


def test_the_default_context_is_the_makers_and_is_bounded(file):
    def default_context(file):
        return context_for(ModelSettings(model="m"), file.outline)

    assert default_context(replace(file, trained_context=512, usual_context=256)) == 256
    assert default_context(replace(file, trained_context=128, usual_context=256)) == 128
    assert default_context(replace(file, trained_context=32_768)) == MAX_DEFAULT_CONTEXT
