"""A conversation with the daemon, for `sdcpd chat` and `sdcpd run`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from sdcpd.api_client import Json, Refused
from sdcpd.cli.background_answers import BackgroundAnswers
from sdcpd.cli.client import DaemonClient
from sdcpd.cli.image_files import ImageFile, existing_file, read_image, readings_of, split_at_images
from sdcpd.cli.keyboard import Question
from sdcpd.cli.terminal_text import printable, remark
from sdcpd.errors import UserError

# More tokens than any context has, so it lifts a model's own limit too.
_NO_LIMIT = 1 << 31
_WHICH_IMAGE = re.compile(r"(The image|Image (?P<number>\d+) of (?P<count>\d+))(?= cannot be used)")
_DOES_NOT_SEE = "This model does not see images."


@dataclass
class ChatSettings:
    """What the flags and the commands of a chat set. The model decides whatever is left out."""

    model: str
    system: str | None = None
    think: bool | str | None = None
    format: str | None = None
    keep_alive: float | str | None = None
    # By Ollama's names, such as `num_predict`.
    parameters: Json = field(default_factory=dict)
    shows_speed: bool = True


@dataclass(frozen=True)
class Message:
    role: str
    # No two texts are neighbours, since the daemon would put a line break between them.
    pieces: Sequence[str | ImageFile]

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def images(self) -> list[ImageFile]:
        return [piece for piece in self.pieces if isinstance(piece, ImageFile)]

    def as_item(self) -> Json:
        parts = [
            {"type": "input_text", "text": piece}
            if isinstance(piece, str)
            else {"type": "input_image", "image_url": piece.in_base64}
            for piece in self.pieces
        ]
        return {"role": self.role, "content": parts if self.images else self.text}


class Conversation:
    """A chat's settings, and its turns that got some answer."""

    def __init__(
        self,
        daemon: DaemonClient,
        answers: BackgroundAnswers,
        settings: ChatSettings,
        images: Sequence[ImageFile],
    ) -> None:
        self.daemon = daemon
        self._answers = answers
        self.settings = settings
        self._messages: list[Message] = []
        # By their names, how many of those messages the models that /save made hold themselves.
        self._num_saved: dict[str, int] = {}
        # These go with the next message, and with no later one if that is refused.
        self._waiting_images = list(images)
        self._num_dropped = 0

    @property
    def messages(self) -> list[Message]:
        """Those that the model must be sent. The daemon puts a saved model's own before them."""
        return self._messages[self._num_saved.get(self.settings.model, 0) :]

    def note_saved_as(self, name: str) -> None:
        self._num_saved[name] = len(self._messages)

    def forget(self) -> None:
        self._messages.clear()
        self._num_saved.clear()
        self._waiting_images.clear()
        self._num_dropped = 0

    def add_image(self, name: str) -> Path:
        if not self.daemon.sees(self.settings.model):
            raise UserError(_DOES_NOT_SEE)
        image = read_image(existing_file(name) or Path(readings_of(name)[-1]))
        self._waiting_images.append(image)
        return image.path

    def take_turn(self, question: Question) -> None:
        """Asks a question, and prints the answer. Raises UserError."""
        typed = self._with_images(question.typed)
        turn = Message("user", _with_piped([*self._waiting_images, *typed], question.piped))
        self._waiting_images = []
        try:
            response = self._show_answer_to(turn)
        except KeyboardInterrupt:
            return
        if response["status"] == "failed":
            raise UserError(_naming_the_file(response["error"]["message"], turn.images))
        if response["status"] == "cancelled":
            raise UserError("The answer was cancelled at the daemon.")
        self._say_what_was_dropped(response.get("dropped", {}))
        if self.settings.shows_speed:
            remark(_describe_speed(response["timings"]))

    def _show_answer_to(self, turn: Message) -> Json:
        """Prints the answer as it arrives, and keeps as much as came. Returns its response."""
        texts: list[str] = []

        def show(event: Json) -> None:
            if event["type"] == "response.reasoning_text.delta":
                click.secho(printable(event["delta"]), dim=True, nl=False, err=True)
            elif event["type"] == "response.output_text.delta":
                texts.append(event["delta"])
                click.echo(printable(event["delta"]), nl=False)

        try:
            # If the model has been removed meanwhile, the default one must not answer for it.
            self.daemon.listing_of(self.settings.model)
            return self._answers.ask(self._body([*self.messages, turn]), show)
        except Refused as refusal:
            raise UserError(_naming_the_file(str(refusal), turn.images)) from None
        finally:
            if answer := "".join(texts):
                self._messages += [turn, Message("assistant", [answer])]
            click.echo()

    def _say_what_was_dropped(self, dropped: Json) -> None:
        """Speaks only of a change. The messages are kept, since another model may have room."""
        count = dropped.get("messages", 0)
        if count and count != self._num_dropped:
            remark(f"The context is full, so the model no longer sees the {count} oldest messages.")
        self._num_dropped = count

    def _body(self, messages: list[Message]) -> Json:
        settings = self.settings
        opening = [Message("system", [settings.system])] if settings.system else []
        return {
            "model": settings.model,
            "input": [message.as_item() for message in (*opening, *messages)],
            "truncation": "auto",
            # These suit a chat, where a model states no sampling of its own.
            "defaults": "ollama",
            # With this word a model reasons if it can, unless its settings say otherwise.
            "think": "adaptive" if settings.think is None else settings.think,
            "text": {"format": {"type": "json_object" if settings.format else "text"}},
            "keep_alive": settings.keep_alive,
            **_as_fields(settings.parameters),
        }

    def _with_images(self, typed: str) -> list[str | ImageFile]:
        """Puts each image in the place of its path, and says so."""
        pieces = split_at_images(typed)
        paths = [piece for piece in pieces if isinstance(piece, Path)]
        if not paths:
            return [typed]
        if not self.daemon.sees(self.settings.model):
            remark(f"{_DOES_NOT_SEE} It gets only the path.")
            return [typed]
        read = [read_image(piece) if isinstance(piece, Path) else piece for piece in pieces]
        for path in paths:
            remark(f"Added the image {path}")
        return read


def _as_fields(parameters: Json) -> Json:
    """Turns Ollama's parameters into the fields of a request to /v1/responses."""
    fields = dict(parameters)
    if (limit := fields.pop("num_predict", None)) is not None:
        fields["max_output_tokens"] = limit if limit > 0 else _NO_LIMIT
    if fields.get("seed") == -1:  # Ollama's word for none
        del fields["seed"]
    return fields


def _with_piped(pieces: list[str | ImageFile], piped: str) -> list[str | ImageFile]:
    pieces = [piece for piece in pieces if piece]
    if not (pieces and piped):
        return pieces or [piped]
    *earlier, last = pieces
    if isinstance(last, str):
        return [*earlier, f"{last}\n\n{piped}"]
    return [*pieces, f"\n\n{piped}"]


def _naming_the_file(refusal: str, newest: Sequence[ImageFile]) -> str:
    """The daemon counts the images of the whole conversation, and does not know their names."""
    if not (which := _WHICH_IMAGE.match(refusal)):
        return refusal
    image = newest[int(which["number"] or 1) - int(which["count"] or 1) - 1]
    return f"The image {image.path}{refusal[which.end() :]}"


def _describe_speed(timings: Json) -> str:
    return (
        f"{timings['predicted_n']} tokens at {timings['predicted_per_second']:.1f}/s; first after "
        f"{timings['prompt_ms'] / 1000:.2f} s, with {timings['cache_n']} cached; "
        f"{timings['draft_n_accepted']} of {timings['draft_n']} drafted were accepted"
    )
