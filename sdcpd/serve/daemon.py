"""`sdcpd serve`: the life of the process, from its start to its stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sdcpd.config.catalogue import Catalogue
from sdcpd.config.reading import ConfigSource, Reading
from sdcpd.config.settings import Config
from sdcpd.planning.graphics_cards import advice_on_unused_gpu
from sdcpd.planning.hardware import available_bytes
from sdcpd.planning.worker_plan import SAVE_LIMIT_S
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.prompting.request import Json
from sdcpd.serve.backend import DaemonBackend, Lifecycle
from sdcpd.serve.held_sockets import HeldSockets
from sdcpd.serve.hosting.deployer import Deployer
from sdcpd.serve.hosting.memory_account import MemoryAccount, promised_bytes
from sdcpd.serve.hosting.model_finder import ModelFinder
from sdcpd.serve.hosting.model_library import ModelLibrary
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.hosting.spare_preparer import SparePreparer
from sdcpd.serve.listening import ClientPort
from sdcpd.serve.notify import Notifier
from sdcpd.serve.reloading import Reloader
from sdcpd.serve.reports.metrics import Latencies
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.service_folders import say_what_is_unseen
from sdcpd.serve.startup import Signals
from sdcpd.tasks import first_of

LOG_COLLECTION_S = 60
# Someone is waiting at the terminal after Ctrl-C, so saving gets less time than after SIGTERM.
INTERRUPTED_SAVE_LIMIT_S = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Hosting:
    """The parts that find, load and unload models."""

    backend: DaemonBackend
    library: ModelLibrary
    loader: ModelLoader
    spare_preparer: SparePreparer
    reloader: Reloader


class Daemon:
    """Starts the parts of the `serve` process in order, and stops them in the opposite order.

    Constructing it checks the configuration and touches nothing else. The front end listens before
    the first model loads, so that /health can say so, and the store outlives every worker.
    """

    def __init__(
        self,
        config: Config,
        source: ConfigSource,
        with_default_model: Callable[[Reading], Config],
        held: HeldSockets,
        resumes: bool,
    ) -> None:
        """`config` is what `source` gave at the start, with the choices that it leaves made.

        `with_default_model` completes a later reading, which may name no model. Unless it
        `resumes`, the background responses that an earlier daemon left are kept for a later one.
        """
        self._config = held.placed(config)
        self._source = source
        self._resumes = resumes
        self._with_default_model = with_default_model
        self._notifier = Notifier()
        self._port = ClientPort(self._config, held, self._notifier)
        self._catalogue = Catalogue(self._config)

    async def run(self, signals: Signals) -> None:
        async with contextlib.AsyncExitStack() as exit_stack:
            resources = DaemonResources(self._config, exit_stack)
            await resources.close_abandoned_logs()
            parts = self._hosting(resources, exit_stack)
            reload = partial(self._reload, parts.reloader)
            url = await self._port.open(parts.backend, parts.library, reload, resources, exit_stack)
            await first_of(
                # It comes first, so that it is cancelled before the sessions are.
                self._port.responses.run(),
                parts.loader.run(),
                parts.library.run(),
                parts.spare_preparer.run(),
                self._start(parts.backend, url),
                self._stop_when_signalled(parts, resources, signals),
                self._notifier.run(),
                resources.run(),
                resources.prefix_cache.run(),
            )

    def _hosting(
        self, resources: DaemonResources, exit_stack: contextlib.AsyncExitStack
    ) -> _Hosting:
        config, catalogue = self._config, self._catalogue

        def plannable_bytes() -> int:
            """Counts as free what comes and goes, so that a model gets the same at each load."""
            is_cache_counted = config.cache_memory != "auto"
            cached = 0 if is_cache_counted else resources.prefix_cache.index.memory.used_bytes
            preparing = spare_preparer.private_bytes() + call_memory.held_bytes()
            return available_bytes() + cached + preparing

        latencies = Latencies()
        finder = ModelFinder(config, catalogue, self._announce)
        exit_stack.push_async_callback(finder.close)
        account = MemoryAccount(
            config.max_loaded_models, plannable_bytes, resources.reserved_cache_bytes
        )
        call_memory: CallMemory = CallMemory(
            lambda: available_bytes() - promised_bytes(loader.in_memory)
        )
        new_deployer = partial(Deployer, observer=latencies, call_memory=call_memory)
        deployer = new_deployer(resources, catalogue, finder)
        spare_preparer: SparePreparer = SparePreparer(deployer.open_preparer)
        loader: ModelLoader = ModelLoader(
            deployer,
            account,
            config.idle_s,
            self._announce,
            resources.core_share.set_busy_models,
        )
        backend = DaemonBackend(
            resources, catalogue, finder, loader, spare_preparer, latencies, call_memory
        )
        library = ModelLibrary(config, catalogue, finder, loader)
        reloader = Reloader(
            self._source,
            self._with_default_model,
            backend,
            resources,
            self._port,
            finder,
            loader,
            new_deployer,
            self._announce,
        )
        return _Hosting(backend, library, loader, spare_preparer, reloader)

    async def _reload(self, reloader: Reloader) -> Json:
        with self._notifier.reloading():
            return await reloader.reload()

    def _announce(self, news: str) -> None:
        log.info("%s", news)
        self._notifier.status(news)

    async def _start(self, backend: DaemonBackend, url: str) -> None:
        """Loads the default model, and from then on deletes old commit logs."""
        # A full collection of everything imported would stall every stream. What is frozen is never
        # collected, so no model may be loaded yet.
        gc.freeze()
        if found := self._catalogue.describe_found():
            log.info("Models that are served in place: %s", found)
        say_what_is_unseen(self._config, self._catalogue.findings.problems)
        await backend.start()
        if self._resumes:
            self._port.responses.resume()
        wants_gpu = self._catalogue.default.entry.gpu_layers == "auto"
        if wants_gpu and (advice := await asyncio.to_thread(advice_on_unused_gpu)):
            log.warning("%s", advice)
        self._catalogue.say_what_is_not_inherited()
        log.info("Ready: the API is at %s/v1, and the page at %s/", url, url)
        self._notifier.ready()
        while True:
            await backend.collect_logs()
            await asyncio.sleep(LOG_COLLECTION_S)

    async def _stop_when_signalled(
        self, parts: _Hosting, resources: DaemonResources, signals: Signals
    ) -> None:
        """Winds down at a signal. A second one ends the waiting for answers and for saving."""
        number = await signals.get()
        self._port.responses.suspend()
        backend, stop_s = parts.backend, resources.config.stop_seconds
        backend.phase = Lifecycle.HANDING_OVER if self._port.hand_over() else Lifecycle.STOPPING
        self._notifier.stopping(stop_s)
        await first_of(self._wind_down(parts, number, stop_s), signals.get())
        backend.refuse_requests()

    async def _wind_down(self, parts: _Hosting, signal_number: int, stop_s: float) -> None:
        is_gentle = signal_number == signal.SIGTERM
        if is_gentle:
            await first_of(self._drain(parts.backend), asyncio.sleep(stop_s))
        parts.backend.refuse_requests()
        await parts.loader.save_and_stop(SAVE_LIMIT_S if is_gentle else INTERRUPTED_SAVE_LIMIT_S)

    async def _drain(self, backend: DaemonBackend) -> None:
        if backend.phase == Lifecycle.HANDING_OVER:
            await self._port.drain()
        await backend.drain()
