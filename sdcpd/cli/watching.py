"""Commands that show how the daemon and the machine are doing."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from sdcpd.cli.cache import describe_tiers
from sdcpd.cli.options import config_option, draft_option, json_option, model_option, state_option
from sdcpd.cli.running import Connection
from sdcpd.cli.service import settings

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


@click.command()
@config_option
@state_option
@json_option
def status(file: Path | None, state_dir: str | None, as_json: bool) -> None:
    """Show the running daemon's model, workers and cache. Exits with 1 unless it can answer."""
    with settings(file, {"state_dir": state_dir}) as config:
        report = Connection(config).ask("GET", "/status")
    click.echo(json.dumps(report, indent=1) if as_json else _describe(report))
    raise SystemExit(0 if report["status"] == "ok" else 1)


def _describe(report: dict[str, Any]) -> str:
    sessions = report["sessions"]
    model = (
        f"{report['model']}, context {report['context']}" if report["model"] else "no model loaded"
    )
    lines = [
        f"sdcpd {report['version']}: {report['status']}; {model}",
        f"{sessions['active']} active, {sessions['queued']} queued, "
        f"{sessions['failovers']} failovers",
        "",
    ]
    for instance in report["instances"][1:]:
        facts: list[Any] = [
            instance["model"],
            instance.get("kernels"),
            instance.get("identical_output") and "identical output",
            instance.get("speculates") is False and "no speculation or cache",
            instance.get("acceptance") and f"{instance['acceptance']:.0%} accepted",
            instance.get("restarts") and f"{instance['restarts']} restarts",
        ]
        lines.append(f"{instance['role']:<9}{instance['state']:<9}{'; '.join(filter(None, facts))}")
    return "\n".join([*lines, "", describe_tiers(report["cache"])])


@click.command()
@config_option
@model_option
@draft_option
@state_option
@click.option("--quick", is_flag=True, help="Do not load the models to see which drafters pay.")
@json_option
def doctor(file: Path | None, quick: bool, as_json: bool, **flags: object) -> None:
    """Check this machine and the configured model, and find drafters for it.

    Exits with 1 if there is a problem. Stop the daemon first for true timings.
    """
    from sdcpd.daemon.doctor import examine

    findings = []
    with settings(file, flags) as config:
        for finding in examine(config, measures=not quick):
            findings.append(finding)
            if not as_json:
                verdict = click.style(f"{finding.verdict:<8}", fg=_COLOURS[finding.verdict])
                click.echo(f"{verdict}{finding.subject:<15}{finding.detail}")
    if as_json:
        click.echo(json.dumps(findings, default=dataclasses.asdict, indent=1))
    raise SystemExit(int(any(finding.verdict == "problem" for finding in findings)))


COMMANDS = [status, doctor]
