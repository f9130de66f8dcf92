"""Keeps each image's place in a chat while its history is reshaped and its template rendered.

An image becomes one character that the request does not have, so no text can forge it, and nothing
that joins, trims or quotes the text can cut it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from sdcpd.api_errors import ApiError
from sdcpd.preparer.markers import Flag
from sdcpd.prompting.request import Chat, ChatMessage

# What shows an image's place in a prompt that is given as text. It is mtmd's usual marker.
SHOWN_AS = "<__media__>"

Tokens = tuple[int, ...]


class StandIns:
    """The stand-ins of one chat's images. Equal images share one."""

    def __init__(self, chat: Chat, unused: Iterator[Flag]) -> None:
        self._counts = Counter(image.tokens for each in chat.messages for image in each.images)
        self._flags = dict(zip(self._counts, unused, strict=False))
        self._tokens = {
            spelling: tokens
            for tokens, flag in self._flags.items()
            for spelling in (flag.character, flag.escaped)
        }
        self._any = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")

    def put_in(self, message: ChatMessage) -> ChatMessage:
        if not message.images:
            return message
        pieces = []
        position = 0
        for image in message.images:
            pieces += [
                message.content[position : image.offset],
                self._flags[image.tokens].character,
            ]
            position = image.offset
        return replace(message, content="".join([*pieces, message.content[position:]]), images=())

    def check(self, rendered: str) -> None:
        """Raises ApiError unless the template has shown each image once."""
        shown = Counter(piece for piece in self.split(rendered) if isinstance(piece, tuple))
        if shown != self._counts:
            fault = "leaves out" if self._counts - shown else "repeats"
            raise ApiError(
                f"The model's chat template {fault} the part of a message that holds an image. "
                "Send the image in a message from the user.",
                "messages",
            )

    def split(self, rendered: str) -> list[str | Tokens]:
        """Returns the texts, and between them the tokens of each image."""
        pieces = self._any.split(rendered) if self._tokens else [rendered]
        return [self._tokens[piece] if n % 2 else piece for n, piece in enumerate(pieces)]

    def shown_in(self, rendered: str) -> str:
        return "".join(each if isinstance(each, str) else SHOWN_AS for each in self.split(rendered))
