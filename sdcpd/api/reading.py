"""Sorts the model's output into reasoning, text and tool calls as it arrives."""

import codecs
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from sdcpd.api.syntax import END_THINK, THINK, Syntax
from sdcpd.api.text import split_at_mark

Kind = Literal["reasoning", "text", "call", "arguments"]
# Put before a special token's spelling, to tell it from the same letters written as text.
_SPECIAL = "\ufdd0"


@dataclass(frozen=True)
class Piece:
    kind: Kind
    text: str  # for a call, the tool's name
    call_id: str = ""


class Reader:
    """Each state reads what it can of the unread text, and returns whether to go on."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._form = form = syntax.tool_format if syntax.tools else None
        parts = [THINK, END_THINK] if syntax.may_think else []
        if form:
            parts += [form.opener, *form.before_name, *form.before_arguments]
            parts += form.before_next_name or ()
        self._spellings = {
            syntax.specials[part]: (_SPECIAL + part).encode()
            for part in parts
            if part in syntax.specials
        }
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread = ""
        self._pieces: list[Piece] = []
        self._state: Callable[[], bool] = self._at_answer
        if syntax.may_think:
            self._state = (
                self._after_space(self._in_thought) if syntax.is_thinking else self._at_start
            )
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def feed(self, token: int, data: bytes) -> list[Piece]:
        self._unread += self._decoder.decode(self._spellings.get(token, data))
        while self._unread and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        """What was held back in case it became a mark."""
        self._unread += self._decoder.decode(b"", True)
        if self._state in (self._at_start, self._at_answer, self._in_text):
            self._emit("text", self._unread)
        elif self._state == self._in_thought:
            self._emit("reasoning", self._unread.rstrip())
        self._unread = ""
        return self.feed(-1, b"")

    def _mark(self, parts: Iterable[str]) -> str:
        return "".join(_SPECIAL * (part in self._syntax.specials) + part for part in parts)

    def _emit(self, kind: Kind, text: str) -> None:
        if text := text.replace(_SPECIAL, "") if self._spellings else text:
            self._pieces.append(Piece(kind, text))

    def _after_space(self, state: Callable[[], bool]) -> Callable[[], bool]:
        def skip_space() -> bool:
            self._unread = self._unread.lstrip()
            self._state = state if self._unread else skip_space
            return True

        return skip_space

    def _begins_with(self, mark: str) -> bool | None:
        """None while it is too early to say."""
        text = self._unread.lstrip()
        return None if len(text) < len(mark) and mark.startswith(text) else text.startswith(mark)

    def _at_start(self) -> bool:
        thinks = self._begins_with(self._mark([THINK]))
        if thinks:
            self._unread = self._unread.lstrip().removeprefix(self._mark([THINK]))
        if thinks is not None:
            self._state = self._after_space(self._in_thought) if thinks else self._at_answer
        return thinks is not None

    def _read_up_to(self, kind: Kind, mark: str) -> bool:
        """Space just before the mark is layout, so space is held back until something follows."""
        before, found, rest = split_at_mark(self._unread, [mark])
        self._emit(kind, before.rstrip())
        self._unread = rest if found else before[len(before.rstrip()) :] + rest
        return found is not None

    def _in_thought(self) -> bool:
        if has_ended := self._read_up_to("reasoning", self._mark([END_THINK])):
            self._state = self._after_space(self._at_answer)
        return has_ended

    def _at_answer(self) -> bool:
        form = self._form
        # A string in the JSON may spell the opener, so with a schema only the start counts.
        if form is None or (form.opener and self._syntax.schema is None):
            self._state = self._in_text
            return True
        head = self._mark([form.opener, *form.before_name])
        calls = self._begins_with(head) if not self._unread[0].isspace() else False
        if calls:
            self._state = self._at_name(head)
        elif calls is not None:
            self._form, self._state = None, self._in_text
        return calls is not None

    def _in_text(self) -> bool:
        if self._form is None:
            self._emit("text", self._unread)
            self._unread = ""
        elif self._read_up_to("text", self._mark([self._form.opener])):
            self._state = self._at_name(self._mark(self._form.before_name))
            return True
        return False

    def _at_name(self, head: str) -> Callable[[], bool]:
        def read_name() -> bool:
            tail = self._mark(self._form.before_arguments if self._form else ())
            after_head = self._unread.partition(head)[2] if head else self._unread
            name, found, rest = after_head.partition(tail)
            if found:
                self._emit("call", name)
                self._unread, self._state = rest, self._in_arguments
            return bool(found)

        return read_name

    def _in_arguments(self) -> bool:
        end = next((i for i, c in enumerate(self._unread, 1) if self._closes_object(c)), None)
        self._emit("arguments", self._unread[:end])
        self._unread = self._unread[end:] if end else ""
        if end and self._form:
            self._state = self._at_name(self._mark(self._form.before_next_name or ()))
        return end is not None

    def _closes_object(self, character: str) -> bool:
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
            return False
        self._in_string = character == '"'
        self._depth += (character == "{") - (character == "}")
        return character == "}" and self._depth == 0
