"""`sdcpd drafter` and `sdcpd verifier`: one role that joins a router somewhere else."""

from pathlib import Path

from sdcpd.daemon.config import Config
from sdcpd.daemon.hardware import available_bytes, choose_context, default_threads
from sdcpd.daemon.lifetime import listen_or_explain, obtain_model
from sdcpd.daemon.supervisor import wait_for_exit, worker_process
from sdcpd.daemon.worker_plan import WorkerPlan
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.transport.certificates import Credentials
from sdcpd.transport.identity import BaseUri, Role


async def run_role(
    role: Role, folder: Path, router: BaseUri, spec: str | None, config: Config
) -> None:
    """Ends with an error when the worker does, for the host's service manager to restart it."""
    identity = Credentials(folder).identity
    if identity.role != role:
        raise ConfigurationError(
            f"The certificate in {folder} is a {identity.role}'s. Issue one with --role {role}."
        )
    base = BaseUri.parse(identity.uri)
    with listen_or_explain(base.host, base.port, "the certificate's --uri") as listener:
        model = await obtain_model(spec, config.models_path) if spec else None
        plan = WorkerPlan(
            name=role,
            credentials=str(folder),
            router=str(router),
            model=model,
            context=choose_context(config.context, [model], available_bytes()) if model else 0,
            sessions=config.sessions,
            threads=config.threads or default_threads(),
            kernels=config.kernels,
            log_level=config.log_level,
            listener=listener.fileno(),
        )
        async with worker_process(plan) as process:
            raise UserError(f"The {role} stopped: {await wait_for_exit(process)}")
