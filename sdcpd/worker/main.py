"""A verifier or drafter process. Its WorkerPlan comes as one line of JSON on standard input.

It ends in one of these ways:

- When that input closes it exits at once. The kernel sees to that even if its supervisor is killed.
- On SIGTERM it saves its KV, for at most SAVE_LIMIT_S, and exits.
- If it cannot start, or a model's file changes, it writes the reason to standard output and exits
  with CANNOT_START.
"""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from sdcpd.engine.model import ModelFailed
from sdcpd.errors import UserError
from sdcpd.models.held_file import FileChanged, check_unchanged
from sdcpd.planning.hardware import keep_to_performance_cores
from sdcpd.planning.worker_plan import CANNOT_START, SAVE_LIMIT_S, WorkerPlan
from sdcpd.processes.log_format import log_to_stderr
from sdcpd.transport.certificates import Credentials
from sdcpd.transport.heartbeat import ticks
from sdcpd.transport.routes import Routes
from sdcpd.transport.server import serving
from sdcpd.worker.roles import Worker, WorkerBuilder

PR_SET_PDEATHSIG = 1
# Compiling a grammar recurses deeply. The front end has tried each one on a smaller stack.
THREAD_STACK_BYTES = 8 << 20

log = logging.getLogger("sdcpd.worker")


async def _serve(plan: WorkerPlan) -> None:
    credentials = Credentials(Path(plan.credentials))
    # Loading runs on this thread too. OpenMP keeps a team for each thread that calls it, and with
    # more members than cores it stops spinning between operations, which adds half to a small pass.
    model_thread = ThreadPoolExecutor(1, "model")
    builder = WorkerBuilder(plan, credentials, model_thread, partial(_exit_if_files_changed, plan))
    try:
        worker = model_thread.submit(builder.build).result()
    finally:
        # A changed file is also the better explanation for a load that failed.
        _exit_if_files_changed(plan)
    gc.freeze()  # a full collection of everything imported would stall a round
    listener = socket.socket(fileno=plan.listener)
    routes = Routes(worker.role.routes())
    async with serving(listener, credentials, routes), asyncio.TaskGroup() as group:
        group.create_task(_save_and_exit_when_told(worker))
        group.create_task(worker.role.run())
        async for _ in ticks():
            credentials.refresh()
            # Every pass checks too. This is for /health to know before a request finds out.
            _exit_if_files_changed(plan)


async def _save_and_exit_when_told(worker: Worker) -> NoReturn:
    is_told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, is_told.set)
    await is_told.wait()
    if worker.prefix_cache:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.prefix_cache.save_everything(), SAVE_LIMIT_S)
    os._exit(0)


def _exit_if_files_changed(plan: WorkerPlan) -> None:
    """Exits, because an exception would be one session's failure, and the others would go on."""
    try:
        for file in plan.files:
            check_unchanged(file)
    except FileChanged as error:
        _give_up(error)


def _give_up(reason: Exception) -> NoReturn:
    print(reason, flush=True)
    os._exit(CANNOT_START)


def _exit_with_supervisor() -> None:
    def wait_for_end_of_input() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait_for_end_of_input, daemon=True).start()
    if sys.platform == "linux":  # reaches a frozen worker too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    plan = msgspec.json.decode(line, type=WorkerPlan)
    keep_to_performance_cores(plan.threads)
    threading.stack_size(THREAD_STACK_BYTES)
    _exit_with_supervisor()
    log_to_stderr(plan.name, plan.log_level)
    try:
        asyncio.run(_serve(plan))
    except (UserError, ModelFailed) as error:
        _give_up(error)
    except BaseException:
        log.exception("The worker failed")
        os._exit(1)  # without waiting for a pass to end


if __name__ == "__main__":
    main()
