"""Calls with a tag for each argument: Qwen3-Coder, Qwen3.5, Nemotron, GLM and their kin.

A string stands between its tags as it is, so a whole file needs no escapes. Other values are JSON.
In most of these formats only the tool's schema tells the string "1" from the number.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sdcpd.prompting.formats.base import OTHER_ARGUMENTS, AnswerForm, DecodedCall, OutputFormat
from sdcpd.prompting.formats.json_calls import copy_rest_of_string
from sdcpd.prompting.formats.lark import ANY_TEXT, LarkWriter, literal, one_of
from sdcpd.prompting.formats.stream import OutputStream, Parsing
from sdcpd.prompting.formats.values import (
    JSON_WORDS,
    Alternative,
    alternatives_of,
    members_rule,
    raw_string,
)
from sdcpd.prompting.request import Json, write_json
from sdcpd.prompting.schemas.enforcing import Arguments
from sdcpd.prompting.schemas.normalising import TYPES
from sdcpd.prompting.schemas.rules import value_rules
from sdcpd.prompting.schemas.signatures import types_of

_STRING = frozenset({"string"})
_NO_STRING = TYPES - _STRING
_OTHER_KEY = r'/[^<>"\n]+/'


@dataclass(frozen=True, kw_only=True)
class XmlCalls(OutputFormat):
    """A format in which each argument's key and value stand between marks."""

    # From the tool's name to the first key, or to the end of a call that has no arguments.
    before_first_key: str
    no_arguments: str
    # From a key to its value. The second is for what is no string, if the format has one.
    before_value: str
    before_json_value: str | None = None
    after_value: str
    # From there to the next key, or to the end of the call.
    before_next_key: str
    after_last_value: str
    # Whether the template writes `True` and `None`, as Python does.
    has_python_words: bool = False

    def _write_value(self, value: Any) -> str:
        is_word = value is None or isinstance(value, bool)
        if isinstance(value, str) or (is_word and self.has_python_words):
            return str(value)
        return write_json(value)

    def write_call(self, call: DecodedCall) -> str:
        if not call.arguments:
            return call.name + self.no_arguments
        written = []
        for key, value in call.arguments.items():
            own = None if isinstance(value, str) else self.before_json_value
            before = own or self.before_value
            written.append(key + before + self._write_value(value) + self.after_value)
        arguments = self.before_next_key.join(written)
        return call.name + self.before_first_key + arguments + self.after_last_value

    def call_rule(self, lark: LarkWriter, name: str, arguments: Arguments) -> str:
        forms = []
        for signature in arguments.signatures:
            if not signature.required:
                forms.append(lark.mark(self.no_arguments))
            if signature.members or signature.others is not None:
                members = members_rule(
                    lark,
                    signature,
                    lambda key, schema: f"{key} {self._value_rule(lark, schema)}",
                    separator=self.before_next_key,
                    key_spellings=lambda key: [key],
                    other_key=_OTHER_KEY,
                    may_be_empty=False,
                )
                ending = lark.mark(self.after_last_value)
                forms.append(f"{lark.mark(self.before_first_key)} {members} {ending}")
        return f"{literal(name)} {one_of(forms)}"

    def _value_rule(self, lark: LarkWriter, schema: Json) -> str:
        """Returns an expression from the end of a key to the end of its value's closing tag."""
        alternatives = alternatives_of(lark, schema)
        strings = [text for each in alternatives for text in self._strings(lark, each)]
        forms = []
        if strings:
            text = ANY_TEXT if ANY_TEXT in strings else one_of(strings)
            forms.append(f"{lark.mark(self.before_value)} {lark.text_then(text, self.after_value)}")
        # Where nothing marks a value as a string, any text covers the other types too.
        if ANY_TEXT not in strings or self.before_json_value:
            others = [rule for each in alternatives for rule in self._other_values(lark, each)]
            before = lark.mark(self.before_json_value or self.before_value)
            if others:
                forms.append(f"{before} {one_of(others)} {lark.mark(self.after_value)}")
        return lark.rule(one_of(forms))

    def _strings(self, lark: LarkWriter, alternative: Alternative) -> Iterator[str]:
        if (choices := alternative.choices) is not None:
            yield from (write_json(value) for value in choices if isinstance(value, str))
        elif "string" in alternative.types:
            yield raw_string(lark, alternative)

    def _other_values(self, lark: LarkWriter, alternative: Alternative) -> Iterator[str]:
        values = alternative.choices
        if values is None:
            types = alternative.types
            values = [True, False] if "boolean" in types else []
            if "null" in types:
                values.append(None)
            for kind in sorted(types - {"string", "boolean", "null"}):
                name = lark.new_name()
                lark.add(*value_rules(name, alternative.narrowed_to(kind)))
                yield name
        for value in values:
            if value is None:
                # A model that means "nothing" must not be pushed to a value for want of its word.
                yield literal("null")
            if not isinstance(value, str):
                yield literal(self._write_value(value))

    def parse_call(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        name, mark = yield from stream.take_until(self.before_first_key, self.no_arguments)
        stream.emit_call(name)
        stream.emit_json("{")
        if mark == self.before_first_key:
            yield from self._parse_argument(stream, form, name)
            while (yield from stream.skip(self.before_next_key)):
                stream.emit_json(", ")
                yield from self._parse_argument(stream, form, name)
            yield from stream.take_until(self.after_last_value)
        stream.emit_json("}")

    def _parse_argument(self, stream: OutputStream, form: AnswerForm, tool: str) -> Parsing[None]:
        before_json = self.before_json_value or self.before_value
        key, mark = yield from stream.take_until(self.before_value, before_json)
        stream.emit_json(f"{write_json(key)}: ")
        if self.before_json_value:
            types = _STRING if mark == self.before_value else _NO_STRING
        else:
            listed = form.tools.get(tool, {})
            types = listed.get(key, listed.get(OTHER_ARGUMENTS, TYPES))
        if types == _STRING:
            stream.emit_json('"')
            yield from stream.copy_until(stream.emit_in_string, self.after_value)
            stream.emit_json('"')
        elif "string" in types:
            text, _ = yield from stream.take_until(self.after_value)
            stream.emit_json(_as_json(text, types))
        else:
            # The value is JSON, and a string inside it may hold the closing tag.
            parts: list[str] = []
            while (yield from stream.copy_until(parts.append, self.after_value, '"')) == '"':
                parts.append('"')
                yield from copy_rest_of_string(stream, parts.append)
            stream.emit_json(_as_json(stream.printed("".join(parts)), types))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _as_json(text: str, types: frozenset[str]) -> str:
    """Returns `text` itself if it is JSON of one of `types`, or else the string that it spells."""
    spelled = JSON_WORDS.get(text, text)
    try:
        value = json.loads(spelled, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return write_json(text)
    # A whole number may be written as 1.0 or 1e3, which Python reads as a float.
    is_whole = isinstance(value, float) and value.is_integer()
    own_types = types_of({"const": int(value) if is_whole else value})
    fits = "string" not in types or own_types & types
    return spelled if fits and not isinstance(value, str) else write_json(text)


QWEN_XML = XmlCalls(
    name="qwen-xml",
    opener="<tool_call>",
    before_name="\n<function=",
    before_first_key=">\n<parameter=",
    no_arguments=">\n</function>\n</tool_call>",
    before_value=">\n",
    after_value="\n</parameter>",
    before_next_key="\n<parameter=",
    after_last_value="\n</function>\n</tool_call>",
    between_calls="\n<tool_call>\n<function=",
)
QWEN_XML_WITH_PYTHON_WORDS = replace(QWEN_XML, has_python_words=True)
GLM = XmlCalls(
    name="glm",
    opener="<tool_call>",
    before_first_key="\n<arg_key>",
    no_arguments="\n</tool_call>",
    before_value="</arg_key>\n<arg_value>",
    after_value="</arg_value>",
    before_next_key="\n<arg_key>",
    after_last_value="\n</tool_call>",
    between_calls="\n<tool_call>",
)
MINIMAX = XmlCalls(
    name="minimax",
    opener="<minimax:tool_call>",
    before_name='\n<invoke name="',
    before_first_key='">\n<parameter name="',
    no_arguments='">\n</invoke>',
    before_value='">',
    after_value="</parameter>",
    before_next_key='\n<parameter name="',
    after_last_value="\n</invoke>",
    between_calls='\n<invoke name="',
    closer="\n</minimax:tool_call>",
)
