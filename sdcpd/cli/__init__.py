"""The command line. Commands import what they need when they run, so that --help is quick."""

import io
import sys
from typing import Any

import click

from sdcpd import __version__
from sdcpd.cli import bench, cache, chat, models, serving, status
from sdcpd.errors import ConfigurationError, UserError

EXIT_BAD_CONFIGURATION = 78


class _Commands(click.Group):
    """Shows a UserError from any command as its message alone, without a trace."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(EXIT_BAD_CONFIGURATION if isinstance(error, ConfigurationError) else 1)


@click.group(
    cls=_Commands,
    commands=[
        *serving.COMMANDS,
        models.pull,
        models.models,
        status.status,
        status.doctor,
        chat.chat,
        chat.run,
        cache.cache,
        bench.bench,
    ],
)
@click.version_option(__version__, prog_name="sdcpd")
def main() -> None:
    """Serve a local language model to OpenAI-style clients, with speculative decoding.

    \b
    sdcpd serve                    run the default model
    sdcpd serve --model x.gguf     run your own
    sdcpd chat                     talk to it
    sdcpd run owner/repo           pull a model and talk to it
    sdcpd doctor                   see what would make it faster
    """
    # Answers and names hold any character, and one that the locale lacks must not end a command.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
