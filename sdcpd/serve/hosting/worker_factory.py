"""Gives a chat model's verifier and drafters what they start with: files, ports and memory."""

import contextlib
import logging
import os

from msgspec.structs import replace

from sdcpd.errors import TransientError
from sdcpd.models.held_file import HeldFile
from sdcpd.models.identity import ModelFile
from sdcpd.objects.hidden_rows import create_table
from sdcpd.objects.shared_memory import create_arena
from sdcpd.planning.layout import Layout
from sdcpd.planning.placement import ModelPlacement
from sdcpd.planning.worker_plan import Inherited, plan_worker
from sdcpd.router.registry import Registry
from sdcpd.serve.hosting.worker_supervisor import WorkerSupervisor
from sdcpd.serve.resources import DaemonResources
from sdcpd.transport.identity import Role

log = logging.getLogger(__name__)


class HeldFiles:
    """The files of one deployment's models, held open for as long as it exists."""

    def __init__(self, layout: Layout, exit_stack: contextlib.AsyncExitStack) -> None:
        # Models with the same bytes share a file, which is the target's if that is one of them.
        files = {model.file.base.digest: model.file.base for model in reversed(layout.models)}
        self._by_digest = {
            digest: exit_stack.enter_context(contextlib.closing(HeldFile(file)))
            for digest, file in files.items()
        }
        adapter = layout.target.file.adapter
        self._adapter = HeldFile(adapter.file) if adapter else None
        if self._adapter:
            exit_stack.callback(self._adapter.close)

    async def current(self, file: ModelFile) -> ModelFile:
        """Says where a model and its adapter lie now, or raises FileChanged."""
        held = await self._by_digest[file.base.digest].current()
        if file.adapter and self._adapter:
            file = replace(file, adapter=replace(file.adapter, file=await self._adapter.current()))
        return replace(file, path=held.path, stamps=held.stamps)


class WorkerFactory:
    """Gives each worker of one deployment a port, a certificate and an arena of shared memory."""

    def __init__(
        self,
        resources: DaemonResources,
        layout: Layout,
        files: HeldFiles,
        exit_stack: contextlib.AsyncExitStack,
    ) -> None:
        self._resources = resources
        self._files = files
        self._layout = layout
        self._exit_stack = exit_stack
        self._drafter_models: list[ModelPlacement | None] = list(layout.drafters)
        if resources.config.own_drafters and not layout.drafters:
            self._drafter_models.append(None)  # a drafter that has no model drafts by lookup
        self.registry = Registry(resources.config.trusted_drafters)
        self.arenas = _create_arenas(1 + len(self._drafter_models), exit_stack)
        self._hidden_rows = _create_hidden_rows(layout, exit_stack)
        self._own_uris: set[str] = set()
        self._unclaimed_arenas = iter(range(len(self.arenas)))

    def include(self, uri: str) -> bool:
        """Says whether a URI is one of these workers', or that of one that has joined them."""
        return uri in self._own_uris or uri in self.registry.instances

    def drafters(self) -> list[WorkerSupervisor]:
        drafters = [
            self.supervisor(Role.DRAFTER, f"drafter {number}", model)
            for number, model in enumerate(self._drafter_models, 1)
        ]
        self.registry.trusted_drafters += [drafter.uri for drafter in drafters]
        return drafters

    def supervisor(self, role: Role, name: str, model: ModelPlacement | None) -> WorkerSupervisor:
        resources = self._resources
        try:
            listener, uri, credentials = resources.new_instance(role, name, self._exit_stack)
        except OSError as error:
            raise TransientError(f"The state folder cannot be used: {error}.") from None
        plan = plan_worker(
            resources.config,
            self._layout,
            model,
            role=role,
            name=name,
            credentials=credentials,
            router=resources.router_uri,
            inherited=Inherited(
                listener=listener.fileno(),
                arenas=self.arenas,
                own_arena=next(self._unclaimed_arenas, None),
                kv_pages=resources.prefix_cache.index.memory.descriptor,
                core_share=resources.core_share.descriptor,
                hidden_rows=self._hidden_rows,
            ),
        )
        self._own_uris.add(uri)
        return WorkerSupervisor(plan, uri, self.registry, self._files.current)


def _create_arenas(count: int, exit_stack: contextlib.AsyncExitStack) -> tuple[int, ...]:
    arenas = []
    try:
        for _ in range(count):
            arena = create_arena()
            exit_stack.callback(os.close, arena)
            arenas.append(arena)
    except OSError as error:
        log.warning("No shared memory (%s); objects will go over TLS, which is slower.", error)
    return tuple(arenas)


def _create_hidden_rows(layout: Layout, exit_stack: contextlib.AsyncExitStack) -> int | None:
    if not any(drafter.file.is_head for drafter in layout.drafters):
        return None
    try:
        table = create_table(layout.target.file.hidden_size)
    except OSError as error:
        log.warning("No shared memory for the rows that the MTP head reads: %s.", error)
        return None
    exit_stack.callback(os.close, table)
    return table
