"""One embedding or reranking model being served, by a single worker outside SDCP."""

from collections import Counter
from collections.abc import Awaitable, Callable

from sdcpd.api.answers.encoder_client import EncoderClient
from sdcpd.api.answers.encoder_queue import CallQueue
from sdcpd.models.identity import ModelFile
from sdcpd.planning.encoder_plan import EncoderPlan
from sdcpd.processes.encoder_wire import EncoderCall, EncoderReply
from sdcpd.processes.watching import private_bytes
from sdcpd.serve.encoders.supervisor import EncoderSupervisor
from sdcpd.serve.hosting.deployment import FaultCounts


class EncoderDeployment:
    """The parts that serve an encoder, with the methods that the loader knows from a Deployment."""

    def __init__(self, plan: EncoderPlan, current_file: Callable[[], Awaitable[ModelFile]]) -> None:
        self.entry = plan.entry
        self._queue: CallQueue[EncoderCall, EncoderReply] = CallQueue()
        self.encoder = EncoderClient(plan, self._queue)
        self.supervisor = EncoderSupervisor(plan, self._queue, current_file)
        # It stays ready over a restart of the worker, for which requests wait.
        self.is_ready = False
        # The reason why a request would wait in vain for the worker, if there is one.
        self.problem: str | None = None
        self._has_started = False

    @property
    def plan(self) -> EncoderPlan:
        """Its plan as it stands, in which it may have left the GPU."""
        return self.supervisor.plan

    @property
    def faults(self) -> FaultCounts:
        return FaultCounts(restarts=Counter(encoder=self.supervisor.num_restarts))

    def private_bytes(self) -> int:
        return private_bytes(self.supervisor.pid) if self.supervisor.pid else 0

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Runs until it is stopped or cancelled. Raises UserError if the worker cannot start."""

        def report(problem: str | None) -> None:
            self._queue.set_problem(problem)
            self.problem = problem
            if not self._has_started:  # The first report says that it has started.
                self._has_started = self.is_ready = True
                on_ready()

        try:
            await self.supervisor.run(report)
        finally:
            self._queue.set_problem(f"{self.entry.name} is not running.")

    async def stop(self, limit_s: float = 0) -> None:
        """Ends the worker at once, since it has no KV to save. Waiting requests get a 503."""
        self.is_ready = False
        await self.supervisor.stop(0)
