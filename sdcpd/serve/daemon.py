"""`sdcpd serve`: the life of the process, from its start to its stop."""

import asyncio
import contextlib
import gc
import logging
import math
import signal

from sdcpd.api.access import is_loopback
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.settings import Config
from sdcpd.errors import ConfigurationError
from sdcpd.planning.hardware import available_bytes
from sdcpd.planning.worker_plan import SAVE_LIMIT_S
from sdcpd.serve.backend import DaemonBackend, Lifecycle
from sdcpd.serve.hosting.deployer import Deployer
from sdcpd.serve.hosting.memory_account import MemoryAccount
from sdcpd.serve.hosting.model_library import ModelLibrary
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.hosting.spare_preparer import SparePreparer
from sdcpd.serve.listening import open_front_end, tls_context
from sdcpd.serve.notify import Notifier
from sdcpd.serve.reports.metrics import Latencies
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.startup import Signals
from sdcpd.tasks import first_of

LOG_COLLECTION_S = 60
# How long running answers get to finish after SIGTERM. The units' TimeoutStopSec allows for this,
# and for the saving of KV that follows.
DRAIN_S = 30
# Someone is waiting at the terminal after Ctrl-C, so saving gets less time than after SIGTERM.
INTERRUPTED_SAVE_LIMIT_S = 3

log = logging.getLogger(__name__)


class Daemon:
    """Starts the parts of the `serve` process in order, and stops them in the opposite order.

    Constructing it checks the configuration and touches nothing else. The front end listens before
    the first model loads, so that /health can say so, and the store outlives every worker.
    """

    def __init__(self, config: Config) -> None:
        if not (is_loopback(config.host) or config.api_keys or config.allow_unauthenticated):
            raise ConfigurationError(
                f"On {config.host}, anyone who can reach this machine could use the model. Set "
                "SDCPD_API_KEYS, or SDCPD_ALLOW_UNAUTHENTICATED=true if that is what you want."
            )
        if config.sdcp_host in ("0.0.0.0", "::"):
            raise ConfigurationError(
                "sdcp_host must be the address or name that other hosts use for this one."
            )
        self._config = config
        self._tls = tls_context(config)
        self._catalogue = Catalogue(config)
        self._notifier = Notifier()

    async def run(self, signals: Signals) -> None:
        async with contextlib.AsyncExitStack() as exit_stack:
            resources = DaemonResources(self._config, exit_stack)
            await resources.close_abandoned_logs()
            latencies = Latencies()
            deployer = Deployer(resources, latencies, self._announce)
            loader = ModelLoader(
                deployer,
                MemoryAccount(
                    self._config.max_loaded_models, available_bytes, resources.reserved_cache_bytes
                ),
                60 * self._config.idle_minutes or math.inf,
                self._announce,
                resources.core_share.set_busy_models,
            )
            spare_preparer = SparePreparer(deployer.open_preparer)
            backend = DaemonBackend(resources, self._catalogue, loader, spare_preparer, latencies)
            library = ModelLibrary(self._config, self._catalogue, loader)
            url = await open_front_end(backend, library, resources, self._tls, exit_stack)
            await first_of(
                loader.run(),
                spare_preparer.run(),
                self._start(backend, loader, url),
                self._stop_when_signalled(backend, loader, signals),
                self._notifier.run(),
                resources.run(),
                resources.prefix_cache.run(),
            )

    def _announce(self, news: str) -> None:
        log.info("%s", news)
        self._notifier.status(news)

    async def _start(self, backend: DaemonBackend, loader: ModelLoader, url: str) -> None:
        """Loads the default model, and from then on deletes old commit logs."""
        async with loader.use(self._catalogue.default):
            backend.phase = Lifecycle.SERVING
        self._catalogue.say_what_is_not_inherited()
        gc.freeze()  # a full collection of everything imported would stall every stream
        log.info("Ready: the API is at %s/v1, and the page at %s/", url, url)
        self._notifier.ready()
        while True:
            await backend.collect_logs()
            await asyncio.sleep(LOG_COLLECTION_S)

    async def _stop_when_signalled(
        self, backend: DaemonBackend, loader: ModelLoader, signals: Signals
    ) -> None:
        """Winds down at a signal. A second one ends the waiting for answers and for saving."""
        number = await signals.get()
        backend.phase = Lifecycle.STOPPING
        self._notifier.stopping()
        await first_of(_wind_down(loader, number), signals.get())


async def _wind_down(loader: ModelLoader, signal_number: int) -> None:
    if signal_number == signal.SIGTERM:
        await first_of(loader.drain(), asyncio.sleep(DRAIN_S))
        await loader.save_and_stop(SAVE_LIMIT_S)
    else:
        await loader.save_and_stop(INTERRUPTED_SAVE_LIMIT_S)
