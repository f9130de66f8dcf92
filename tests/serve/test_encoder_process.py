import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from gguf import PoolingType
from msgspec.structs import replace

from sdcpd.api_errors import ApiError
from sdcpd.errors import UserError
from sdcpd.models.identity import identify
from sdcpd.serve.encoders import child as encoder_child
from sdcpd.serve.encoders import supervisor as encoder_process
from sdcpd.serve.encoders.call_queue import MAX_DEATHS
from sdcpd.serve.encoders.supervisor import MAX_DEFAULT_CONTEXT, default_context, needed_bytes
from tests.support import fragile_encoder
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
        answer = encoder_child.EncoderChild.answer

        def counted(child, calls):
            self.count += 1
            self._planned.pop(self.count, lambda: None)()
            return answer(child, calls)

        monkeypatch.setattr(encoder_child.EncoderChild, "answer", counted)

    def before(self, number, action):
        self._planned[self.count + number] = action


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


async def test_requests_take_turns_and_work_stops_when_one_leaves(file, monkeypatch):
    turns = Turns(monkeypatch)
    async with running(file) as encoder:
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

        monkeypatch.setattr(encoder_process, "MAX_REQUESTS", 2)
        calls = [encoder.embed(["a"], False) for _ in range(3)]
        assert (await asyncio.gather(*calls, return_exceptions=True))[2].status == 429

        await encoder.embed(["x" * 5000], True)
        assert psutil.Process(encoder.pid).memory_info().rss < needed_bytes(file, encoder.context)
        worker = psutil.Process(encoder.pid)
        interrupted = asyncio.create_task(encoder.embed(BATCH, False))
    assert is_gone(worker) and encoder.pid is None and not encoder.is_ready
    for late in (interrupted, encoder.embed(["a"], False)):
        with pytest.raises(ApiError, match="not running"):
            await late


async def test_a_worker_that_is_killed_or_frozen_loses_no_request(file, monkeypatch):
    monkeypatch.setattr(encoder_child, "FROZEN_S", 1)
    turns = Turns(monkeypatch)
    async with running(file) as encoder:
        expected = await encoder.embed(BATCH, False)

        def freeze():
            os.kill(encoder.pid, signal.SIGSTOP)

        turns.before(3, lambda: os.kill(encoder.pid, signal.SIGKILL))
        turns.before(8, freeze)
        assert ((await encoder.embed(BATCH, False)).vectors == expected.vectors).all()
        assert encoder.num_restarts >= 2


async def test_an_input_that_kills_or_hangs_the_worker_fails_only_its_request(file, monkeypatch):
    monkeypatch.setattr(encoder_child, "COMMAND", (sys.executable, "-P", fragile_encoder.__file__))
    monkeypatch.setattr(encoder_process, "TOKENISING_LIMIT_S", 0.2)
    async with running(file) as encoder:
        calls = [encoder.embed([text], False) for text in ("before", "crash", "after")]
        before, crashed, after = await asyncio.gather(*calls, return_exceptions=True)
        assert len(before.vectors) == len(after.vectors) == 1
        assert crashed.status == 400 and "signal 6" in str(crashed)
        assert encoder.num_restarts == MAX_DEATHS

        with pytest.raises(ApiError, match="tokenising took more than") as refusal:
            await encoder.embed(["spin"], False)
        assert refusal.value.status == 400

        monkeypatch.setattr(encoder_process, "TOKENISING_LIMIT_S", 600)
        monkeypatch.setattr(encoder_child, "SLICE_LIMIT_S", 0.5)
        with pytest.raises(ApiError, match="it ran for"):
            await encoder.embed(["spin"], False)


async def test_a_changed_file_never_gives_another_models_output(file, tmp_path):
    path = Path(file.path)
    original = path.read_bytes()
    other = write_qwen3_encoder(tmp_path / "other.gguf", PoolingType.LAST, seed=1).read_bytes()
    async with running(file) as encoder:
        expected = (await encoder.embed(["text"], False)).vectors
        with path.open("r+b") as overwritten:
            overwritten.write(other)
        with pytest.raises(ApiError, match="was changed") as refusal:
            await encoder.embed(["text"], False)
        assert refusal.value.status == 503

        path.write_bytes(original)
        await until(lambda: encoder.is_ready)
        assert ((await encoder.embed(["text"], False)).vectors == expected).all()


async def test_a_first_start_that_fails_says_why(file, tmp_path):
    path = Path(file.path)
    path.write_bytes(path.read_bytes().replace(b"blk.0.attn_q.", b"blk.0.attn_x."))
    broken = identify(path, "mini", tmp_path / "digests")
    for each, reason in ((broken, "cannot load"), (replace(broken, kind="chat"), "generates text")):
        with pytest.raises(UserError, match=reason):
            async with running(each):
                pass


PARENT = """
import asyncio, pathlib, sys
from sdcpd.serve.encoders.supervisor import EncoderProcess
from sdcpd.models.identity import identify

async def current():
    path = pathlib.Path(sys.argv[1])
    return identify(path, "mini", path.with_name("digests"))

encoder = EncoderProcess("mini", current, 1, 0, 64, "info")
asyncio.run(encoder.run(lambda: print(encoder.pid, flush=True)))
"""


def test_even_a_frozen_worker_dies_with_its_parent(file):
    command = [sys.executable, "-c", PARENT, file.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
            worker.suspend()
        finally:
            parent.kill()
    wait_for(lambda: is_gone(worker))


def test_the_default_context_is_the_makers_and_is_bounded(file):
    assert default_context(replace(file, trained_context=512, usual_context=256)) == 256
    assert default_context(replace(file, trained_context=32_768)) == MAX_DEFAULT_CONTEXT
