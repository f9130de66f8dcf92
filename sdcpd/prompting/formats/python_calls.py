"""LFM's calls, a list in Python: `<|tool_call_start|>[name(key="text")]<|tool_call_end|>`."""

import re
from dataclasses import dataclass, replace
from typing import Any

from sdcpd.prompting.formats.lark import LarkWriter, literal, one_of, times
from sdcpd.prompting.formats.literals import LiteralCalls, ObjectSyntax
from sdcpd.prompting.formats.stream import OutputStream, Parsing
from sdcpd.prompting.formats.values import Alternative
from sdcpd.prompting.request import write_json

_QUOTES = "\"'"
# Python's escapes that JSON lacks, with the number of hexadecimal digits that each takes.
_HEX_ESCAPES = {"x": 2, "U": 8}
_JSON_ESCAPES = '"\\bfnrtu'
_ESCAPE = r"""\\(["'\\bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[1-9a-fA-F][0-9a-fA-F]{4})"""
# As in Python, this stands for itself. It is two characters, so a bounded string cannot have it.
_UNKNOWN_ESCAPE = r"\\[^xuU]"


@dataclass(frozen=True, kw_only=True)
class PythonCalls(LiteralCalls):
    """Calls in Python's syntax.

    The templates write a dict as JSON and a list as Python, so both spellings are read anywhere.
    """

    quote: str = '"'

    def write_value(self, value: Any) -> str:
        if isinstance(value, str):
            escaped = write_json(value)[1:-1]
            if self.quote == "'":
                escaped = re.sub(r"\\.|'", lambda match: _requoted(match[0]), escaped)
            return self.quote + escaped + self.quote
        return write_json(value) if isinstance(value, dict) else str(value)

    def choice_rule(self, lark: LarkWriter, value: Any) -> str:
        return one_of(map(literal, (self.write_value(value), write_json(value), repr(value))))

    def string_rule(self, lark: LarkWriter, alternative: Alternative) -> str:
        if alternative.stated("pattern"):
            lark.omissions.append("a `pattern`")
        bounds = alternative.bounds("Length")
        escape = f"{_ESCAPE}|{_UNKNOWN_ESCAPE}" if bounds == (0, None) else _ESCAPE
        strings = (rf"{quote}([^{quote}\\]|{escape}){times(*bounds)}{quote}" for quote in _QUOTES)
        return lark.terminal(f"/{'|'.join(strings)}/")

    def parse_string(self, stream: OutputStream) -> Parsing[bool]:
        for quote in _QUOTES:
            if (yield from stream.skip(quote)):
                stream.emit_json('"')
                while (yield from stream.copy_until(stream.emit_in_string, quote, "\\")) == "\\":
                    yield from _parse_escape(stream)
                stream.emit_json('"')
                return True
        return False


def _requoted(part: str) -> str:
    return {'\\"': '"', "'": "\\'"}.get(part, part)


def _parse_escape(stream: OutputStream) -> Parsing[None]:
    letter = yield from stream.take(1)
    if letter in _HEX_ESCAPES:
        digits = yield from stream.take(_HEX_ESCAPES[letter])
        is_character = re.fullmatch("[0-9a-fA-F]{2}|000[1-9a-fA-F][0-9a-fA-F]{4}", digits)
        stream.emit_in_string(chr(int(digits, 16)) if is_character else f"\\{letter}{digits}")
    elif letter and letter in _JSON_ESCAPES:
        stream.emit_json("\\" + letter)
    else:
        stream.emit_in_string(letter if letter == "'" else "\\" + letter)


LFM = PythonCalls(
    name="lfm",
    opener="<|tool_call_start|>",
    before_name="[",
    arguments_syntax=ObjectSyntax("(", "=", ")"),
    object_syntax=ObjectSyntax("{", ": ", "}", quotes_keys=True),
    comma=", ",
    between_calls=", ",
    closer="]<|tool_call_end|>",
    signs=("List of tools: ", "<|im_start|>"),
)
LFM_WITH_SINGLE_QUOTES = replace(LFM, quote="'")
