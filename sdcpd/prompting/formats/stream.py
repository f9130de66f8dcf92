"""A model's output as its parsers see it: text that may not all have arrived yet."""

import codecs
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from sdcpd.prompting.marks import split_at_mark, split_at_tokens, stop_stand_in
from sdcpd.prompting.request import write_json

Kind = Literal["reasoning", "text", "call", "arguments"]
T = TypeVar("T")
# A parser is a generator that yields whenever it needs more output, and returns what it has read.
Parsing = Generator[None, None, T]

# How much white space may stand before a mark that opens a part of the answer.
MAX_LEADING_SPACE = 4
WHITESPACE = " \t\n\r"

# In the unread text, a special token is one lone surrogate. No decoded text holds those, so a mark
# that is a token cannot be confused with the same letters written out.
_FIRST_STAND_IN = 0xD801
_SILENT_TOKEN = "\ud800"
_LEAD = re.compile(f"{_SILENT_TOKEN}?[{WHITESPACE}]{{0,{MAX_LEADING_SPACE}}}")


@dataclass(frozen=True)
class Piece:
    """A stretch of an answer that is all of one kind."""

    kind: Kind
    text: str  # for a call, the tool's name
    call_id: str = ""


class OutputEnded(Exception):
    """The output ended while a parser was waiting for more."""


class OutputStream:
    """Holds the output that no parser has read yet, and the pieces that they have made of the rest.

    The unread text is never longer than a token and a mark, so parsing takes linear time.
    """

    def __init__(self, mark_tokens: Mapping[str, int], stop_markers: Mapping[str, int]) -> None:
        self._stand_ins = {
            spelling: chr(code) for code, spelling in enumerate(mark_tokens, _FIRST_STAND_IN)
        }
        stops = {token: stop_stand_in(index) for index, token in enumerate(stop_markers.values())}
        marks = {token: self._stand_ins[spelling] for spelling, token in mark_tokens.items()}
        self._by_token = stops | marks
        # What each stand-in becomes where it is no mark. Text keeps those that a stop string holds.
        self._in_text = {ord(_SILENT_TOKEN): ""}
        self._elsewhere = self._in_text | dict.fromkeys(map(ord, stops.values()), "")
        self._encoded_marks: dict[str, str] = {}
        self._mark_ids = set(marks)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread = ""
        self._has_ended = False
        self._pieces: list[Piece] = []

    def append(self, token: int, data: bytes) -> None:
        stand_in = self._by_token.get(token, "" if data else _SILENT_TOKEN)
        if token in self._mark_ids:
            printed = data.decode(errors="replace")
            self._in_text[ord(stand_in)] = printed
            self._elsewhere[ord(stand_in)] = printed
        if stand_in and data:
            self._unread += self._decoder.decode(b"", final=True)
        self._unread += stand_in or self._decoder.decode(data)

    def end(self) -> None:
        self._unread += self._decoder.decode(b"", final=True)
        self._has_ended = True

    def take_pieces(self) -> list[Piece]:
        pieces = self._pieces
        self._pieces = []
        return pieces

    def emit(self, kind: Kind, text: str) -> None:
        text = text.translate(self._in_text if kind == "text" else self._elsewhere)
        if text and self._pieces and self._pieces[-1].kind == kind:
            self._pieces[-1] = replace(self._pieces[-1], text=self._pieces[-1].text + text)
        elif text:
            self._pieces.append(Piece(kind, text))

    def printed(self, text: str) -> str:
        """Returns `text` with what each special token prints in place of its stand-in."""
        return text.translate(self._elsewhere)

    def emit_call(self, name: str, call_id: str = "") -> None:
        self._pieces.append(Piece("call", name, call_id))

    def emit_json(self, text: str) -> None:
        self.emit("arguments", text)

    def emit_in_string(self, text: str) -> None:
        """Adds raw text to a JSON string of the arguments that has been opened."""
        self.emit_json(write_json(self.printed(text))[1:-1])

    def _encoded(self, mark: str) -> str:
        if mark not in self._encoded_marks:
            parts = split_at_tokens(mark, self._stand_ins)
            parts[1::2] = [self._stand_ins[spelling] for spelling in parts[1::2]]
            self._encoded_marks[mark] = "".join(parts)
        return self._encoded_marks[mark]

    def _wait(self) -> Parsing[None]:
        if self._has_ended:
            raise OutputEnded
        yield

    def _comes_at(self, position: int, encoded: str) -> bool | None:
        """Says whether a mark stands at `position`, or None while it is too early to tell."""
        text = self._unread[position : position + len(encoded)]
        if len(text) < len(encoded) and encoded.startswith(text) and not self._has_ended:
            return None
        return text == encoded

    def comes_next(self, mark: str) -> Parsing[bool]:
        while (comes := self._comes_at(0, self._encoded(mark))) is None:
            yield
        return comes

    def skip(self, mark: str) -> Parsing[bool]:
        """Reads `mark` if it comes next, and otherwise nothing."""
        comes = yield from self.comes_next(mark)
        if comes:
            self._unread = self._unread[len(self._encoded(mark)) :]
        return comes

    def skip_opening(self, mark: str) -> Parsing[bool]:
        """Reads `mark` as `skip` does, but lets a control token and a little space come first."""
        encoded = self._encoded(mark.lstrip())
        while True:
            lead = _LEAD.match(self._unread)
            start = lead.end() if lead else 0
            comes = self._comes_at(start, encoded)
            if comes:
                self._unread = self._unread[start + len(encoded) :]
            if comes is not None:
                return comes
            yield

    def skip_space(self, characters: str = WHITESPACE) -> Parsing[None]:
        """Reads past `characters`, and returns once something else comes next."""
        self._unread = self._unread.lstrip(characters)
        while not self._unread:
            yield from self._wait()
            self._unread = self._unread.lstrip(characters)

    def take(self, count: int) -> Parsing[str]:
        while len(self._unread) < count:
            yield from self._wait()
        text = self._unread[:count]
        self._unread = self._unread[count:]
        return self.printed(text)

    def copy_until(self, receive: Callable[[str], None], *marks: str) -> Parsing[str]:
        """Hands on the text before the first of `marks` as it arrives, and returns that mark."""
        by_encoding = {self._encoded(mark): mark for mark in marks}
        while True:
            text, found, self._unread = split_at_mark(self._unread, list(by_encoding))
            receive(text)
            if found is not None:
                return by_encoding[found]
            if self._has_ended:
                receive(self._unread)
            yield from self._wait()

    def take_until(self, *marks: str) -> Parsing[tuple[str, str]]:
        """Reads through the first of `marks`, and returns the text before it and that mark."""
        parts: list[str] = []
        mark = yield from self.copy_until(parts.append, *marks)
        return self.printed("".join(parts)), mark

    def put_back(self, mark: str) -> None:
        self._unread = self._encoded(mark) + self._unread

    def emit_until(self, kind: Kind, *marks: str) -> Parsing[str]:
        """Emits the text before the first of `marks` as `kind`, and returns that mark.

        White space before a mark is only layout, so it is held back until something follows.
        """
        held: list[str] = []

        def receive(text: str) -> None:
            words = text.rstrip() if marks else text
            if words:
                self.emit(kind, "".join(held) + words)
                held.clear()
            held.append(text[len(words) :])

        try:
            return (yield from self.copy_until(receive, *marks))
        except OutputEnded:
            if kind == "text":
                self.emit(kind, "".join(held))
            raise
