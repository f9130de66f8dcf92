"""`sdcpd serve`: the front end, the router and the cache, with their workers."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import socket
from pathlib import Path
from typing import Any

from aiohttp import web
from filelock import FileLock, Timeout

from sdcpd import __version__
from sdcpd.api.access import Access, is_loopback
from sdcpd.api.answers import ServedModel
from sdcpd.api.app import FrontEnd
from sdcpd.cache.lmdb_logs import LmdbLogs
from sdcpd.cache.shared_memory import SharedMemory, create_arena
from sdcpd.cache.store import Store
from sdcpd.daemon.config import Config
from sdcpd.daemon.hardware import available_bytes, choose_context, default_threads
from sdcpd.daemon.lifetime import listen_or_explain, obtain_model
from sdcpd.daemon.metrics import Metrics
from sdcpd.daemon.status import describe_instances
from sdcpd.daemon.supervisor import Supervisor
from sdcpd.daemon.worker_plan import WorkerPlan
from sdcpd.engine.tokenizer import Tokenizer
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.models.identity import ModelFile, check_can_draft
from sdcpd.models.spec import parse_spec
from sdcpd.protocol.messages import Rule, StatusRole
from sdcpd.protocol.problems import Problem
from sdcpd.racing import first_of
from sdcpd.router.contracts import Target
from sdcpd.router.registry import Registry
from sdcpd.router.service import Router
from sdcpd.transport.certificates import Authority, Credentials
from sdcpd.transport.client import Client
from sdcpd.transport.identity import BaseUri, Identity, Role
from sdcpd.transport.routes import Routes
from sdcpd.transport.server import serving

CERTIFICATE_CHECK_S = 2
LOG_COLLECTION_S = 60
# For streams to receive their closing error.
SHUTDOWN_S = 1.0

log = logging.getLogger(__name__)


class Daemon:
    """Implements the front end's Backend."""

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
        for text in config.drafts:
            parse_spec(text)
        self.model_name = parse_spec(config.model).name
        self.served: ServedModel | None = None
        self._config = config
        self._registry = Registry(config.trusted_drafters)
        self._router: Router | None = None
        self._router_uri: str | None = None
        self._supervisors: list[Supervisor] = []
        self._metrics = Metrics(self._registry, self._supervisors)
        self._certificates: dict[Path, Identity] = {}
        self._resources = contextlib.AsyncExitStack()

    def health(self) -> str:
        if self.served is None:
            return "loading"
        return "ok" if self._registry.of_role(StatusRole.VERIFIER) else "recovering"

    def status(self) -> dict[str, Any]:
        router = self._router
        own = {
            "role": "router",
            "pid": os.getpid(),
            "uri": self._router_uri,
            "model": self.model_name,
        }
        return {
            "status": self.health(),
            "version": __version__,
            "model": self.model_name,
            "context": self.served.context if self.served else None,
            "sessions": {
                "active": router.num_active if router else 0,
                "queued": router.num_queued if router else 0,
                "failovers": router.num_failovers if router else 0,
            },
            "instances": [
                own | {"state": "ready"},
                *describe_instances(self._supervisors, self._registry),
            ],
        }

    def metrics(self) -> bytes:
        return self._metrics.render()

    async def run(self) -> None:
        async with self._resources:
            self._claim_state_folder()
            address = await self._open_front_end()
            config = self._config
            models = [
                await obtain_model(text, config.models_path)
                for text in (config.model, *config.drafts)
            ]
            for drafter in models[1:]:
                check_can_draft(drafter, models[0])
            await self._serve(models, address)

    def _claim_state_folder(self) -> None:
        state = self._config.state_path
        try:
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._resources.enter_context(FileLock(state / "serve.lock", timeout=0))
            self._authority = Authority(state / "authority")
            self._logs = LmdbLogs(state / "commit-logs")
        except Timeout:
            raise UserError(
                f"Another sdcpd is using {state}. Stop it, or choose another --state-dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"The state folder cannot be used: {error}. Choose another --state-dir."
            ) from None
        self._resources.callback(self._logs.close)

    async def _open_front_end(self) -> str:
        """Before anything slow, so that /health can say that we are loading."""
        config = self._config
        listener = self._resources.enter_context(
            listen_or_explain(config.host, config.port, "--port")
        )
        application = FrontEnd(
            self, Access(config.api_keys, (*config.allowed_hosts, config.host))
        ).application()
        # Cancelling the handler of a client that has gone is what frees its session.
        runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_S
        )
        await runner.setup()
        self._resources.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        return f"http://{BaseUri(config.host, listener.getsockname()[1]).authority}/v1"

    def _new_instance(
        self, role: Role, name: str, port: int = 0
    ) -> tuple[socket.socket, str, Path]:
        """The socket stays open here, so a worker keeps its URI and certificate over a restart."""
        host = self._config.sdcp_host.lower()
        listener = self._resources.enter_context(
            listen_or_explain(host, port, "sdcp_host or sdcp_port")
        )
        identity = Identity(role, str(BaseUri(host, listener.getsockname()[1])))
        folder = self._config.state_path / "instances" / name.replace(" ", "-")
        (folder / "key.pem").unlink(missing_ok=True)
        self._authority.issue(identity, folder)
        self._certificates[folder] = identity
        return listener, identity.uri, folder

    def _create_arenas(self, count: int) -> tuple[int, ...]:
        arenas = []
        try:
            for _ in range(count):
                arenas.append(create_arena())
                self._resources.callback(os.close, arenas[-1])
        except OSError as error:
            log.warning(
                "No shared memory (%s); draft rows will go over TLS, which is slower.", error
            )
        return tuple(arenas)

    def _plan_workers(
        self, models: list[ModelFile], context: int, router: str, arenas: tuple[int, ...]
    ) -> None:
        config = self._config

        def add(role: Role, name: str, model: ModelFile | None, arena: int | None) -> str:
            listener, uri, folder = self._new_instance(role, name)
            plan = WorkerPlan(
                name=name,
                credentials=str(folder),
                router=router,
                model=model,
                context=min(context, model.trained_context if model else context),
                sessions=config.sessions,
                threads=config.threads or default_threads(),
                kernels=config.kernels,
                log_level=config.log_level,
                listener=listener.fileno(),
                arenas=arenas,
                own_arena=arena if arena is not None and arena < len(arenas) else None,
            )
            self._supervisors.append(Supervisor(plan, uri, self._registry))
            return uri

        add(Role.VERIFIER, "verifier", models[0], None)
        for index, model in enumerate(models[1:] or [None]):
            self._registry.trusted_drafters.append(
                add(Role.DRAFTER, f"drafter {index + 1}", model, index)
            )

    async def _serve(self, models: list[ModelFile], address: str) -> None:
        config, target = self._config, models[0]
        context = choose_context(config.context, models, available_bytes())
        tokenizer = await asyncio.to_thread(Tokenizer, Path(target.path))
        try:
            await self._logs.close_abandoned()
        except Problem as problem:
            raise UserError(
                f"Cannot start: {problem}. Check the disk of {config.state_path}."
            ) from None

        listener, self._router_uri, folder = self._new_instance(
            Role.ROUTER, "router", config.sdcp_port
        )
        arenas = self._create_arenas(max(1, len(config.drafts)))
        self._plan_workers(models, context, self._router_uri, arenas)
        credentials = Credentials(folder)
        client = self._resources.enter_context(contextlib.closing(Client(credentials)))
        store = Store(self._logs, SharedMemory(arenas))
        self._router = self._metrics.router = router = Router(
            Target(target.digest, target.tokenizer_digest, tokenizer.size),
            self._registry,
            store,
            client,
            config.sessions,
            secrets.token_bytes,
            forced_rule=None if config.rule == "auto" else Rule(int(config.rule)),
            preferred_verifier=self._supervisors[0].uri,
        )
        routes = Routes(store.routes() + router.routes())
        await self._resources.enter_async_context(serving(listener, credentials, routes))

        async def open_for_requests() -> None:
            served = ServedModel(router, tokenizer, context, self._metrics)
            await self._supervisors[0].has_started.wait()
            self.served = served
            gc.freeze()  # a full collection of everything imported would stall every stream
            log.info("Ready: %s with a context of %d at %s", self.model_name, context, address)
            await self._collect_logs(router)

        await first_of(
            router.run(),
            open_for_requests(),
            self._renew_certificates(credentials),
            *(self._run_worker(index) for index in range(len(self._supervisors))),
        )

    async def _run_worker(self, index: int) -> None:
        # One by one, because each times its passes as it starts. The verifier is last: it takes
        # longest, and a drafter that cannot load should say so before that wait.
        for later in self._supervisors[index + 1 :]:
            await later.has_started.wait()
        await self._supervisors[index].run()

    async def _collect_logs(self, router: Router) -> None:
        while True:
            try:
                await self._logs.collect(router.live_logs)
            except Problem as problem:
                log.warning("Old commit logs were not removed: %s", problem)
            await asyncio.sleep(LOG_COLLECTION_S)

    async def _renew_certificates(self, own: Credentials) -> None:
        """Often, because a machine may wake, or have its clock set, outside their validity."""
        has_warned = False
        while True:
            await asyncio.sleep(CERTIFICATE_CHECK_S)
            try:
                for folder, identity in self._certificates.items():
                    self._authority.renew_if_due(identity, folder)
                own.refresh()
            except (OSError, UserError) as error:
                if not has_warned:
                    log.warning("Certificates could not be renewed: %s", error)
                has_warned = True
