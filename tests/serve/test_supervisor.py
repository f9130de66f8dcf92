"""A supervisor with a shell script for its worker. `test_recovery.py` has real workers."""

import asyncio
import contextlib

import pytest

from sdcpd.errors import UserError
from sdcpd.planning.worker_plan import CANNOT_START, WorkerPlan
from sdcpd.router.registry import Registry
from sdcpd.serve.hosting import worker_supervisor as supervisor
from sdcpd.serve.hosting.worker_supervisor import MAX_REFUSED_STARTS, Supervisor, stop_worker
from sdcpd.transport.identity import Role

UNUSED = dict.fromkeys(("credentials", "router", "kernels", "log_level"), "")
UNUSED |= dict.fromkeys(("context", "sessions", "threads", "listener"), 0)
PLAN = WorkerPlan(role=Role.VERIFIER, name="verifier", model=None, vocabulary_file=None, **UNUSED)


@contextlib.asynccontextmanager
async def shell(script):
    process = await asyncio.create_subprocess_shell(script, stdout=asyncio.subprocess.PIPE)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
def refusing(monkeypatch):
    script = f"echo out of GPU memory; exit {CANNOT_START}"
    monkeypatch.setattr(supervisor, "worker_process", lambda plan: shell(script))
    monkeypatch.setattr(supervisor, "FIRST_BACK_OFF_S", 0.001)
    return Supervisor(PLAN, "https://127.0.0.1:1/", Registry([]), current_file=None)


async def test_a_first_start_that_is_refused_is_not_tried_again(refusing):
    with pytest.raises(UserError, match="verifier could not start: out of GPU memory"):
        await refusing.run()


async def test_nobody_is_kept_waiting_for_a_worker_that_keeps_refusing_to_start(refusing):
    refusing.has_started.set()
    reports = asyncio.Queue()
    running = asyncio.create_task(
        refusing.run(lambda problem: reports.put_nowait((problem, refusing.num_restarts)))
    )
    problem, num_restarts = await reports.get()
    assert problem == "The verifier cannot be started again: out of GPU memory"
    assert num_restarts == MAX_REFUSED_STARTS - 1
    await refusing.stop(1)
    await running


async def test_a_worker_that_does_not_stop_is_not_waited_for(caplog):
    async with shell("trap '' TERM; echo ready; exec sleep 600") as process:
        await process.stdout.readline()
        await stop_worker(process, 0.01)
        assert process.returncode is None and "had not saved" in caplog.text
