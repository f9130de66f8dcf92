"""`sdcpd drafter` and `sdcpd verifier`: one role that joins a router somewhere else."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from sdcpd.config.settings import Config
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.planning.hardware import available_bytes
from sdcpd.planning.layout import lay_out
from sdcpd.planning.worker_plan import SAVE_LIMIT_S, plan_worker
from sdcpd.serve.hosting.pulling import obtain_model
from sdcpd.serve.hosting.worker_supervisor import stop_worker, wait_for_exit, worker_process
from sdcpd.serve.startup import Signals, listen_or_explain
from sdcpd.tasks import first_of
from sdcpd.transport.certificates import Credentials
from sdcpd.transport.identity import BaseUri, Role


async def run_role(
    role: Role, folder: Path, router: BaseUri, spec: str | None, config: Config, signals: Signals
) -> None:
    await first_of(_run_worker(role, folder, router, spec, config, signals), signals.get())


async def _run_worker(
    role: Role, folder: Path, router: BaseUri, spec: str | None, config: Config, signals: Signals
) -> None:
    """Ends with an error when the worker does, for the host's service manager to restart it.

    When it is cancelled, the worker first saves its KV, unless another signal comes.
    """
    identity = Credentials(folder).identity
    if identity.role != role:
        raise ConfigurationError(
            f"The certificate in {folder} is a {identity.role}'s. Issue one with --role {role}."
        )
    base = BaseUri.parse(identity.uri)
    with listen_or_explain(base.host, base.port, "the certificate's --uri") as listener:
        layout = None
        if spec:
            layers = config.draft_gpu_layers if role == Role.DRAFTER else config.gpu_layers
            entry = replace(config.default_entry, gpu_layers=layers)
            file = await obtain_model(spec, config.models_path)
            # The cache's memory tier lies with the router, so it takes no room here.
            layout = lay_out(replace(config, cache_memory=0), entry, [file], available_bytes())
        plan = plan_worker(
            config,
            layout,
            layout.target if layout else None,
            role=role,
            name=role,
            credentials=folder,
            router=str(router),
            listener=listener,
        )
        async with worker_process(plan) as process:
            try:
                raise UserError(f"The {role} stopped: {await wait_for_exit(process)}")
            except asyncio.CancelledError:
                await first_of(stop_worker(process, SAVE_LIMIT_S), signals.get())
                raise
