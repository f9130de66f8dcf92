"""The command line. Commands import what they need when they run, so that --help is quick."""

import asyncio
import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from sdcpd import __version__
from sdcpd.daemon.config import Config, load_config
from sdcpd.daemon.logs import log_to_stderr
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.transport.identity import BaseUri, Identity, Role

EXIT_BAD_CONFIGURATION = 78
SPEC_HELP = "a GGUF file, owner/repo[:QUANT] on Hugging Face, or a safetensors folder[:QUANT]"

AnyPath = click.Path(path_type=Path)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(EXIT_BAD_CONFIGURATION if isinstance(error, ConfigurationError) else 1)


def _base_uri(context: click.Context, option: click.Parameter, text: str) -> BaseUri:
    try:
        return BaseUri.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


config_option = click.option(
    "--config", "file", type=AnyPath, metavar="FILE", help="A TOML file of settings."
)
context_option = click.option(
    "--context", type=int, metavar="N", help="Tokens of context, shared by all sessions."
)
state_option = click.option(
    "--state-dir", metavar="DIR", help="Holds the certificate authority and commit logs."
)


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="sdcpd")
def main() -> None:
    """Serve a local language model to OpenAI-style clients, with speculative decoding."""


@main.command()
@config_option
@click.option("--model", metavar="SPEC", help=f"The model to serve: {SPEC_HELP}.")
@click.option(
    "--draft",
    "drafts",
    metavar="SPEC",
    multiple=True,
    help="A small model with the same vocabulary. Repeatable.",
)
@context_option
@click.option("--host", metavar="H", help=f"The address to listen on.  [default: {Config().host}]")
@click.option("--port", type=int, metavar="P", help=f"[default: {Config().port}]")
@state_option
def serve(file: Path | None, **flags: object) -> None:
    """Run the daemon until Ctrl-C, first pulling any model that is missing.

    Without --model it serves SmolLM2-1.7B with two small drafters. With --model and no --draft,
    drafts come from text that is already in the prompt or the answer.
    """
    config = load_config(file, flags)
    log_to_stderr("router", config.log_level)
    from sdcpd.daemon.lifetime import run_until_signalled
    from sdcpd.daemon.serve import Daemon

    run_until_signalled(Daemon(config).run())


@main.command()
@config_option
@click.argument("spec")
def pull(file: Path | None, spec: str) -> None:
    """Fetch a model, convert it if need be, and print the path of its GGUF file.

    SPEC is a GGUF file, owner/repo[:QUANT] on Hugging Face, or a safetensors folder[:QUANT].
    QUANT is Q4_K_M unless given; safetensors convert to F16, Q8_0, Q4_0 or Q4_K_M.
    """
    from sdcpd.models.spec import parse_spec
    from sdcpd.models.store import ModelStore

    click.echo(ModelStore(load_config(file, {}).models_path).identify(parse_spec(spec)).path)


@main.group()
def cert() -> None:
    """Certificates for speaking SDCP with this daemon."""


@cert.command()
@config_option
@state_option
@click.option("--role", type=click.Choice([role.value for role in Role]), required=True)
@click.option(
    "--uri",
    required=True,
    callback=_base_uri,
    help="The holder's base URI, such as https://127.0.0.1:7001/.",
)
@click.option("--out", type=AnyPath, metavar="DIR", required=True, help="Where to write the files.")
def issue(file: Path | None, state_dir: str | None, role: str, uri: BaseUri, out: Path) -> None:
    """Write ca.pem, cert.pem and key.pem, valid at once and for a year."""
    from sdcpd.transport.certificates import Authority

    state = load_config(file, {"state_dir": state_dir}).state_path
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        Authority(state / "authority").issue(Identity(Role(role), str(uri)), out)
    except OSError as error:
        raise UserError(f"The certificate could not be written: {error}") from None
    click.echo(f"Wrote the certificate of {role} {uri} to {out}")


def _add_role_command(role: Role, summary: str, model_help: str) -> None:
    @main.command(role.value, help=summary)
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
        callback=_base_uri,
        help="The router's `uri` in /status.",
    )
    @click.option("--model", metavar="SPEC", required=role == Role.VERIFIER, help=model_help)
    @context_option
    def run(
        file: Path | None,
        credentials: Path,
        router: BaseUri,
        model: str | None,
        context: int | None,
    ) -> None:
        from sdcpd.daemon.lifetime import run_until_signalled
        from sdcpd.daemon.standalone import run_role

        config = load_config(file, {"context": context})
        log_to_stderr(role, config.log_level)
        run_until_signalled(run_role(role, credentials, router, model, config))


_add_role_command(
    Role.DRAFTER, "Draft for a daemon that runs elsewhere.", "Leave out to draft by lookup."
)
_add_role_command(
    Role.VERIFIER,
    "Stand by to verify for a daemon that runs elsewhere.",
    "The very file that the daemon serves.",
)


def _named_values(
    context: click.Context, option: click.Parameter, items: tuple[str, ...]
) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    named = {name: value for name, _, value in pairs if name and value}
    if len(named) < len(pairs):
        raise click.BadParameter("write each as NAME=VALUE, with a name of its own")
    return named


@main.command()
@click.argument("servers", metavar="NAME=URL...", nargs=-1, required=True, callback=_named_values)
@click.option(
    "--prompts",
    "prompt_file",
    type=AnyPath,
    metavar="FILE",
    help="Prompts in Spec-Bench's format, in place of the built-in ones.",
)
@click.option("--max-tokens", type=click.IntRange(min=2), default=128, show_default=True)
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, show_default=True)
@click.option(
    "--extra",
    "extras",
    metavar="NAME=JSON",
    multiple=True,
    callback=_named_values,
    help="Request fields for one server.",
)
@click.option(
    "--api-key",
    "keys",
    metavar="NAME=KEY",
    multiple=True,
    callback=_named_values,
    help="The key of one server.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary and every sample as JSON.")
def bench(
    servers: dict[str, str],
    prompt_file: Path | None,
    max_tokens: int,
    temperature: float,
    extras: dict[str, str],
    keys: dict[str, str],
    as_json: bool,
) -> None:
    """Compare running OpenAI-compatible servers, prompt by prompt. Ratios are against the first.

    \b
    sdcpd bench plain=http://127.0.0.1:8642 sdcpd=http://127.0.0.1:8642 \\
        --extra 'plain={"speculative": false}'
    """
    from rich.console import Console

    from sdcpd.bench.measure import describe_servers, run_benchmark
    from sdcpd.bench.prompts import OWN_PROMPTS, read_prompts
    from sdcpd.bench.report import as_table, summarise

    prompts = read_prompts(prompt_file or OWN_PROMPTS)
    described = describe_servers(servers, extras, keys)
    samples = asyncio.run(run_benchmark(described, prompts, max_tokens, temperature))
    rows = summarise(samples, list(servers))
    if as_json:
        click.echo(
            json.dumps({"summary": rows, "samples": samples}, default=dataclasses.asdict, indent=1)
        )
    else:
        Console(width=200).print(as_table(rows))
