"""`sdcpd chat`."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

import click

from sdcpd.cli.options import config_option, state_option
from sdcpd.cli.running import Connection
from sdcpd.cli.service import settings
from sdcpd.errors import UserError

# A model's text must not be able to drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@config_option
@state_option
@click.argument("words", nargs=-1)
@click.option("--model", metavar="NAME", help="One of the daemon's models, if not its default.")
@click.option("--system", metavar="TEXT", help="Instructions for the whole conversation.")
@click.option("--temperature", type=click.FloatRange(min=0), default=0.7, show_default=True)
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="For each answer.")
def chat(
    file: Path | None,
    state_dir: str | None,
    words: tuple[str, ...],
    system: str | None,
    **fields: Any,
) -> None:
    """Talk to the running daemon, and see each answer's speed and how well it was drafted.

    With WORDS, or with text piped in, it answers once. Otherwise Ctrl-C stops an answer, and
    Ctrl-D ends the chat.
    """
    with settings(file, {"state_dir": state_dir}) as config:
        connection = Connection(config)
    messages = [{"role": "system", "content": system}] if system else []
    is_interactive = not words and sys.stdin.isatty()
    if is_interactive:
        connection.ask("GET", "/v1/models")  # so that nobody types a question in vain
    for question in _typed() if is_interactive else [" ".join(words) or _piped()]:
        turn = {"role": "user", "content": question}
        try:
            answer = _show_answer(
                connection, fields | {"messages": [*messages, turn], "stream": True}
            )
        except UserError as error:
            if not is_interactive:
                raise
            click.secho(str(error), fg="red", err=True)
        else:
            messages += [turn, {"role": "assistant", "content": answer}]


def _piped() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if question := input("> ").strip():
                yield question
    click.echo()


def _show_answer(connection: Connection, body: dict[str, Any]) -> str:
    answer, timings = "", None
    try:
        with connection.open("POST", "/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[5:])
                    if "error" in event:
                        raise UserError(event["error"]["message"])
                    delta, timings = event["choices"][0]["delta"], event.get("timings")
                    thought = _CONTROLS.sub("", delta.get("reasoning_content", ""))
                    click.secho(thought, dim=True, nl=False, err=True) if thought else None
                    click.echo(_CONTROLS.sub("", delta.get("content", "")), nl=False)
                    answer += delta.get("content", "")
    except KeyboardInterrupt:
        return answer
    except (OSError, HTTPException):
        pass
    finally:
        click.echo()
    if timings is None:
        raise UserError("The connection broke before the answer ended.")
    click.secho(
        f"{timings['predicted_n']} tokens at {timings['predicted_per_second']:.1f}/s; first after "
        f"{timings['prompt_ms'] / 1000:.2f} s, with {timings['cache_n']} cached; "
        f"{timings['draft_n_accepted']} of {timings['draft_n']} drafted were accepted",
        dim=True,
        err=True,
    )
    return answer
