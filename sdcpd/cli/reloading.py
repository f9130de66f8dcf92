"""`sdcpd reload`."""

import json
from pathlib import Path

import click

from sdcpd.cli.options import config_option, json_option, state_option
from sdcpd.errors import UserError

_HEADINGS = {
    "applied": "Applied",
    "needs_restart": "Not applied until the daemon is restarted",
    "overridden": "Not applied, since a flag or a variable of the daemon's overrides the file",
}


@click.command()
@config_option
@state_option
@json_option
def reload(file: Path | None, state_dir: str | None, as_json: bool) -> None:
    """Have the daemon read its configuration again, without ending an answer.

    It reads the file that it was started with. If that has a mistake, nothing changes.
    """
    from sdcpd.cli.client import NotRunning, daemon_named_by

    try:
        daemon = daemon_named_by(file, state_dir)
    except NotRunning as error:
        hint = "" if state_dir else " A change of state_dir needs a restart."
        raise UserError(f"{error}{hint}") from None
    # It may pull a model, for hours.
    outcome = daemon.another(silence_limit_s=None).ask("POST", "/reload")
    if as_json:
        click.echo(json.dumps(outcome, indent=1))
        return
    click.echo(f"Read {outcome['file']}." if outcome["file"] else "The daemon has no file to read.")
    lines = [
        f"{text}: {', '.join(outcome[key])}" for key, text in _HEADINGS.items() if outcome[key]
    ]
    click.echo("\n".join(lines) or "No setting has changed.")
