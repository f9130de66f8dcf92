"""Commands that run the daemon or one role, and that let another instance join."""

from functools import partial
from pathlib import Path

import click

from sdcpd.cli.options import (
    AnyPath,
    base_uri,
    config_option,
    context_option,
    draft_option,
    model_option,
    projector_option,
    state_option,
    threads_option,
)
from sdcpd.cli.reloading import reload
from sdcpd.cli.system_service import settings
from sdcpd.config.reading import ConfigSource, load_config
from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.processes.log_format import log_to_stderr
from sdcpd.transport.identity import BaseUri, Identity, Role

lora_option = click.option("--lora", metavar="FILE", help="A LoRA adapter for the model, as GGUF.")
lora_scale_option = click.option(
    "--lora-scale", type=float, metavar="X", help="How strongly the adapter acts.  [default: 1]"
)


@click.command()
@config_option
@model_option
@draft_option
@projector_option
@lora_option
@lora_scale_option
@context_option
@threads_option
@click.option(
    "--host",
    metavar="H",
    help=f"The address to listen on, with a port if you like.  [default: {Config().host}]",
)
@click.option("--port", type=int, metavar="P", help=f"[default: {Config().port}]")
@click.option(
    "--api-key",
    "api_keys",
    metavar="KEY",
    multiple=True,
    help="Clients must send it; repeatable. Other users can read flags, but not SDCPD_API_KEYS.",
)
@click.option(
    "--model-folder",
    "model_folders",
    type=click.Path(file_okay=False, resolve_path=True),
    metavar="DIR",
    multiple=True,
    help="Serve the models in it, in place of those of Ollama and the like; repeatable.",
)
@state_option
@click.option(
    "--resume/--no-resume",
    "resumes",
    default=True,
    help="Go on with the background responses that are unfinished, or keep them for later.",
)
def serve(file: Path | None, resumes: bool, **flags: object) -> None:
    """Run the daemon until Ctrl-C, first pulling any model that is missing.

    Without --model, a first start offers the models that are on this machine, such as Ollama's. If
    there are none, it pulls SmolLM2-1.7B and two small drafters. Any other model's drafter, without
    --draft, is a sibling that is here, or else the stored general drafter.
    """
    source = ConfigSource(file, flags)
    log_to_stderr("router", source.at_start.config.log_level)
    from sdcpd.cli.first_start import with_default_model, with_unchanged_choice
    from sdcpd.planning.kernel_choice import KernelChoice
    from sdcpd.serve.daemon import Daemon
    from sdcpd.serve.held_sockets import HeldSockets
    from sdcpd.serve.startup import run_with_signals

    held = HeldSockets.take()  # Timing the kernels starts processes, so this comes first.
    config = KernelChoice(with_default_model(source.at_start)).settled()
    run_with_signals(Daemon(config, source, with_unchanged_choice, held, resumes).run)


@click.group()
def cert() -> None:
    """Certificates for speaking SDCP with this daemon."""


@cert.command()
@config_option
@state_option
@click.option("--role", type=click.Choice([role.value for role in Role]), required=True)
@click.option(
    "--uri",
    required=True,
    callback=base_uri,
    help="The holder's base URI, such as https://127.0.0.1:7001/.",
)
@click.option("--out", type=AnyPath, metavar="DIR", required=True, help="Where to write the files.")
def issue(file: Path | None, state_dir: str | None, role: str, uri: BaseUri, out: Path) -> None:
    """Write ca.pem, cert.pem and key.pem, valid at once and for a year."""
    from sdcpd.transport.certificates import Authority

    try:
        with settings(file, {"state_dir": state_dir}) as config:
            config.state_path.mkdir(mode=0o700, parents=True, exist_ok=True)
            authority = Authority(config.state_path / "authority")
        authority.issue(Identity(Role(role), str(uri)), out)
    except OSError as error:
        raise UserError(f"The certificate could not be written: {error}") from None
    click.echo(f"Wrote the certificate of {role} {uri} to {out}")


def _role_command(role: Role, summary: str, model_help: str) -> click.Command:
    @click.command(role.value, help=summary)
    @config_option
    @click.option(
        "--credentials",
        type=AnyPath,
        metavar="DIR",
        required=True,
        help="From `sdcpd cert issue`; the role listens at the URI in it.",
    )
    @click.option(
        "--router",
        metavar="URI",
        required=True,
        callback=base_uri,
        help="The router's `uri` in /status.",
    )
    @click.option("-m", "--model", metavar="SPEC", required=role == Role.VERIFIER, help=model_help)
    @context_option
    @threads_option
    def run(
        file: Path | None, credentials: Path, router: BaseUri, model: str | None, **flags: object
    ) -> None:
        from sdcpd.cli.standalone_role import run_role
        from sdcpd.planning.kernel_choice import KernelChoice
        from sdcpd.serve.startup import run_with_signals

        config = load_config(file, flags)
        log_to_stderr(role, config.log_level)
        if model:
            config = KernelChoice(config).settled()
        run_with_signals(partial(run_role, role, credentials, router, model, config))

    return projector_option(lora_option(lora_scale_option(run))) if role == Role.VERIFIER else run


drafter = _role_command(
    Role.DRAFTER, "Draft for a daemon that runs elsewhere.", "Leave out to draft by lookup."
)
verifier = _role_command(
    Role.VERIFIER,
    "Stand by to verify for a daemon that runs elsewhere.",
    "The very file that the daemon serves.",
)


COMMANDS = [serve, reload, cert, drafter, verifier]
