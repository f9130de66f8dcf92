"""`sdcpd cache`."""

import asyncio
import contextlib
import json
from pathlib import Path
from typing import Any

import click

from sdcpd.cli.options import config_option, json_option, state_option
from sdcpd.cli.system_service import settings
from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.protocol.problems import Problem
from sdcpd.serve.state import claimed
from sdcpd.sizes import show_size


@click.group()
def cache() -> None:
    """The prefix cache: saved KV, so that a prompt seen before need not be computed again."""


@cache.command()
@config_option
@state_option
@json_option
def stats(file: Path | None, state_dir: str | None, as_json: bool) -> None:
    """Show what each tier holds, and how often it was used since the daemon started."""
    from sdcpd.cli.client import DaemonClient, NotRunning

    with settings(file, {"state_dir": state_dir}) as config:
        try:
            tiers = DaemonClient(config).ask("GET", "/status")["cache"]
        except NotRunning:
            tiers = _without_daemon(config, clears=False)
    click.echo(json.dumps(tiers, indent=1) if as_json else describe_tiers(tiers))


@cache.command()
@config_option
@state_option
def clear(file: Path | None, state_dir: str | None) -> None:
    """Delete saved KV, stored responses and finished requests' logs, even if no daemon runs."""
    from sdcpd.cli.client import DaemonClient, NotRunning

    with settings(file, {"state_dir": state_dir}) as config:
        try:
            DaemonClient(config).ask("DELETE", "/cache")
        except NotRunning:
            _without_daemon(config, clears=True)
    click.echo("The cache is empty.")


def describe_tiers(tiers: dict[str, dict[str, int]]) -> str:
    return "\n".join(
        f"{name:<7}{show_size(tier['bytes']):>10} of {show_size(tier['budget_bytes']):<10}"
        f"{tier['hits']:>7} hits"
        for name, tier in tiers.items()
    )


def _without_daemon(config: Config, clears: bool) -> Any:
    from sdcpd.commit_log.server.lmdb_logs import LmdbLogs
    from sdcpd.planning.cache_budgets import disk_use
    from sdcpd.prefix_cache.server.disk_files import DiskFiles
    from sdcpd.response_store.folder import wipe_responses

    state = config.state_path
    try:
        with claimed(state):
            if clears:
                try:
                    wipe_responses(state)
                    DiskFiles(state / "cache").wipe()
                finally:
                    with contextlib.closing(LmdbLogs(state / "commit-logs")) as logs:
                        asyncio.run(logs.clear(live_logs=set))
            held, budget = disk_use(config)
            return {"disk": {"bytes": held, "budget_bytes": budget, "hits": 0}}
    except (OSError, Problem) as error:
        raise UserError(f"The state folder cannot be used: {error}") from None
