"""The workers as /status lists them."""

from collections.abc import Sequence
from typing import Any

from sdcpd.daemon.supervisor import Supervisor
from sdcpd.protocol.messages import Status, StatusRole
from sdcpd.router.registry import Registry


def describe_instances(
    supervisors: Sequence[Supervisor], registry: Registry
) -> list[dict[str, Any]]:
    """Our own workers, running or not, and then those that have joined from elsewhere."""
    described = []
    for supervisor in supervisors:
        plan, instance = supervisor.plan, supervisor.instance
        own = {
            "role": plan.name.split()[0],
            "pid": supervisor.pid,
            "uri": supervisor.uri,
            "model": plan.model.name if plan.model else "lookup",
            "state": "starting",
            "restarts": supervisor.num_restarts,
            "file_bytes": plan.model.file_bytes if plan.model else 0,
            "kv_bytes": plan.model.kv_bytes_per_token * plan.context if plan.model else 0,
        }
        described.append(own | (_reported(instance.status) if instance else {}))
    local = {supervisor.uri for supervisor in supervisors}
    for uri, joined in registry.instances.items():
        if uri not in local:
            status = joined.status
            who = {
                "role": status.role.name.lower(),
                "pid": status.x_pid,
                "uri": uri,
                "model": status.x_name,
            }
            described.append(who | _reported(status))
    return described


def _reported(status: Status) -> dict[str, Any]:
    common = {
        "state": "ready",
        "kernels": status.x_kernels,
        "load": status.load,
        "queue": status.queue,
        "model_seconds": (status.x_model_ms or 0) / 1000,
    }
    if status.role == StatusRole.VERIFIER:
        return common | {
            "speculates": status.x_takes_drafts,
            "identical_output": status.x_exact,
            "shared_passes": status.x_shared_passes,
        }
    return common | {"acceptance": (status.accept_milli or 0) / 1000}
