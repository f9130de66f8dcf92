"""Commands for the model store."""

from pathlib import Path

import click

from sdcpd.cli.options import config_option
from sdcpd.daemon.config import load_config


@click.command()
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


COMMANDS = [pull]
