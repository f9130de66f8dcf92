"""A conversation in the terminal, for `sdcpd chat` and `sdcpd run`."""

import contextlib
import re
import select
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from sdcpd.api_client import Json, Refused
from sdcpd.cli.client import DaemonClient
from sdcpd.cli.image_files import ImageFile, existing_file, read_image, readings_of, split_at_images
from sdcpd.config.model_names import LOCAL
from sdcpd.errors import UserError
from sdcpd.text_files import decode_text

# A script may hand down an input that nobody will ever write to or close.
PIPE_WAIT_S = 3
# A model's text must not be able to drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WHICH_IMAGE = re.compile(r"(The image|Image (?P<number>\d+) of (?P<count>\d+))(?= cannot be used)")
_DOES_NOT_SEE = "This model does not see images."
_THINKING_COMMANDS = {"/think": True, "/set think": True, "/nothink": False, "/set nothink": False}
_HELP = """/image FILE       Add a picture to the next message. A path like ./a.png does so too
/think, /nothink  Turn reasoning on or off
/clear            Forget the conversation
/bye              Leave, as Ctrl-D does"""


@dataclass(frozen=True)
class Question:
    typed: str
    # Anyone may have written this, so a path in it is never opened.
    piped: str = ""


def single_question(words: Sequence[str]) -> Question | None:
    """Takes the words and whatever is piped in. Returns None if the user is to type instead."""
    asked = " ".join(word for word in words if word != "-")
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if not is_piped and "-" not in words:
        return Question(asked) if asked else None
    if asked and "-" not in words and not select.select([sys.stdin], [], [], PIPE_WAIT_S)[0]:
        notice = f"Nothing was piped in within {PIPE_WAIT_S} s. To wait longer, add - as a word."
        click.echo(notice, err=True)
        return Question(asked)
    # A log with a stray byte, or a text that `head -c` cut short, is still worth asking about.
    return Question(asked, decode_text(sys.stdin.buffer.read(), errors="replace"))


class Conversation:
    """A chat's turns that got some answer, and the `fields` that go into every request."""

    def __init__(
        self, daemon: DaemonClient, system: str | None, fields: Json, images: Sequence[ImageFile]
    ) -> None:
        self._daemon = daemon
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        # These go with the next message, and with no later one if that is refused.
        self._waiting_images = list(images)

    def hold(self, question: Question | None) -> None:
        """Answers one question, or with None those that the user types."""
        if question is not None:
            self._take_turn(question)
            return
        self._daemon.ask("GET", "/v1/models")  # so that nobody types a question in vain
        click.secho("/? lists the commands.", dim=True, err=True)
        for line in _typed():
            if line in ("/bye", "/exit"):
                return
            try:
                if not self._obey(line):
                    self._take_turn(Question(line))
            except UserError as error:
                click.secho(str(error), fg="red", err=True)

    def _obey(self, line: str) -> bool:
        """Carries out a command, or returns False for any other line, such as a /path."""
        if line in _THINKING_COMMANDS:
            self._fields["think"] = _THINKING_COMMANDS[line]
            reply = f"Reasoning is {'on' if self._fields['think'] else 'off'}."
        elif line == "/clear":
            self._turns.clear()
            self._waiting_images.clear()
            reply = "The conversation is forgotten."
        elif line.split()[0] == "/image":
            reply = self._add_image(line.removeprefix("/image").strip())
        elif line in ("/?", "/help"):
            reply = _HELP
        else:
            return False
        click.secho(reply, dim=True, err=True)
        return True

    def _add_image(self, name: str) -> str:
        if not name:
            raise UserError("Name a file, as in /image photo.jpg.")
        if not self._sees():
            raise UserError(_DOES_NOT_SEE)
        image = read_image(existing_file(name) or Path(readings_of(name)[-1]))
        self._waiting_images.append(image)
        return f"{image.path} goes with your next message."

    def _take_turn(self, question: Question) -> None:
        typed = self._with_images(question.typed)
        pieces = [*self._waiting_images, *typed]
        self._waiting_images = []
        turn = {"role": "user", "content": _content_of(pieces, question.piped)}
        messages = [*self._opening, *self._turns, turn]
        images = [piece for piece in pieces if isinstance(piece, ImageFile)]
        try:
            answer = _show_answer(self._daemon, self._fields | {"messages": messages})
        except Refused as refusal:
            raise UserError(_naming_the_file(str(refusal), images)) from None
        if answer:
            self._turns += [turn, {"role": "assistant", "content": answer}]

    def _with_images(self, typed: str) -> list[str | ImageFile]:
        """Puts each image in the place of its path, and says so."""
        pieces = split_at_images(typed)
        paths = [piece for piece in pieces if isinstance(piece, Path)]
        if not paths:
            return [typed]
        if not self._sees():
            click.secho(f"{_DOES_NOT_SEE} It gets only the path.", dim=True, err=True)
            return [typed]
        read = [read_image(piece) if isinstance(piece, Path) else piece for piece in pieces]
        for path in paths:
            click.secho(f"Added the image {path}", dim=True, err=True)
        return read

    def _sees(self) -> bool:
        return self._daemon.sees(self._fields["model"] or LOCAL)


def _content_of(pieces: Sequence[str | ImageFile], piped: str) -> str | list[Json]:
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n\n".join(filter(None, (*texts, piped)))
    return [
        piece.part if isinstance(piece, ImageFile) else {"type": "text", "text": piece}
        for piece in (*pieces, piped)
        if isinstance(piece, ImageFile) or piece.strip()
    ]


def _naming_the_file(refusal: str, newest: Sequence[ImageFile]) -> str:
    """The daemon counts the images of the whole conversation, and does not know their names."""
    if not (which := _WHICH_IMAGE.match(refusal)):
        return refusal
    image = newest[int(which["number"] or 1) - int(which["count"] or 1) - 1]
    return f"The image {image.path}{refusal[which.end() :]}"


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
