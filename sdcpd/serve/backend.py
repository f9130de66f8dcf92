"""The daemon as the front end sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from typing import TypeVar

import msgspec

from sdcpd.api.answers.encoder_client import EncoderClient
from sdcpd.api.answers.preparer_client import PreparerClient
from sdcpd.api.answers.served_model import ServedModel
from sdcpd.api_errors import ApiError, status_of
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.listed import Listed
from sdcpd.config.model_defaults import with_settings
from sdcpd.errors import UserError
from sdcpd.models.held_file import FileChanged
from sdcpd.models.identity import ModelKind
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.prompting.defaults import ModelDefaults
from sdcpd.prompting.request import Json
from sdcpd.serve.hosting.deployer import AnyDeployment
from sdcpd.serve.hosting.deployment import Deployment
from sdcpd.serve.hosting.hosted_model import SERVING
from sdcpd.serve.hosting.model_finder import ModelFinder, ModelVersion, wrong_kind
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.hosting.spare_preparer import SparePreparer
from sdcpd.serve.hosting.widening import widened
from sdcpd.serve.reports.metrics import Latencies, Scrape
from sdcpd.serve.reports.status import Health, StatusReport, report_status
from sdcpd.serve.resources import DaemonResources

# For a model's pull, the answers that are in its way, and its load.
WAIT_LIMIT_S = 3600
DRAIN_POLL_S = 0.02
_STOPPING = "The server is shutting down."

T = TypeVar("T")
Use = Callable[[ModelVersion], AbstractAsyncContextManager[T]]


class Lifecycle(Enum):
    """How far the daemon has got. It refuses requests only while it is STOPPING."""

    # Requests wait for the default model.
    STARTING = auto()
    SERVING = auto()
    # It is stopping, and answers only the connections that it has. Others wait for the next daemon.
    HANDING_OVER = auto()
    STOPPING = auto()


class DaemonBackend:
    """Implements the front end's Backend: gets the model for a request, and reports on the daemon.

    The Daemon ends the phase SERVING.
    """

    def __init__(
        self,
        resources: DaemonResources,
        catalogue: Catalogue,
        finder: ModelFinder,
        loader: ModelLoader,
        spare_preparer: SparePreparer,
        latencies: Latencies,
        call_memory: CallMemory,
    ) -> None:
        self.call_memory = call_memory
        self.phase = Lifecycle.STARTING
        self._resources = resources
        self._catalogue = catalogue
        self._finder = finder
        self._loader = loader
        self._spare_preparer = spare_preparer
        self._latencies = latencies
        self._last_asked = ""
        self._has_started = asyncio.Event()
        # The time limits of the requests that do not have their models yet.
        self._waits: set[asyncio.Timeout] = set()

    async def start(self) -> None:
        """Loads the default model, and lets the requests go on that wait. Raises UserError."""
        try:
            model, _ = await self._finder.choose("", None)
            _, version = await self._version_of(model, "", None)
            async with self._loader.use(version):
                if self.phase == Lifecycle.STARTING:
                    self.phase = Lifecycle.SERVING
                self._has_started.set()
        except UserError:
            self.refuse_requests()
            raise

    def check_serving(self) -> None:
        if self.phase == Lifecycle.STOPPING:
            raise ApiError(_STOPPING, status=503)

    async def drain(self) -> None:
        """Waits until no request holds a model, or waits for one."""
        while self._waits or any(model.holders for model in self._loader.models):
            await asyncio.sleep(DRAIN_POLL_S)

    def refuse_requests(self) -> None:
        """Gives a 503 to new requests, and to those that still wait for their models."""
        self.phase = Lifecycle.STOPPING
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    def _chat_models(self) -> list[Deployment]:
        """Lists the chat models that are loaded or loading, the one last asked first."""
        models = sorted(
            self._loader.in_memory,
            key=lambda each: (each.name != self._last_asked, -each.last_used),
        )
        return [each.deployment for each in models if isinstance(each.deployment, Deployment)]

    @property
    def served(self) -> list[ServedModel]:
        return [deployment.served for deployment in self._chat_models() if deployment.is_ready]

    @contextlib.asynccontextmanager
    async def use(
        self, name: str | None, keep_s: float | None = None
    ) -> AsyncIterator[ServedModel]:
        async with self._loaded(name, "chat", keep_s) as (model, deployment):
            if not isinstance(deployment, Deployment):
                raise wrong_kind(model.name, deployment.plan.file.kind, "chat")
            if problem := self._log_problem() or deployment.problem:
                raise ApiError(problem, status=503)
            self._last_asked = deployment.entry.name
            served = deployment.served
            yield served.named(model.name, _defaults_for(model, served.preparer))

    @contextlib.asynccontextmanager
    async def use_encoder(
        self, name: str | None, kind: ModelKind, keep_s: float | None = None, context: int = 0
    ) -> AsyncIterator[EncoderClient]:
        def use(version: ModelVersion) -> AbstractAsyncContextManager[AnyDeployment]:
            return self._loader.use(widened(version, context) if context else version, keep_s)

        async with self._holding(name, kind, use) as (model, deployment):
            if isinstance(deployment, Deployment) or deployment.plan.file.kind != kind:
                raise wrong_kind(model.name, deployment.plan.file.kind, kind)
            yield deployment.encoder

    @contextlib.asynccontextmanager
    async def use_text(self, name: str | None) -> AsyncIterator[PreparerClient]:
        """Gives the preparer of the model that would answer under this name, loaded or not."""
        async with self._holding(name, None, self._preparer_of) as (model, preparer):
            yield preparer.under(_defaults_for(model, preparer))

    @contextlib.asynccontextmanager
    async def _preparer_of(self, version: ModelVersion) -> AsyncIterator[PreparerClient]:
        if self._loader.is_available(version):
            async with self._loader.use(version) as deployment:
                if isinstance(deployment, Deployment):
                    yield deployment.served.preparer
                    return
        async with self._spare_preparer.use(version) as preparer:
            yield preparer

    async def load(self, name: str, keep_s: float | None) -> None:
        async with self._loaded(name, None, keep_s):
            pass

    def _loaded(
        self, name: str | None, kind: ModelKind | None, keep_s: float | None
    ) -> AbstractAsyncContextManager[tuple[Listed, AnyDeployment]]:
        return self._holding(name, kind, lambda version: self._loader.use(version, keep_s))

    @contextlib.asynccontextmanager
    async def _holding(
        self, name: str | None, kind: ModelKind | None, use: Use[T]
    ) -> AsyncIterator[tuple[Listed, T]]:
        """Finds a request's model, and enters `use` with it. Raises ApiError."""
        self.check_serving()
        async with contextlib.AsyncExitStack() as stack:
            async with self._waiting():
                await self._has_started.wait()
                held = await self._enter(name or "", kind, use, stack)
            yield held

    @contextlib.asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(WAIT_LIMIT_S) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.remove(wait)
        except TimeoutError:
            too_long = f"The model was not ready within {WAIT_LIMIT_S // 60} minutes."
            is_stopping = self.phase == Lifecycle.STOPPING
            raise ApiError(_STOPPING if is_stopping else too_long, status=503) from None

    async def _enter(
        self, name: str, kind: ModelKind | None, use: Use[T], stack: contextlib.AsyncExitStack
    ) -> tuple[Listed, T]:
        model, version = await self._finder.choose(name, kind)
        try:
            if version is None:
                model, version = await self._version_of(model, name, kind)
            try:
                return model, await stack.enter_async_context(use(version))
            except FileChanged:  # It was replaced while this request waited.
                model, _ = await self._finder.choose(name, kind)
                model, version = await self._version_of(model, name, kind)
                return model, await stack.enter_async_context(use(version))
        except UserError as error:
            message = f"{model.name} could not be loaded: {error}"
            raise ApiError(
                message, "model", status=status_of(error), code="model_not_loaded"
            ) from None

    async def _version_of(
        self, model: Listed, name: str, kind: ModelKind | None
    ) -> tuple[Listed, ModelVersion]:
        """Identifies a model, after pulling it if it is not here. Raises UserError."""
        try:
            if model.path is None:
                await self._finder.pull(model)
                # The pull may have settled its quantisation, and with that its name.
                model, _ = await self._finder.choose(name, kind)
            return model, await self._finder.loadable_version_of(model)
        except UserError:
            # Until a sound file takes its place, the one that was loaded is still the model.
            for loaded in reversed(self._loader.models):
                if loaded.version.entry == model.loaded_as and loaded.state in SERVING:
                    return model, loaded.version
            raise

    def health(self) -> Health:
        """Says whether the daemon can answer.

        A model's trouble counts only if it is the default, and no other loaded chat model is sound.
        """
        if self.phase != Lifecycle.SERVING:
            return "loading" if self.phase == Lifecycle.STARTING else "stopping"
        if self._problem():
            return "failing"
        return "recovering" if self._troubled_default() else "ok"

    def _troubled_default(self) -> Deployment | None:
        ready = [deployment for deployment in self._chat_models() if deployment.is_ready]
        if any(deployment.has_verifier for deployment in ready):
            return None
        default = self._catalogue.default.name
        return next((deployment for deployment in ready if deployment.entry.name == default), None)

    def _problem(self) -> str | None:
        """Says why requests fail until someone puts it right, or None if they do not."""
        default = self._troubled_default()
        return self._log_problem() or (default.problem if default else None)

    def _log_problem(self) -> str | None:
        failure = self._resources.logs.failure
        return f"Requests fail because {failure}." if failure else None

    def status(self) -> Json:
        report: Json = msgspec.to_builtins(self._report())
        return report

    def metrics(self) -> bytes:
        scrape = Scrape(self._report(), self._loader.faults, self._chat_models(), self._latencies)
        return scrape.render()

    def _report(self) -> StatusReport:
        return report_status(
            self.health(),
            self._problem(),
            self._chat_models(),
            self._loader,
            self._resources,
            self._catalogue.default.name,
        )

    async def clear_cache(self) -> None:
        await self._resources.clear_cache(self._live_logs)

    async def collect_logs(self) -> None:
        await self._resources.collect_logs(self._live_logs)

    def _live_logs(self) -> set[str]:
        return {key for deployment in self._chat_models() for key in deployment.router.live_logs}


def _defaults_for(model: Listed, preparer: PreparerClient) -> ModelDefaults:
    return with_settings(preparer.defaults, model.entry, model.modelfile)
