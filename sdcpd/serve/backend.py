"""The daemon as the front end sees it."""

import contextlib
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from typing import TypeVar

import msgspec

from sdcpd.api.answers.encoder_client import EncoderClient
from sdcpd.api.answers.preparer_client import PreparerClient
from sdcpd.api.answers.served_model import ServedModel
from sdcpd.api_errors import ApiError
from sdcpd.config.catalogue import Catalogue, Listed
from sdcpd.config.settings import ModelSettings
from sdcpd.errors import UserError
from sdcpd.models.identity import ModelKind
from sdcpd.prompting.request import Json
from sdcpd.serve.hosting.deployment import Deployment
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.hosting.spare_preparer import SparePreparer
from sdcpd.serve.reports.metrics import Latencies, Scrape
from sdcpd.serve.reports.status import Health, StatusReport, report_status
from sdcpd.serve.resources import DaemonResources

# Each unknown name is logged once, and no more than this many of them.
MAX_WARNINGS = 100
MAX_LOGGED_NAME_LENGTH = 100
_KINDS = {"chat": "a chat model", "embedding": "an embedding model", "reranker": "a reranker"}
_SUGGESTED = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2:F16",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2:F16",
}

T = TypeVar("T")

log = logging.getLogger(__name__)


class Lifecycle(Enum):
    """How far the daemon has got. It takes requests only while it is SERVING."""

    STARTING = auto()
    SERVING = auto()
    STOPPING = auto()


class DaemonBackend:
    """Implements the front end's Backend: finds the model for a request, and reports on the daemon.

    Requests are taken only in the phase SERVING. The Daemon moves the phase.
    """

    def __init__(
        self,
        resources: DaemonResources,
        catalogue: Catalogue,
        loader: ModelLoader,
        spare_preparer: SparePreparer,
        latencies: Latencies,
    ) -> None:
        self.phase = Lifecycle.STARTING
        self._resources = resources
        self._catalogue = catalogue
        self._loader = loader
        self._spare_preparer = spare_preparer
        self._latencies = latencies
        self._last_asked = catalogue.default
        self._unknown_names: set[str] = set()

    def _chat_models(self) -> list[Deployment]:
        """Lists the chat models that are loaded or loading, the one last asked first."""
        residents = sorted(
            self._loader.residents.values(),
            key=lambda each: (each.deployment.entry != self._last_asked, -each.last_used),
        )
        return [each.deployment for each in residents if isinstance(each.deployment, Deployment)]

    @property
    def served(self) -> list[ServedModel]:
        return [deployment.served for deployment in self._chat_models() if deployment.is_ready]

    @contextlib.asynccontextmanager
    async def use(
        self, name: str | None, keep_s: float | None = None
    ) -> AsyncIterator[ServedModel]:
        entry = self._admit(name, "chat")
        async with _loading(entry, self._loader.use(entry, keep_s)) as deployment:
            if not isinstance(deployment, Deployment):
                raise _wrong_kind(entry.name, deployment.plan.file.kind, "chat")
            if problem := self._log_problem() or deployment.problem:
                raise ApiError(problem, status=503)
            self._last_asked = entry
            yield deployment.served

    @contextlib.asynccontextmanager
    async def use_encoder(
        self, name: str | None, kind: ModelKind, keep_s: float | None = None
    ) -> AsyncIterator[EncoderClient]:
        entry = self._admit(name, kind)
        async with _loading(entry, self._loader.use(entry, keep_s)) as deployment:
            if isinstance(deployment, Deployment) or deployment.plan.file.kind != kind:
                raise _wrong_kind(entry.name, deployment.plan.file.kind, kind)
            yield deployment.encoder

    @contextlib.asynccontextmanager
    async def use_text(self, name: str | None) -> AsyncIterator[PreparerClient]:
        """Yields the preparer of the model that would answer under this name, loaded or not."""
        entry = self._admit(name, None)
        if self._loader.is_available(entry):
            async with self._loader.use(entry) as deployment:
                if isinstance(deployment, Deployment):
                    yield deployment.served.preparer
                    return
        async with _loading(entry, self._spare_preparer.use(entry)) as preparer:
            yield preparer

    async def load(self, name: str, keep_s: float | None) -> None:
        entry = self._admit(name, None)
        async with _loading(entry, self._loader.use(entry, keep_s)):
            pass

    def _admit(self, name: str | None, kind: ModelKind | None) -> ModelSettings:
        """Finds a request's model, and refuses one of the wrong kind early if its file tells."""
        if self.phase == Lifecycle.STARTING:
            raise ApiError("The model is still loading.", status=503)
        if self.phase == Lifecycle.STOPPING:
            raise ApiError("The server is shutting down.", status=503)
        model = self._catalogue.find(name)
        if model is None:
            model = self._default_for(kind or "chat")
            self._warn_of_unknown(name, model.name)
        if kind and (actual := model.kind) and actual != kind:
            raise _wrong_kind(model.name, actual, kind)
        return model.entry

    def _default_for(self, kind: ModelKind) -> Listed:
        models = self._catalogue.listed()
        if kind == "chat" or models[0].kind == kind:
            return models[0]
        # Vectors of two models cannot be compared, so a pull must never change which one answers.
        fitting = [model for model in models if model.kind == kind]
        if len(fitting) == 1:
            return fitting[0]
        advice = f"Run `sdcpd pull {_SUGGESTED[kind]}` to get one."
        if fitting:
            advice = f"Choose from {', '.join(model.name for model in fitting)}."
        message = f"`model` must name {_KINDS[kind]}. {advice}"
        raise ApiError(message, "model", code="unsupported_parameter")

    def _warn_of_unknown(self, name: str | None, instead: str) -> None:
        name = (name or "")[:MAX_LOGGED_NAME_LENGTH]
        if name and name not in self._unknown_names and len(self._unknown_names) < MAX_WARNINGS:
            self._unknown_names.add(name)
            log.warning("No model is named %a, so %s answers to that name.", name, instead)

    def health(self) -> Health:
        """Sums up the daemon's state. It is never "ok" while `use` would answer with a 503."""
        if self.phase == Lifecycle.STOPPING:
            return "stopping"
        ready = [deployment for deployment in self._chat_models() if deployment.is_ready]
        if self.phase == Lifecycle.STARTING or (self._loader.loading and not ready):
            return "loading"
        if self._problem():
            return "failing"
        return "ok" if all(deployment.has_verifier for deployment in ready) else "recovering"

    def _problem(self) -> str | None:
        """Says why requests fail until someone puts it right, or None if they do not."""
        problems = [self._log_problem(), *(each.problem for each in self._chat_models())]
        return next(filter(None, problems), None)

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
            self.health(), self._problem(), self._chat_models(), self._loader, self._resources
        )

    async def clear_cache(self) -> None:
        await self._resources.clear_cache(self._live_logs)

    async def collect_logs(self) -> None:
        await self._resources.collect_logs(self._live_logs)

    def _live_logs(self) -> set[str]:
        return {key for deployment in self._chat_models() for key in deployment.router.live_logs}


def _wrong_kind(name: str, actual: ModelKind, wanted: ModelKind) -> ApiError:
    message = f"{name} is {_KINDS[actual]}, and this route needs {_KINDS[wanted]}."
    return ApiError(message, "model", code="unsupported_parameter")


@contextlib.asynccontextmanager
async def _loading(entry: ModelSettings, use: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Enters `use`, and turns a failure to load into the client's error."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            loaded = await stack.enter_async_context(use)
        except UserError as error:
            # Not a 5xx, which clients would retry, each time unloading a model that works.
            message = f"{entry.name} could not be loaded: {error}"
            raise ApiError(message, "model", status=422, code="model_not_loaded") from None
        yield loaded
