"""`sdcpd chat` and `sdcpd run`."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from sdcpd.cli.options import AnyPath, config_option, state_option, threads_option

system_option = click.option(
    "--system", metavar="TEXT", help="Instructions for the whole conversation."
)
image_option = click.option(
    "--image",
    "image_paths",
    type=AnyPath,
    metavar="FILE",
    multiple=True,
    help="A picture for the first message; repeatable.",
)
think_option = click.option(
    "--think/--no-think", default=None, help="Whether the model reasons before it answers."
)
temperature_option = click.option(
    "--temperature", type=click.FloatRange(min=0), default=0.7, show_default=True
)
max_tokens_option = click.option(
    "--max-tokens", type=click.IntRange(min=1), metavar="N", help="For each answer."
)


@click.command()
@config_option
@state_option
@click.argument("words", nargs=-1)
@click.option(
    "-m", "--model", metavar="NAME", help="One of the daemon's models, if not its default."
)
@image_option
@system_option
@think_option
@temperature_option
@max_tokens_option
def chat(
    file: Path | None,
    state_dir: str | None,
    words: tuple[str, ...],
    image_paths: tuple[Path, ...],
    system: str | None,
    **fields: Any,
) -> None:
    """Talk to the running daemon, and see each answer's speed and how well it was drafted.

    With WORDS, with text piped in, or with both, it answers once. Otherwise Ctrl-C stops an
    answer, and /bye or Ctrl-D ends the chat. A model that sees is shown any image file whose path
    is typed or dragged into a message.
    """
    from sdcpd.cli.client import daemon_named_by
    from sdcpd.cli.conversation import Conversation, single_question
    from sdcpd.cli.image_files import read_image

    images = [read_image(path) for path in image_paths]
    daemon = daemon_named_by(file, state_dir)
    if fields["model"]:
        # The API would let the default model answer to some names that no model has.
        path = f"/v1/models/{quote(fields['model'], safe='')}?exact=true"
        fields["model"] = daemon.ask("GET", path)["id"]
    Conversation(daemon, system, fields, images).hold(single_question(words))


@click.command()
@config_option
@state_option
@threads_option
@click.argument("spec")
@click.argument("words", metavar="[PROMPT]...", nargs=-1)
@image_option
@system_option
@think_option
@temperature_option
@max_tokens_option
def run(
    file: Path | None,
    state_dir: str | None,
    threads: int | None,
    spec: str,
    words: tuple[str, ...],
    image_paths: tuple[Path, ...],
    system: str | None,
    **fields: Any,
) -> None:
    """Pull a model if need be, and talk to it as `sdcpd chat` does.

    SPEC is as for `sdcpd pull`, or the name of a stored model. It uses the running daemon if that
    can serve the model, and otherwise starts one that ends with the chat.
    """
    from sdcpd.cli.conversation import Conversation, single_question
    from sdcpd.cli.daemon_for_model import daemon_for
    from sdcpd.cli.image_files import read_image, split_at_images

    images = [read_image(path) for path in image_paths]
    has_path = any(isinstance(piece, Path) for piece in split_at_images(" ".join(words)))
    with daemon_for(spec, file, state_dir, threads, bool(images) or has_path) as (daemon, name):
        Conversation(daemon, system, fields | {"model": name}, images).hold(single_question(words))
