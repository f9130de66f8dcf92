"""`sdcpd chat` and `sdcpd run`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdcpd.cli.completion import model_names, model_names_or_files
from sdcpd.cli.options import AnyPath, config_option, context_option, state_option, threads_option

if TYPE_CHECKING:
    from sdcpd.cli.client import DaemonClient
    from sdcpd.cli.image_files import ImageFile

_CHAT_OPTIONS = (
    click.option(
        "--image",
        "image_paths",
        type=AnyPath,
        metavar="FILE",
        multiple=True,
        help="A picture for the first message; repeatable.",
    ),
    click.option("--system", metavar="TEXT", help="Instructions for the whole conversation."),
    click.option(
        "--think/--no-think", default=None, help="Whether the model reasons before it answers."
    ),
    click.option(
        "--temperature", type=click.FloatRange(min=0), help="[default: the model's, or else 0.8]"
    ),
    click.option(
        "--max-tokens",
        "num_predict",
        type=click.IntRange(min=1),
        metavar="N",
        help="For each answer.",
    ),
    click.option("--format", type=click.Choice(["json"]), help="Answer in JSON."),
    click.option(
        "--keepalive", metavar="TIME", help="How long the model stays loaded: 5m, 0, -1 for ever."
    ),
    click.option(
        "--verbose/--quiet",
        "shows_speed",
        default=True,
        help="Whether each answer's speed is shown.  [default: verbose]",
    ),
)


def _chat_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_CHAT_OPTIONS):
        command = option(command)
    return command


@click.command()
@config_option
@state_option
@click.argument("words", nargs=-1)
@click.option(
    "-m",
    "--model",
    metavar="NAME",
    shell_complete=model_names,
    help="One of the daemon's models, if not its default.",
)
@_chat_options
def chat(
    file: Path | None,
    state_dir: str | None,
    words: tuple[str, ...],
    model: str | None,
    image_paths: tuple[Path, ...],
    **flags: Any,
) -> None:
    """Talk to the running daemon, and see each answer's speed and how well it was drafted.

    With WORDS, with text piped in, or with both, it answers once. Otherwise /? lists the commands,
    Ctrl-C stops an answer, and /bye or Ctrl-D ends the chat. A model that sees is shown any image
    file whose path is typed or dragged into a message.
    """
    from sdcpd.cli.client import daemon_named_by
    from sdcpd.cli.image_files import read_image
    from sdcpd.config.model_names import LOCAL

    images = [read_image(path) for path in image_paths]
    daemon = daemon_named_by(file, state_dir)
    _talk(daemon, daemon.chat_model_named(model) if model else LOCAL, words, images, **flags)


@click.command()
@config_option
@state_option
@context_option
@threads_option
@click.argument("spec", shell_complete=model_names_or_files)
@click.argument("words", metavar="[PROMPT]...", nargs=-1)
@_chat_options
def run(
    file: Path | None,
    state_dir: str | None,
    context: int | None,
    threads: int | None,
    spec: str,
    words: tuple[str, ...],
    image_paths: tuple[Path, ...],
    **flags: Any,
) -> None:
    """Pull a model if need be, and talk to it as `sdcpd chat` does.

    SPEC is as for `sdcpd pull`, or a name from `sdcpd list`. It uses the running daemon if that
    can serve the model, and otherwise starts one that ends with the chat.
    """
    from sdcpd.cli.daemon_for_model import daemon_for
    from sdcpd.cli.image_files import read_image, split_at_images

    images = [read_image(path) for path in image_paths]
    has_path = any(isinstance(piece, Path) for piece in split_at_images(" ".join(words)))
    must_see = bool(images) or has_path
    with daemon_for(spec, file, state_dir, threads, must_see, context) as (daemon, name):
        _talk(daemon, name, words, images, **flags)


def _talk(
    daemon: "DaemonClient",
    model: str,
    words: Sequence[str],
    images: Sequence["ImageFile"],
    temperature: float | None,
    num_predict: int | None,
    keepalive: str | None,
    **flags: Any,
) -> None:
    from sdcpd.cli.background_answers import BackgroundAnswers
    from sdcpd.cli.conversation import ChatSettings, Conversation
    from sdcpd.cli.keyboard import single_question

    given = {"temperature": temperature, "num_predict": num_predict}
    parameters = {name: value for name, value in given.items() if value is not None}
    settings = ChatSettings(model, parameters=parameters, keep_alive=keepalive, **flags)
    with contextlib.suppress(ValueError):  # The API takes seconds only as a number.
        settings.keep_alive = int(keepalive or "")
    with BackgroundAnswers(daemon) as answers:
        conversation = Conversation(daemon, answers, settings, images)
        if question := single_question(words):
            conversation.take_turn(question)
        else:
            from sdcpd.cli.chat_commands import converse

            converse(conversation)
