"""Turns a configured model into a Deployment: fetches its files, lays it out and wires it up."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, replace

from sdcpd.api.answers.answer import Observer
from sdcpd.api.answers.preparer_client import PreparerClient
from sdcpd.api.answers.served_model import ServedModel
from sdcpd.api.answers.sight import Sight
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.model_defaults import defaults_of
from sdcpd.config.settings import Config, ModelSettings
from sdcpd.errors import UserError
from sdcpd.models.drafters import advice_to_pull, auto_drafters
from sdcpd.models.held_file import HeldFile, check_unchanged
from sdcpd.models.identity import ModelFile, ModelKind
from sdcpd.models.store import ModelStore
from sdcpd.objects.shared_memory import SharedMemory
from sdcpd.planning.encoder_plan import EncoderPlan, context_for, needed_bytes, plan_encoder
from sdcpd.planning.image_encoder_plan import plan_image_encoder
from sdcpd.planning.layout import Layout, lay_out
from sdcpd.planning.projector_placement import place_projector
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.prompting.defaults import ModelDefaults
from sdcpd.protocol.messages import Rule
from sdcpd.router.contracts import Target
from sdcpd.router.service import Router
from sdcpd.serve.encoders.deployment import EncoderDeployment
from sdcpd.serve.encoders.images import ImageEncoderSupervisor
from sdcpd.serve.hosting.deployment import Deployment, DeploymentPlan
from sdcpd.serve.hosting.gpu_gauge import GpuGauge, GpuUse
from sdcpd.serve.hosting.model_finder import ModelFinder, ModelVersion
from sdcpd.serve.hosting.worker_factory import HeldFiles, WorkerFactory
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.vocabulary_server import VocabularyServer
from sdcpd.store import Store
from sdcpd.transport.client import Client
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Routes

AnyPlan = DeploymentPlan | EncoderPlan
AnyDeployment = Deployment | EncoderDeployment

log = logging.getLogger(__name__)


class Deployer:
    """Builds deployments from the daemon's resources, in two steps.

    `plan` does whatever is slow or likely to be refused, and disturbs no loaded model. `deploy`
    takes ports and shared memory, and gives them all back when its block is left.
    """

    def __init__(
        self,
        resources: DaemonResources,
        catalogue: Catalogue,
        finder: ModelFinder,
        observer: Observer,
        call_memory: CallMemory,
    ) -> None:
        self._resources = resources
        self._store = ModelStore(resources.config.models_path)
        self._catalogue = catalogue
        self._finder = finder
        self._observer = observer
        self._call_memory = call_memory
        self._gpu_gauge = GpuGauge()
        # How each chat model was last laid out, by its name.
        self._layouts: dict[str, Layout] = {}
        self._paths_of_encoders_in_use: set[Path] = set()

    @property
    def _config(self) -> Config:
        return self._resources.config

    async def plan(
        self,
        version: ModelVersion,
        memory_bytes: Callable[[], int],
        gpu_use: Callable[[], GpuUse],
    ) -> AnyPlan:
        """Decides how a model will run, and pulls the drafters that it lacks.

        `memory_bytes` is asked only after the pulls, since memory may change while they last.
        """
        entry, target = version.entry, version.file
        if target.kind != "chat":
            self._paths_of_encoders_in_use.add(Path(target.path))
            gpu = await self._gpu_gauge.measure(gpu_use) if entry.gpu_layers else None
            return await asyncio.to_thread(
                plan_encoder,
                self._config,
                entry,
                target,
                memory_bytes=memory_bytes(),
                gpu_memory=lambda: gpu,
                taken_gpu_bytes=gpu_use().most_bytes,
            )
        files = [target, *await self._drafters(entry, target)]
        defaults = await self._defaults(version)
        wants_gpu = entry.gpu_layers or (files[1:] and entry.draft_gpu_layers)
        gpu = await self._gpu_gauge.measure(gpu_use) if wants_gpu else None
        layout = self._layouts[entry.name] = await asyncio.to_thread(
            lay_out,
            self._config,
            entry,
            files,
            cached_bytes=self._resources.prefix_cache.index.memory.used_bytes,
            memory_bytes=memory_bytes(),
            gpu_memory=lambda: gpu,
            encoder_needs=self._encoder_needs,
            earlier=self._layouts.get(entry.name),
            projector=place_projector(entry, version.projector) if version.projector else None,
        )
        if version.why_blind:
            log.warning("%s takes no images. %s", entry.name, version.why_blind)
            layout = replace(layout, why_blind=version.why_blind)
        return DeploymentPlan(**asdict(layout), entry=entry, defaults=defaults)

    async def _drafters(self, entry: ModelSettings, target: ModelFile) -> list[ModelFile]:
        if entry.drafts == "auto":
            found = await asyncio.to_thread(self._catalogue.found_files)
            drafters = await asyncio.to_thread(auto_drafters, self._store, target, found)
            if not drafters and (advice := advice_to_pull(target)):
                log.warning("%s", advice)
            return drafters
        drafters = []
        for spec in entry.named_drafts:
            try:
                drafters.append(await self._finder.obtain(spec))
            except UserError as error:
                if not entry.are_drafts_optional:
                    raise
                log.warning("%s does not draft: %s", spec, error)
        return drafters

    async def _defaults(self, version: ModelVersion) -> ModelDefaults:
        try:
            path = Path(version.file.path)
            return await asyncio.to_thread(defaults_of, version.entry, path, version.modelfile)
        except UserError:
            check_unchanged(version.file)  # That would be the better explanation.
            raise

    def _encoder_needs(self) -> list[int]:
        """Lists what the listed encoders need, the most first: one of each kind, and each alone."""
        if self._config.max_loaded_models == 1:
            return []
        needs: dict[ModelKind, list[int]] = {"embedding": [], "reranker": []}
        for model in self._catalogue.listed():
            # Other programs' folders may hold many that nobody will ask for.
            is_likely = model.is_chosen or model.path in self._paths_of_encoders_in_use
            if model.path and is_likely and model.kind in needs:
                with contextlib.suppress(UserError, OSError):
                    file = self._store.identify_file(model.path, model.name)
                    context = context_for(model.entry, file.outline)
                    needs[file.kind].append(needed_bytes(file, context))
        both = sum(max(amounts, default=0) for amounts in needs.values())
        return sorted({both, *needs["embedding"], *needs["reranker"]} - {0}, reverse=True)

    @contextlib.asynccontextmanager
    async def open_preparer(self, version: ModelVersion) -> AsyncIterator[PreparerClient]:
        """Loads a model's vocabulary and template, and none of its weights. Raises UserError."""
        defaults = await self._defaults(version)
        context = context_for(version.entry, version.file.outline)
        _free_closed_models()
        with contextlib.closing(HeldFile(version.file.base)) as held:
            preparer = PreparerClient(held.current, context, defaults, self._call_memory)
            async with preparer.running():
                yield preparer

    def deploy(self, plan: AnyPlan) -> AbstractAsyncContextManager[AnyDeployment]:
        """Builds a deployment for a block, with its workers yet to start. Raises UserError."""
        _free_closed_models()
        if isinstance(plan, EncoderPlan):
            return self._deploy_encoder(plan)
        return self._deploy_chat_model(plan)

    @contextlib.asynccontextmanager
    async def _deploy_encoder(self, plan: EncoderPlan) -> AsyncIterator[EncoderDeployment]:
        plan = dataclasses.replace(plan, core_share=self._resources.core_share.descriptor)
        with contextlib.closing(HeldFile(plan.file)) as held:
            yield EncoderDeployment(plan, held.current)

    @contextlib.asynccontextmanager
    async def _deploy_chat_model(self, plan: DeploymentPlan) -> AsyncIterator[Deployment]:
        resources = self._resources
        target = plan.file
        async with contextlib.AsyncExitStack() as exit_stack:
            files = HeldFiles(plan, exit_stack)
            target_file = partial(files.current, target.base)
            preparer = PreparerClient(target_file, plan.context, plan.defaults, self._call_memory)
            await exit_stack.enter_async_context(preparer.running())
            workers = WorkerFactory(resources, plan, files, exit_stack)
            verifier = workers.supervisor(Role.VERIFIER, "verifier", plan.target)
            drafters = workers.drafters()
            arenas = exit_stack.enter_context(contextlib.closing(SharedMemory(workers.arenas)))
            store = Store(resources.logs, arenas, resources.prefix_cache)
            router = Router(
                Target(target.digest, target.tokenizer_digest, target.vocabulary_size),
                workers.registry,
                store,
                exit_stack.enter_context(contextlib.closing(Client(resources.credentials))),
                plan.sessions,
                secrets.token_bytes,
                forced_rule=None if self._config.rule == "auto" else Rule(int(self._config.rule)),
                preferred_verifier=verifier.uri,
            )
            vocabulary = VocabularyServer(target.tokenizer_digest, target_file)
            routes = store.routes() + router.routes() + vocabulary.routes()
            exit_stack.enter_context(resources.dispatcher.serving(Routes(routes), workers.include))
            images = self._image_encoder(plan, target_file, router, exit_stack)
            saved_rows = resources.prefix_cache.image_rows
            sight = Sight(preparer, images.client, saved_rows) if images else None
            name = plan.entry.name
            served = ServedModel(name, router, preparer, self._observer, sight, plan.why_blind)
            yield Deployment(plan, served, router, verifier, drafters, images)

    def _image_encoder(
        self,
        plan: DeploymentPlan,
        target_file: Callable[[], Awaitable[ModelFile]],
        router: Router,
        exit_stack: contextlib.AsyncExitStack,
    ) -> ImageEncoderSupervisor | None:
        if (projector := plan.projector) is None:
            return None
        cores, name = self._resources.core_share, plan.entry.name
        held = exit_stack.enter_context(contextlib.closing(HeldFile(projector.file)))
        return ImageEncoderSupervisor(
            plan_image_encoder(self._config, name, plan.file, projector, cores.descriptor),
            target_file,
            held.current,
            cores,
            lambda: router.num_active > 0,
        )


def _free_closed_models() -> None:
    """Frees what earlier models have left in reference cycles, such as their vocabularies.

    Some of those cycles are asyncio's own, and Python collects them only after dozens of loads.
    """
    gc.collect()
