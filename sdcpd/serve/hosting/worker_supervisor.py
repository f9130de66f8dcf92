"""Keeps one worker process running: starts it, and replaces it when it dies or hangs."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
import psutil
from msgspec.structs import replace

from sdcpd.clock import now
from sdcpd.errors import UserError
from sdcpd.models.held_file import FileChanged
from sdcpd.models.identity import ModelFile
from sdcpd.planning.worker_plan import CANNOT_START, WorkerPlan, worker_environment
from sdcpd.router.registry import Instance, Registry
from sdcpd.tasks import first_of, uninterrupted
from sdcpd.transport.heartbeat import ticks

# Counted from when the worker's status expires.
SILENCE_LIMIT_S = 3
# Prefill is chunked, so one pass is short however long the prompt.
PASS_LIMIT_S = 300
# A pass that has run for this long was already running at the status report before.
LONG_PASS_MS = 2000
# A load may take any time, as long as it uses the processor now and then.
IDLE_LOAD_LIMIT_S = 60
FIRST_BACK_OFF_S = 0.25
LONGEST_BACK_OFF_S = 30
# A worker that lasted this long is started again at once.
STEADY_S = 10
MAX_REASON_BYTES = 4096
# A worker that has said this often in a row that it cannot start is no longer waited for.
MAX_REFUSED_STARTS = 3
# How often to look whether a model's file is back.
FILE_CHECK_S = 1

# Is told why waiting for the next process is in vain, and then None once that is no longer so.
ReportProblem = Callable[[str | None], None]

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def worker_process(plan: WorkerPlan) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "sdcpd.worker.main"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=plan.descriptors,
        env=worker_environment(),
        start_new_session=True,  # Ctrl-C is for us, and we end the workers in order
    )
    try:
        if process.stdin:
            process.stdin.write(msgspec.json.encode(plan) + b"\n")
        yield process
    finally:
        # Killing a worker loses only KV, since every token that it committed is in the log.
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await uninterrupted(process.wait())


async def stop_worker(process: asyncio.subprocess.Process, limit_s: float) -> None:
    """Asks the worker to save its KV and exit, and waits at most `limit_s` for that."""
    with contextlib.suppress(ProcessLookupError):
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), limit_s)
    except TimeoutError:
        log.warning("A worker had not saved all of its KV after %g s. The rest is lost.", limit_s)


async def wait_for_exit(process: asyncio.subprocess.Process) -> str:
    """Returns the reason why the worker ended."""
    output = b""
    while process.stdout and (data := await process.stdout.read(MAX_REASON_BYTES)):
        output = (output + data)[-MAX_REASON_BYTES:]
    code = await process.wait()
    if code == CANNOT_START:
        return output.decode(errors="replace").strip()
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with status {code}"


class Supervisor:
    """Runs one worker, and replaces its process whenever that dies or hangs.

    At most one process exists at a time, and each has the same URI and certificate. When one ends,
    the registry forgets it at once, so that its sessions move on without waiting for its status to
    expire. The supervisor learns that a process is alive from those same status reports.

    Every process loads the same model as the first. While that is not to be had, none is started.
    """

    def __init__(
        self,
        plan: WorkerPlan,
        uri: str,
        registry: Registry,
        current_file: Callable[[ModelFile], Awaitable[ModelFile]],
    ) -> None:
        """`current_file` says where a model of the plan lies now, or raises FileChanged."""
        self.plan = plan
        self.uri = uri
        self.num_restarts = 0
        self.has_started = asyncio.Event()
        self._registry = registry
        self._current_file = current_file
        self._process: asyncio.subprocess.Process | None = None
        self._num_refused_starts = 0
        self._is_stopping = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def instance(self) -> Instance | None:
        """The running process as the router knows it, while its status is fresh."""
        instance = self._registry.instances.get(self.uri)
        return instance if instance and instance.status.x_pid == self.pid else None

    async def run(self, report: ReportProblem = lambda problem: None) -> None:
        """Raises UserError if the very first start fails, since a second would fail too."""
        back_off_s = 0.0
        while True:
            await self._wait_for_files(report)
            if self._is_stopping:
                return
            started = now()
            reason = await self._run_once(report)
            if self._is_stopping:
                return
            if not self.has_started.is_set():
                raise UserError(f"The {self.plan.name} could not start: {reason}")
            if self._num_refused_starts >= MAX_REFUSED_STARTS:
                report(f"The {self.plan.name} cannot be started again: {reason}")
            if now() - started > STEADY_S:
                back_off_s = 0
            else:
                back_off_s = min(max(2 * back_off_s, FIRST_BACK_OFF_S), LONGEST_BACK_OFF_S)
            log.warning("Restarting the %s in %g s: %s", self.plan.name, back_off_s, reason)
            self.num_restarts += 1
            await asyncio.sleep(back_off_s)

    async def stop(self, limit_s: float) -> None:
        """Ends the restarts, and gives the process `limit_s` to save its KV."""
        self._is_stopping = True
        if self._process:
            await stop_worker(self._process, limit_s)

    async def _wait_for_files(self, report: ReportProblem) -> None:
        """Returns once the plan names files that have the digests that it gives for them."""
        try:
            await self._update_files()
            return
        except FileChanged as error:
            if not self.has_started.is_set():
                raise
            log.error("The %s cannot be started again. %s", self.plan.name, error)
            report(str(error))
        while not self._is_stopping:
            await asyncio.sleep(FILE_CHECK_S)
            with contextlib.suppress(FileChanged):
                await self._update_files()
                report(None)
                return

    async def _update_files(self) -> None:
        if model := self.plan.model:
            model = replace(model, file=await self._current_file(model.file))
        if vocabulary_file := self.plan.vocabulary_file:
            vocabulary_file = await self._current_file(vocabulary_file)
        self.plan = replace(self.plan, model=model, vocabulary_file=vocabulary_file)

    async def _run_once(self, report: ReportProblem) -> str:
        """Returns the reason why the process ended, or had to be killed."""
        try:
            async with worker_process(self.plan) as process:
                self._process = process
                reason = await first_of(wait_for_exit(process), self._wait_for_hang(report))
                if process.returncode == CANNOT_START:
                    self._num_refused_starts += 1
                return reason
        except OSError as error:
            return f"no process could be created ({error})"
        finally:
            self._process = None
            self._registry.forget(self.uri)

    async def _wait_for_hang(self, report: ReportProblem) -> str:
        await first_of(self._registry.until(lambda: self.instance), self._wait_for_idle_load())
        if self.instance is None:
            return "it hung while loading"
        self.plan = replace(self.plan, pass_us=self.instance.status.x_pass_us)
        self.has_started.set()
        self._num_refused_starts = 0
        report(None)
        return await first_of(self._wait_for_silence(), self._wait_for_endless_pass())

    async def _wait_for_silence(self) -> str:
        silent_s = 0.0
        async for seconds in ticks():
            silent_s = 0 if self.instance else silent_s + seconds
            if silent_s >= SILENCE_LIMIT_S:
                break
        return "it stopped reporting its status"

    async def _wait_for_endless_pass(self) -> str:
        """Times the pass in ticks, because the worker's own figure jumps if the machine sleeps."""
        pass_s = 0.0
        last_pass_ms = 0
        async for seconds in ticks():
            if instance := self.instance:
                pass_ms = instance.status.x_pass_ms or 0
                is_same_long_pass = pass_ms >= max(last_pass_ms, LONG_PASS_MS)
                pass_s = pass_s + seconds if is_same_long_pass else 0
                last_pass_ms = pass_ms
            if pass_s >= PASS_LIMIT_S:
                break
        return "a forward pass never ended"

    async def _wait_for_idle_load(self) -> None:
        idle_s = 0.0
        last_used_s = 0.0
        async for seconds in ticks():
            with contextlib.suppress(psutil.Error):
                times = psutil.Process(self.pid).cpu_times()
                used_s = times.user + times.system
                idle_s = idle_s + seconds if used_s == last_used_s else 0
                last_used_s = used_s
            if idle_s >= IDLE_LOAD_LIMIT_S:
                return
