"""One chat model being served: its router, its verifier, its drafters and any image encoder."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from sdcpd.api.answers.served_model import ServedModel
from sdcpd.config.settings import ModelSettings
from sdcpd.models.identity import ModelFile
from sdcpd.planning.layout import Layout
from sdcpd.planning.worker_plan import SAVE_LIMIT_S
from sdcpd.processes.supervisor import Supervisor
from sdcpd.processes.watching import private_bytes
from sdcpd.prompting.defaults import ModelDefaults
from sdcpd.protocol.messages import StatusRole
from sdcpd.router.service import Router
from sdcpd.serve.encoders.images import ImageEncoderSupervisor
from sdcpd.serve.hosting.worker_supervisor import WorkerSupervisor
from sdcpd.tasks import first_of


class DeploymentPlan(Layout, frozen=True, kw_only=True):
    """All that is settled about a chat model before any other is unloaded for it."""

    entry: ModelSettings
    defaults: ModelDefaults

    @property
    def file(self) -> ModelFile:
        return self.target.file


@dataclass(frozen=True)
class FaultCounts:
    """Counts that go on rising when a model is unloaded, as a monitor expects of a counter."""

    failovers: int = 0
    # By the worker's name.
    restarts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "FaultCounts") -> "FaultCounts":
        restarts = self.restarts.copy()
        restarts.update(other.restarts)  # unlike +, this keeps the counts of zero
        return FaultCounts(self.failovers + other.failovers, restarts)


class Deployment:
    """The parts that serve one model. A Deployer builds them, and frees what they hold.

    A deployment runs once. It becomes ready when its verifier and drafters have started, and stays
    ready until it is stopped. A restart does not count, as the router carries sessions over it.
    """

    def __init__(
        self,
        plan: DeploymentPlan,
        served: ServedModel,
        router: Router,
        verifier: WorkerSupervisor,
        drafters: list[WorkerSupervisor],
        image_encoder: ImageEncoderSupervisor | None,
    ) -> None:
        self._plan = plan
        self.entry = plan.entry
        self.served = served
        self.router = router
        self.verifier = verifier
        self.drafters = drafters
        self.supervisors = [verifier, *drafters]
        self.image_encoder = image_encoder
        self._all: list[Supervisor] = [*self.supervisors, *filter(None, [image_encoder])]
        self._is_stopping = asyncio.Event()

    @property
    def plan(self) -> DeploymentPlan:
        """Its plan as it stands, in which workers may have left layers of the GPU to the CPU."""
        target, *drafters = (
            replace(each.plan.model or planned.on_cpu(), file=planned.file)
            for each, planned in zip(self.supervisors, self._plan.models, strict=False)
        )
        projector = self.image_encoder.plan.projector if self.image_encoder else None
        return replace(self._plan, target=target, drafters=tuple(drafters), projector=projector)

    @property
    def is_ready(self) -> bool:
        return self.verifier.has_started.is_set() and not self._is_stopping.is_set()

    @property
    def has_verifier(self) -> bool:
        """Whether a verifier is running: its own, or one that stands by on another host."""
        return bool(self.router.registry.of_role(StatusRole.VERIFIER))

    @property
    def problem(self) -> str | None:
        """The reason why a request would wait in vain for a verifier, if there is one."""
        return None if self.has_verifier else self.router.verifier_problem

    @property
    def why_blind(self) -> str | None:
        """The reason why it takes no images, if it has a projector or one was passed over."""
        return self.image_encoder.problem if self.image_encoder else self._plan.why_blind

    @property
    def sees(self) -> bool:
        return self.image_encoder is not None and not self.why_blind

    @property
    def faults(self) -> FaultCounts:
        restarts = Counter({each.plan.name: each.num_restarts for each in self.supervisors})
        if self.image_encoder:
            restarts["image encoder"] = self.image_encoder.num_restarts
        return FaultCounts(self.router.num_failovers, restarts)

    def private_bytes(self) -> int:
        """Measures the memory that unloading would make available."""
        workers = sum(private_bytes(s.pid) for s in self._all if s.pid is not None)
        return workers + self.served.preparer.private_bytes()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Runs until it is stopped or cancelled. Raises UserError if a worker cannot start."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(first_of(self.router.run(), self._is_stopping.wait()))
                # They start one by one, because each times its passes as it starts. The verifier
                # takes longest, so it is last: a drafter that cannot load says so before that wait.
                for drafter in self.drafters:
                    group.create_task(drafter.run())
                    await drafter.has_started.wait()
                group.create_task(self.verifier.run(self._note_verifier_problem))
                await self.verifier.has_started.wait()
                if self.image_encoder:  # Only images wait for it.
                    group.create_task(self.image_encoder.serve())
                on_ready()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _note_verifier_problem(self, problem: str | None) -> None:
        self.router.verifier_problem = problem

    async def stop(self, limit_s: float = SAVE_LIMIT_S) -> None:
        """Fails the running sessions, and gives the workers `limit_s` to save their KV and exit."""
        self._is_stopping.set()
        await asyncio.gather(*(each.stop(limit_s) for each in self._all))
