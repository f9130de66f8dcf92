"""A conversation in the terminal, for `sdcpd chat` and `sdcpd run`."""

import contextlib
import re
import select
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from sdcpd.cli.client import DaemonClient
from sdcpd.errors import UserError
from sdcpd.text_files import decode_text

# A script may hand down an input that nobody will ever write to or close.
PIPE_WAIT_S = 3
# A model's text must not be able to drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_THINKING_COMMANDS = {"/think": True, "/set think": True, "/nothink": False, "/set nothink": False}
_HELP = """/think, /nothink  Turn reasoning on or off
/clear            Forget the conversation
/bye              Leave, as Ctrl-D does"""


def single_question(words: Sequence[str]) -> str | None:
    """Joins the words and whatever is piped in. Returns None if the user is to type instead."""
    asked = " ".join(word for word in words if word != "-")
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if not is_piped and "-" not in words:
        return asked or None
    if asked and "-" not in words and not select.select([sys.stdin], [], [], PIPE_WAIT_S)[0]:
        notice = f"Nothing was piped in within {PIPE_WAIT_S} s. To wait longer, add - as a word."
        click.echo(notice, err=True)
        return asked
    # A log with a stray byte, or a text that `head -c` cut short, is still worth asking about.
    piped = decode_text(sys.stdin.buffer.read(), errors="replace")
    return "\n\n".join(filter(None, (asked, piped)))


class Conversation:
    """A chat's turns that got some answer, and the `fields` that go into every request."""

    def __init__(self, daemon: DaemonClient, system: str | None, fields: dict[str, Any]) -> None:
        self._daemon = daemon
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def hold(self, question: str | None) -> None:
        """Answers one question, or with None those that the user types."""
        if question is not None:
            self._take_turn(question)
            return
        self._daemon.ask("GET", "/v1/models")  # so that nobody types a question in vain
        click.secho("/? lists the commands.", dim=True, err=True)
        for line in _typed():
            if line in ("/bye", "/exit"):
                return
            if not self._obey(line):
                try:
                    self._take_turn(line)
                except UserError as error:
                    click.secho(str(error), fg="red", err=True)

    def _obey(self, line: str) -> bool:
        """Carries out a command, or returns False for any other line, such as a /path."""
        if line in _THINKING_COMMANDS:
            self._fields["think"] = _THINKING_COMMANDS[line]
            reply = f"Reasoning is {'on' if self._fields['think'] else 'off'}."
        elif line == "/clear":
            self._turns.clear()
            reply = "The conversation is forgotten."
        elif line in ("/?", "/help"):
            reply = _HELP
        else:
            return False
        click.secho(reply, dim=True, err=True)
        return True

    def _take_turn(self, question: str) -> None:
        turn = {"role": "user", "content": question}
        messages = [*self._opening, *self._turns, turn]
        if answer := _show_answer(self._daemon, self._fields | {"messages": messages}):
            self._turns += [turn, {"role": "assistant", "content": answer}]


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if question := input("> ").strip():
                yield question
    click.echo()


def _show_answer(daemon: DaemonClient, body: dict[str, Any]) -> str:
    """Prints the answer as it arrives, and returns as much of it as came before any Ctrl-C."""
    answer = ""
    timings: dict[str, Any] = {}

    def show(chunk: dict[str, Any]) -> None:
        nonlocal answer
        timings.update(chunk.get("timings") or {})
        delta = chunk["choices"][0]["delta"]
        if thought := delta.get("reasoning_content"):
            click.secho(_CONTROLS.sub("", thought), dim=True, nl=False, err=True)
        if text := delta.get("content"):
            click.echo(_CONTROLS.sub("", text), nl=False)
            answer += text

    try:
        daemon.chat(body, show)
    except KeyboardInterrupt:
        return answer
    finally:
        click.echo()
    if not timings:
        raise UserError("The connection broke before the answer ended.")
    click.secho(
        f"{timings['predicted_n']} tokens at {timings['predicted_per_second']:.1f}/s; first after "
        f"{timings['prompt_ms'] / 1000:.2f} s, with {timings['cache_n']} cached; "
        f"{timings['draft_n_accepted']} of {timings['draft_n']} drafted were accepted",
        dim=True,
        err=True,
    )
    return answer
