"""Loads the models that requests ask for, and unloads those that are idle or in the way."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from sdcpd.api_errors import ApiError
from sdcpd.config.settings import ModelSettings
from sdcpd.errors import UserError
from sdcpd.router.service import MAX_QUEUED
from sdcpd.serve.hosting.deployer import AnyDeployment, AnyPlan, Deployer
from sdcpd.serve.hosting.deployment import FaultCounts
from sdcpd.serve.hosting.memory_account import MemoryAccount, held_gpu_bytes
from sdcpd.serve.hosting.resident import Resident
from sdcpd.tasks import first_of

T = TypeVar("T")

log = logging.getLogger(__name__)


class ModelLoader:
    """Decides when each model is loaded and unloaded. It keeps these true:

    - A model has at most one deployment, and one is added only if the account has room for it.
    - A deployment is never unloaded while a request holds it, and its workers first save their KV.
    - Loading and unloading happen only under the turn lock, which requests take in the order of
      their arrival. A model that has to make room takes no new request, so a stream of requests
      for it cannot starve one for another. Requests for any other loaded model do not wait.
    - A load that has begun is finished even if its client leaves.
    """

    def __init__(
        self,
        deployer: Deployer,
        account: MemoryAccount,
        idle_s: float,
        announce: Callable[[str], None],
        set_busy_models: Callable[[int], None],
    ) -> None:
        """`idle_s` may be infinite. `announce` is told of each step."""
        # In the order of their loading.
        self.residents: dict[ModelSettings, Resident] = {}
        # The model whose workers are being started.
        self.loading: AnyPlan | None = None
        self._past_faults = FaultCounts()
        self._deployer = deployer
        self._account = account
        self._idle_s = idle_s
        self._announce = announce
        self._set_busy_models = set_busy_models
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._turn = asyncio.Lock()
        self._num_waiting = 0
        # The tasks in which deployments are built, run and are torn down.
        self._hostings: dict[ModelSettings, asyncio.Task[None]] = {}
        # Loads and idle timers, which end with `run`.
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def faults(self) -> FaultCounts:
        """The failovers and restarts of every model that has been loaded."""
        return sum((r.deployment.faults for r in self.residents.values()), self._past_faults)

    async def run(self) -> None:
        """Runs until it is cancelled, or raises what a running deployment has crashed with."""
        try:
            await self._crash
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(*map(self._tear_down, self._hostings))

    async def drain(self) -> None:
        """Waits until no request holds any model."""
        while held := [resident for resident in self.residents.values() if resident.num_holders]:
            await held[0].until_unheld()

    async def save_and_stop(self, limit_s: float) -> None:
        """Stops every loaded model for the daemon's own stop, without waiting for requests."""
        loaded = [resident for resident in self.residents.values() if not resident.is_loading]
        await asyncio.gather(*(resident.deployment.stop(limit_s) for resident in loaded))

    @contextlib.asynccontextmanager
    async def use(
        self, entry: ModelSettings, keep_s: float | None = None
    ) -> AsyncIterator[AnyDeployment]:
        """Loads the model if need be, and holds it for the block. `keep_s` replaces its idle time.

        Raises UserError if it cannot be loaded. Models that made room are then loaded again.
        """
        resident = self._hold(entry) or await self._wait_for_load(entry)
        if keep_s is not None:
            resident.keep_for(keep_s)
        try:
            yield resident.deployment
        finally:
            self._let_go(resident)

    def is_available(self, entry: ModelSettings) -> bool:
        """Says whether `use` would hold the model at once, without waiting or loading."""
        return entry in self.residents and self.residents[entry].is_available

    async def unload(self, entry: ModelSettings) -> None:
        """Unloads an idle model now, and waits for that. A busy one goes as soon as it is idle."""
        if resident := self.residents.get(entry):
            resident.keep_for(0)
            if not resident.is_busy:
                await asyncio.shield(self._spawn(self._unload_if_expired(resident)))

    def _hold(self, entry: ModelSettings) -> Resident | None:
        if not self.is_available(entry):
            return None
        self.residents[entry].hold()
        self._count_busy_models()
        return self.residents[entry]

    def _let_go(self, resident: Resident) -> None:
        resident.let_go()
        self._count_busy_models()

    def _count_busy_models(self) -> None:
        self._set_busy_models(sum(resident.is_busy for resident in self.residents.values()))

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wait_for_load(self, entry: ModelSettings) -> Resident:
        if self._num_waiting >= MAX_QUEUED:
            raise ApiError(f"{MAX_QUEUED} requests are already waiting for a model.", status=429)
        self._num_waiting += 1
        # The load is a task of its own, so that a client that leaves does not interrupt it.
        load = self._spawn(self._load_and_hold(entry))
        try:
            return await asyncio.shield(load)
        except asyncio.CancelledError:
            load.add_done_callback(self._let_go_if_held)
            raise

    def _let_go_if_held(self, load: asyncio.Task[Resident]) -> None:
        if not load.cancelled() and load.exception() is None:
            self._let_go(load.result())

    async def _load_and_hold(self, entry: ModelSettings) -> Resident:
        try:
            # Planning comes before the turn, because a pull may take an hour.
            plan = None if entry in self.residents else await self._plan(entry)
            async with self._turn:
                while (resident := self._hold(entry)) is None:
                    await self._make_room_and_load(plan or await self._plan(entry))
                return resident
        finally:
            self._num_waiting -= 1

    async def _plan(self, entry: ModelSettings) -> AnyPlan:
        residents = self.residents.values()
        return await self._deployer.plan(
            entry, lambda: self._account.total_bytes(residents), lambda: held_gpu_bytes(residents)
        )

    async def _make_room_and_load(self, plan: AnyPlan) -> None:
        if stopped := self.residents.get(plan.entry):
            await self._unload(stopped)
        unloaded = []
        while resident := self._account.next_to_unload(plan, self.residents.values()):
            self._announce(f"Unloading {resident.deployment.entry.name} to make room")
            await self._unload(resident)
            unloaded.append(resident)
        try:
            await self._load(plan, self._idle_s)
        except UserError as error:
            for resident in unloaded:
                log.error("Going back to %s: %s", resident.deployment.entry.name, error)
                await self._load_again(resident)
            raise

    async def _load_again(self, old: Resident) -> None:
        try:
            await self._load(old.deployment.plan, old.keep_s)
        except UserError as error:
            log.error("%s is not loaded now: %s", old.deployment.entry.name, error)

    async def _load(self, plan: AnyPlan, keep_s: float) -> None:
        self._announce(f"Loading {plan.entry.name}")
        is_ready = asyncio.Event()
        hosting = self._hostings[plan.entry] = asyncio.create_task(
            self._host(plan, keep_s, is_ready)
        )
        self.loading = plan
        try:
            await first_of(is_ready.wait(), asyncio.wait_for(asyncio.shield(hosting), None))
        except BaseException:
            await self._tear_down(plan.entry)
            raise
        finally:
            self.loading = None
        hosting.add_done_callback(self._note_crash)
        if resident := self.residents.get(plan.entry):
            resident.finish_loading()
            self._count_busy_models()
            self._spawn(self._unload_when_idle(resident))
            self._announce(f"Serving {plan.entry.name} with a context of {plan.context}")

    async def _host(self, plan: AnyPlan, keep_s: float, is_ready: asyncio.Event) -> None:
        async with self._deployer.deploy(plan) as deployment:
            self.residents[plan.entry] = Resident(deployment, keep_s)
            self._count_busy_models()
            try:
                await deployment.run(is_ready.set)
            finally:
                self._past_faults += deployment.faults
                del self.residents[plan.entry]
                self._count_busy_models()

    def _note_crash(self, hosting: asyncio.Task[None]) -> None:
        if not hosting.cancelled() and (error := hosting.exception()) and not self._crash.done():
            self._crash.set_exception(error)

    async def _unload(self, resident: Resident) -> None:
        resident.leave()
        await resident.until_unheld()
        await resident.deployment.stop()
        await self._tear_down(resident.deployment.entry)

    async def _tear_down(self, entry: ModelSettings) -> None:
        """Kills the workers and waits for their end. It may be cancelled, and called again."""
        if hosting := self._hostings.get(entry):
            if not hosting.cancelling():
                hosting.cancel()
            await asyncio.wait([hosting])
            self._hostings.pop(entry, None)

    async def _unload_when_idle(self, resident: Resident) -> None:
        while not resident.is_leaving:
            await resident.until_expired_or_leaving()
            await self._unload_if_expired(resident)

    async def _unload_if_expired(self, resident: Resident) -> None:
        async with self._turn:
            if resident.is_expired and not resident.is_leaving:
                await self._unload(resident)
                self._announce(
                    f"Idle: {resident.deployment.entry.name} is unloaded until asked for"
                )
