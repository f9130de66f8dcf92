"""The one way in which children are started, spoken to, watched and ended."""

import asyncio
import itertools
import random
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from sdcpd.processes.child import ChildEnded, started
from sdcpd.processes.framing import framed, read_frame
from sdcpd.processes.watching import Hang
from tests.support.daemon import is_gone, wait_for
from tests.support.scripted_child import scripted

pytestmark = pytest.mark.usefixtures("importable_tests")


async def test_messages_of_any_size_go_both_ways_and_the_child_ends_with_the_block():
    async with started(scripted("while True: parent.send(parent.receive())")) as child:
        process = psutil.Process(child.pid)
        for message in (None, b"", {"a": [1.5]}, random.Random(0).randbytes(5 << 20)):
            child.send(message)
            assert await child.receive() == message
            assert await child.ask([message, message]) == [message, message]
    assert not process.is_running()


async def test_a_large_question_is_not_copied_for_a_child_that_does_not_read_it():
    async with started(scripted("parent.send(None); time.sleep(60)")) as child:
        await child.receive()
        asking = asyncio.create_task(child.ask(bytes(32 << 20)))
        await asyncio.sleep(0)
        assert 0 < child._writer.transport.get_write_buffer_size() <= 4 << 20
        psutil.Process(child.pid).kill()
        with pytest.raises(ChildEnded, match="signal 9"):
            await asking


@pytest.mark.parametrize("seed", range(20))
def test_frames_come_out_whole_however_they_are_cut_and_a_cut_one_is_the_end(seed):
    rng = random.Random(seed)
    messages = [rng.randbytes(rng.choice([0, 1, 8, 3000])) for _ in range(5)]
    stream = b"".join(map(framed, messages)) + framed(b"last")[: rng.randrange(12)]
    cuts = [0, *sorted(rng.sample(range(len(stream)), 10)), len(stream)]
    ours, theirs = socket.socketpair()

    def send():
        with theirs:
            for start, end in itertools.pairwise(cuts):
                theirs.sendall(stream[start:end])

    threading.Thread(target=send).start()
    with ours:
        assert [read_frame(ours) for _ in messages] == messages
        with pytest.raises(EOFError):
            read_frame(ours)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise UserError('No room: é.')", "^No room: é.$"),
        ("print('x' * 200_000, flush=True); raise UserError('The end')", "x\nThe end$"),
        ("1 / 0", "exited with status 1"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by signal 9"),
    ],
)
async def test_the_parent_learns_why_a_child_ended(source, reason):
    async with started(scripted(source)) as child:
        with pytest.raises(ChildEnded, match=reason):
            await child.receive()


@pytest.mark.parametrize(
    ("source", "limits", "hang"),
    [("time.sleep(600)", (0.5,), Hang.FROZEN), ("while True: pass", (60, 1), Hang.OVERDUE)],
)
async def test_a_child_that_hangs_is_killed(source, limits, hang):
    async with started(scripted(source)) as child:
        with child.watched(*limits), pytest.raises(ChildEnded, match=hang.value):
            await child.receive()
        assert child.hang == hang


async def test_a_child_may_idle_outside_a_watched_block():
    async with started(scripted("parent.send(1); time.sleep(2); parent.send(2)")) as child:
        await child.receive()
        with child.watched(0, 0):
            await asyncio.sleep(0)
        assert await child.receive() == 2


@pytest.mark.parametrize(
    ("handler", "limit_s", "number"), [("DFL", 600, signal.SIGTERM), ("IGN", 0.01, signal.SIGKILL)]
)
async def test_a_child_is_asked_to_stop_and_then_killed(caplog, handler, limit_s, number):
    source = f"signal.signal(signal.SIGTERM, signal.SIG_{handler}); parent.send(1); time.sleep(600)"
    async with started(scripted(source)) as child:
        await child.receive()
        await child.stop(limit_s)
        assert ("had not saved" in caplog.text) == (number == signal.SIGKILL)
        assert child.exit_code == -number


PARENT = """
import asyncio
from sdcpd.processes.child import started
from tests.support.scripted_child import scripted

async def main():
    async with started(scripted("parent.send(1); time.sleep(600)")) as child:
        await child.receive()
        print(child.pid, flush=True)
        await child.wait()

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a frozen child")
def test_even_a_frozen_child_dies_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
            child.suspend()
        finally:
            parent.kill()
    wait_for(lambda: is_gone(child))
