"""Calls whose arguments nest like JSON, but have their own quotes, keys and words."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sdcpd.prompting.formats.base import AnswerForm, DecodedCall, OutputFormat
from sdcpd.prompting.formats.lark import LarkWriter, literal, one_of, times
from sdcpd.prompting.formats.stream import OutputStream, Parsing
from sdcpd.prompting.formats.values import JSON_WORDS, Alternative, alternatives_of, members_rule
from sdcpd.prompting.request import Json, write_json
from sdcpd.prompting.schemas.enforcing import Arguments
from sdcpd.prompting.schemas.normalising import split, standalone
from sdcpd.prompting.schemas.rules import json_rule
from sdcpd.prompting.schemas.signatures import Signature, standalone_signatures
from sdcpd.protocol.logit_processor import GrammarFailed

# Schemas that refer to one another can combine without end. Past this many, any value is allowed.
MAX_VALUE_RULES = 4096


@dataclass(frozen=True)
class ObjectSyntax:
    """The punctuation with which a format writes an object."""

    opener: str
    after_key: str
    closer: str
    # Whether the keys are strings, in either of Python's quotes. If not, they are bare.
    quotes_keys: bool = False

    def key_spellings(self, key: str) -> list[str]:
        return [write_json(key), repr(key)] if self.quotes_keys else [key]

    @property
    def other_key(self) -> str:
        """A terminal expression for a key that no schema lists."""
        if self.quotes_keys:
            return r"""/"[^"\\\x00-\x1f]*"|'[^'\\\x00-\x1f]*'/"""
        return r"""/[^\x00-\x20:=,(){}\[\]<>"'][^\x00-\x1f:=,(){}\[\]<>"']*/"""


@dataclass(frozen=True, kw_only=True)
class LiteralCalls(OutputFormat):
    """Translates between JSON and the format's literals. A subclass knows its strings."""

    arguments_syntax: ObjectSyntax
    object_syntax: ObjectSyntax
    comma: str
    after_arguments: str = ""

    @abstractmethod
    def write_value(self, value: Any) -> str:
        """Writes an argument's value as the format's templates do."""

    @abstractmethod
    def choice_rule(self, lark: LarkWriter, value: Any) -> str:
        """Returns an expression for the ways to write one given value."""

    @abstractmethod
    def string_rule(self, lark: LarkWriter, alternative: Alternative) -> str: ...

    @abstractmethod
    def parse_string(self, stream: OutputStream) -> Parsing[bool]:
        """Reads a string into JSON if one comes next, and otherwise nothing."""

    def write_object(self, members: Json, syntax: ObjectSyntax) -> str:
        written = (
            syntax.key_spellings(key)[0] + syntax.after_key + self.write_value(value)
            for key, value in members.items()
        )
        return syntax.opener + self.comma.join(written) + syntax.closer

    def write_call(self, call: DecodedCall) -> str:
        arguments = self.write_object(call.arguments, self.arguments_syntax)
        return call.name + arguments + self.after_arguments

    def call_rule(self, lark: LarkWriter, name: str, arguments: Arguments) -> str:
        rules = _ValueRules(self, lark)
        forms = [rules.object(each, self.arguments_syntax) for each in arguments.signatures]
        rules.write_pending()
        return f"{literal(name)} {one_of(forms)} {lark.mark(self.after_arguments)}"

    def parse_call(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        name, _ = yield from stream.take_until(self.arguments_syntax.opener)
        stream.emit_call(name)
        stream.emit_json("{")
        # The open objects, and None for each open list. Recursion would run out of stack.
        containers: list[ObjectSyntax | None] = [self.arguments_syntax]
        while containers:
            syntax = containers[-1]
            if (yield from stream.skip(syntax.closer if syntax else "]")):
                stream.emit_json("}" if syntax else "]")
                containers.pop()
                continue
            if (yield from stream.skip(self.comma)):
                stream.emit_json(", ")
            if syntax:
                yield from self._parse_key(stream, syntax)
            yield from self._parse_value(stream, containers)
        yield from stream.skip(self.after_arguments)

    def _parse_key(self, stream: OutputStream, syntax: ObjectSyntax) -> Parsing[None]:
        if syntax.quotes_keys and (yield from self.parse_string(stream)):
            yield from stream.skip(syntax.after_key)
        else:
            key, _ = yield from stream.take_until(syntax.after_key)
            stream.emit_json(write_json(key))
        stream.emit_json(": ")

    def _parse_value(
        self, stream: OutputStream, containers: list[ObjectSyntax | None]
    ) -> Parsing[None]:
        """Reads a string, a number or a word whole, and only the opener of a container."""
        if (yield from stream.skip(self.object_syntax.opener)):
            stream.emit_json("{")
            containers.append(self.object_syntax)
        elif (yield from stream.skip("[")):
            stream.emit_json("[")
            containers.append(None)
        elif not (yield from self.parse_string(stream)):
            closer = containers[-1].closer if containers[-1] else "]"
            word, mark = yield from stream.take_until(self.comma, closer)
            stream.put_back(mark)
            stream.emit_json(JSON_WORDS.get(word, word))


class _ValueRules:
    """Writes the rules for one tool's values. A schema that refers to itself gets one rule."""

    def __init__(self, output_format: LiteralCalls, lark: LarkWriter) -> None:
        self._format = output_format
        self._lark = lark
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Json]] = []

    def object(self, signature: Signature, syntax: ObjectSyntax) -> str:
        marks = (syntax.closer, self._format.comma)
        for key in () if syntax.quotes_keys else signature.members:
            if syntax.after_key in key or key.startswith(marks):
                raise GrammarFailed("without quotes, a key could not be told from its surroundings")
        members = members_rule(
            self._lark,
            signature,
            lambda key, schema: f"{key} {literal(syntax.after_key)} {self._name_for(schema)}",
            separator=self._format.comma,
            key_spellings=syntax.key_spellings,
            other_key=syntax.other_key,
        )
        return f"{literal(syntax.opener)} {members} {literal(syntax.closer)}"

    def _name_for(self, schema: Json) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._lark.new_name()
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def write_pending(self) -> None:
        for count, (name, schema) in enumerate(self._pending):
            if count >= MAX_VALUE_RULES and split(schema)[1]:
                self._lark.omissions.append("it has too many different values")
                self._lark.add(f"{name}: {self._name_for({})}")
                continue
            alternatives = alternatives_of(self._lark, schema)
            forms = [form for each in alternatives for form in self._forms(each)]
            self._lark.add(f"{name}: {one_of(forms)}")

    def _forms(self, alternative: Alternative) -> Iterator[str]:
        values = alternative.choices
        if values is not None:
            yield from (self._format.choice_rule(self._lark, value) for value in values)
            return
        for kind in sorted(alternative.types):
            if kind == "string":
                yield self._format.string_rule(self._lark, alternative)
            elif kind == "array":
                yield self._list(alternative)
            elif kind == "object":
                for signature in standalone_signatures(alternative.narrowed_to(kind)):
                    yield self.object(signature, self._format.object_syntax)
            elif kind == "null":
                yield self._format.choice_rule(self._lark, None)
            elif kind == "boolean":
                yield from (self._format.choice_rule(self._lark, each) for each in (True, False))
            else:
                yield self._lark.rule(json_rule(alternative.narrowed_to(kind)))

    def _list(self, alternative: Alternative) -> str:
        least, most = alternative.bounds("Items")
        schemas = [each for each in alternative.stated("items") if each is not True]
        if alternative.stated("prefixItems"):
            self._lark.omissions.append("`prefixItems`")
            schemas = []
        if most == 0 or False in schemas:
            return '"[" "]"'
        combined = {"allOf": schemas} if len(schemas) > 1 else dict(*schemas)
        item = self._name_for(standalone(combined, alternative.definitions))
        further = times(max(0, least - 1), None if most is None else most - 1)
        items = item if most == 1 else f"{item} ({literal(self._format.comma)} {item}){further}"
        return f'"[" ({items}){"" if least else "?"} "]"'
