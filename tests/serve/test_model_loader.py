"""The loader's promises under racing requests, on virtual time and with stand-ins for workers."""

import asyncio
import contextlib
import math
import random
from types import SimpleNamespace

import pytest

from sdcpd.api_errors import ApiError
from sdcpd.config.settings import ModelSettings
from sdcpd.errors import UserError
from sdcpd.router.service import MAX_QUEUED
from sdcpd.serve.hosting.deployment import FaultCounts
from sdcpd.serve.hosting.memory_account import MemoryAccount
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.hosting.spare_preparer import IDLE_PERIOD_S, SparePreparer
from tests.support.virtual_time import run_virtually, virtually

NAMES = ("a", "b", "c", "large", "broken")
A, B, C, LARGE, BROKEN = (ModelSettings(model=name, name=name) for name in NAMES)
MODEL_BYTES = 100
# Memory for so many small models, with the share that is left to the machine.
ONE, TWO = 150, 250
IDLE_S = 5


class Deployment:
    """Takes a second to start, and another to save its KV."""

    def __init__(self, plan):
        self.plan = plan
        self.entry = plan.entry
        self.faults = FaultCounts()
        self.is_ready = False
        self.has_saved = False
        self.crash = asyncio.Event()

    def private_bytes(self):
        """Its weights are mapped, so the system goes on calling their memory available."""
        return 0

    async def run(self, on_ready):
        await asyncio.sleep(1)
        if self.entry == BROKEN:
            raise UserError("it is broken")
        self.is_ready = True
        on_ready()
        await self.crash.wait()
        raise RuntimeError("a bug")

    async def stop(self):
        self.is_ready = False
        await asyncio.sleep(1)
        self.has_saved = True


class Deployer:
    def __init__(self, memory_bytes):
        self.memory_bytes = memory_bytes
        self.live = []
        self.history = []
        self.num_busy = 0

    async def plan(self, entry, memory_bytes, held_gpu_bytes):
        await asyncio.sleep(1)
        return SimpleNamespace(
            entry=entry,
            context=1,
            needed_bytes=MODEL_BYTES * (2 if entry == LARGE else 1),
            needs_gpu_alone=entry.gpu_layers == "all",
        )

    def loader(self, idle_s):
        account = MemoryAccount(8, lambda: self.memory_bytes, lambda: 0)
        return ModelLoader(self, account, idle_s, lambda news: None, self._note_busy)

    def _note_busy(self, count):
        self.num_busy = count

    def loaded(self):
        return [deployment.entry for deployment in self.live]

    @contextlib.asynccontextmanager
    async def deploy(self, plan):
        assert plan.entry not in self.loaded()
        assert plan.needed_bytes + sum(d.plan.needed_bytes for d in self.live) <= self.memory_bytes
        deployment = Deployment(plan)
        self.live.append(deployment)
        self.history.append(deployment)
        try:
            yield deployment
        finally:
            deployment.is_ready = False
            await asyncio.sleep(1)
            self.live.remove(deployment)


@contextlib.asynccontextmanager
async def running_loader(idle_s=IDLE_S, memory_bytes=ONE):
    deployer = Deployer(memory_bytes)
    loader = deployer.loader(idle_s)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(loader.run())
        yield loader, deployer
        running.cancel()
    assert not deployer.live


async def answer(loader, entry, seconds, keep_s=None):
    async with loader.use(entry, keep_s) as deployment:
        assert deployment.entry == entry and deployment.is_ready
        await asyncio.sleep(seconds)
        assert deployment.is_ready, "the model was unloaded under a running answer"
        return deployment


@virtually
async def test_an_answer_that_begins_as_another_ends_is_not_taken_for_idleness():
    async with running_loader() as (loader, deployer):
        await answer(loader, A, 1)
        await answer(loader, A, 3 * IDLE_S)
        await asyncio.sleep(2 * IDLE_S)
        assert [deployment.has_saved for deployment in deployer.history] == [True]
        assert not deployer.live and not loader.loading


@virtually
async def test_requests_for_the_loaded_model_do_not_starve_one_for_another():
    async with running_loader() as (loader, _), asyncio.TaskGroup() as group:
        await answer(loader, A, 0)
        other = group.create_task(answer(loader, B, 0))
        for _ in range(30):
            group.create_task(answer(loader, A, 3))
            await asyncio.sleep(1)
        assert other.done()


@virtually
async def test_a_failed_swap_brings_the_old_model_back_and_faults_stay_counted():
    async with running_loader(idle_s=math.inf) as (loader, _):
        (await answer(loader, A, 0)).faults = FaultCounts(2)
        with pytest.raises(UserError, match="it is broken"):
            await answer(loader, BROKEN, 0)
        assert loader.is_available(A)
        loader.residents[A].deployment.faults = FaultCounts(1)
        assert loader.faults.failovers == 3


@virtually
async def test_models_stay_while_they_fit_and_the_longest_unused_makes_room():
    async with running_loader(math.inf, TWO) as (loader, deployer):
        for entry in (A, B, A, C):
            await answer(loader, entry, 1)
        assert deployer.loaded() == [A, C]
        await answer(loader, LARGE, 1)
        assert deployer.loaded() == [LARGE]


@virtually
async def test_an_idle_model_makes_room_before_a_busy_one_which_is_served_meanwhile():
    async with running_loader(math.inf, TWO) as (loader, deployer), asyncio.TaskGroup() as group:
        long = group.create_task(answer(loader, A, 100))
        await answer(loader, B, 10)
        other = group.create_task(answer(loader, C, 5))
        await asyncio.sleep(3.5)
        assert loader.loading.entry == C and loader.is_available(A)
        assert deployer.num_busy == 2
        await other
        assert deployer.loaded() == [A, C] and not long.done() and deployer.num_busy == 1


@virtually
async def test_two_models_never_share_a_gpu_whose_memory_is_not_counted():
    first, second = (ModelSettings(model=name, gpu_layers="all") for name in ("first", "second"))
    async with running_loader(math.inf, 10 * TWO) as (loader, deployer):
        for entry in (A, first, second):
            await answer(loader, entry, 1)
        assert deployer.loaded() == [A, second]


@virtually
async def test_a_request_can_say_how_long_its_model_stays():
    async with running_loader(IDLE_S, TWO) as (loader, deployer):
        await answer(loader, A, 0, keep_s=math.inf)
        await answer(loader, B, 0, keep_s=100)
        await asyncio.sleep(90)
        assert deployer.loaded() == [A, B] and loader.residents[B].seconds_left == 10
        await asyncio.sleep(1000)
        assert deployer.loaded() == [A]
        await loader.unload(A)
        assert not deployer.live and deployer.history[0].has_saved


@virtually
async def test_the_requests_that_wait_for_a_model_are_limited():
    async with running_loader() as (loader, deployer):
        requests = [answer(loader, A, 0) for _ in range(MAX_QUEUED + 1)]
        *served, refused = await asyncio.gather(*requests, return_exceptions=True)
        assert served == deployer.history * MAX_QUEUED
        assert isinstance(refused, ApiError) and refused.status == 429


@virtually
async def test_a_deployments_crash_ends_the_daemon():
    loader = Deployer(ONE).loader(math.inf)
    (await answer(loader, A, 0)).crash.set()
    with pytest.raises(RuntimeError, match="a bug"):
        await loader.run()


async def client(loader, dice):
    """Whole seconds make events coincide, and the extra turns of the loop shuffle their order."""
    for _ in range(6):
        await asyncio.sleep(dice.choice([0, 0, 1, IDLE_S, IDLE_S + 1]))
        for _ in range(dice.randrange(4)):
            await asyncio.sleep(0)
        entry = dice.choice([A, A, A, B, C, BROKEN])
        patience_s = dice.choice([None, None, 1, 2, 3, 4])
        try:
            async with asyncio.timeout(patience_s):
                if dice.random() < 0.1:
                    await loader.unload(entry)
                keep_s = dice.choice([None, None, 0, 2])
                await answer(loader, entry, dice.choice([0, 1, 2, 2 * IDLE_S]), keep_s)
        except TimeoutError:
            continue
        except UserError:
            assert entry == BROKEN


def test_every_request_is_served_whole_and_the_model_is_unloaded_after_the_last():
    async def scenario(dice):
        async with running_loader(memory_bytes=dice.choice([ONE, TWO])) as (loader, deployer):
            await asyncio.gather(*(client(loader, dice) for _ in range(dice.randint(1, 4))))
            await asyncio.sleep(100 * IDLE_S)
            assert not deployer.live and deployer.num_busy == 0
            assert all(each.has_saved or each.entry == BROKEN for each in deployer.history)

    for seed in range(200):
        print("seed", seed)
        run_virtually(scenario(random.Random(seed)))


def test_the_daemon_can_stop_at_any_moment_of_a_swap_and_leaves_no_deployment():
    async def scenario(stop_s):
        async with running_loader() as (loader, _):
            await answer(loader, A, 0)
            swap = asyncio.create_task(answer(loader, B, 0))
            await asyncio.sleep(stop_s)
        await asyncio.wait([swap])

    for half_seconds in range(1, 10):
        run_virtually(scenario(half_seconds / 2))


@virtually
async def test_one_spare_vocabulary_is_open_at_a_time_and_none_for_long():
    opened = []
    live = []

    @contextlib.asynccontextmanager
    async def open_preparer(entry):
        await asyncio.sleep(1)
        opened.append(entry)
        live.append(entry)
        try:
            yield entry
        finally:
            live.remove(entry)

    async def count_tokens(entry, seconds):
        async with spare.use(entry) as preparer:
            await asyncio.sleep(seconds)
            assert live == [preparer] == [entry]

    spare = SparePreparer(open_preparer)
    running = asyncio.create_task(spare.run())
    await asyncio.gather(count_tokens(A, 0), count_tokens(A, 5 * IDLE_PERIOD_S), count_tokens(B, 0))
    assert opened == [A, B] and live == [B]
    await asyncio.sleep(2 * IDLE_PERIOD_S + 1)
    assert not live
    running.cancel()
