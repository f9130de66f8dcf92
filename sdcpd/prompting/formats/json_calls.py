"""Calls whose arguments are one JSON object: Hermes, Llama 3 and their kin."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sdcpd.prompting.formats.base import AnswerForm, DecodedCall, OutputFormat
from sdcpd.prompting.formats.lark import LarkWriter, literal
from sdcpd.prompting.formats.stream import OutputStream, Parsing
from sdcpd.prompting.request import write_json
from sdcpd.prompting.schemas.enforcing import Arguments

BEFORE_NAME = '{"name": "'
BEFORE_ARGUMENTS = '", "arguments": '


def arguments_rule(lark: LarkWriter, arguments: Arguments) -> str:
    name = lark.new_name()
    lark.add(*arguments.json_rules(name))
    return name


def copy_rest_of_string(stream: OutputStream, receive: Callable[[str], None]) -> Parsing[None]:
    """Hands on a JSON string whose opening quote has been read."""
    while (yield from stream.copy_until(receive, '"', "\\")) == "\\":
        receive("\\" + (yield from stream.take(1)))
    receive('"')


def copy_object(stream: OutputStream, receive: Callable[[str], None]) -> Parsing[None]:
    """Hands on one JSON object as it arrives."""
    depth = 0
    while True:
        mark = yield from stream.copy_until(receive, "{", "}", '"')
        receive(mark)
        if mark == '"':
            yield from copy_rest_of_string(stream, receive)
        else:
            depth += 1 if mark == "{" else -1
        if depth <= 0:
            return


@dataclass(frozen=True, kw_only=True)
class JsonCalls(OutputFormat):
    """A format in which a call is its name, a mark and its arguments in JSON."""

    before_arguments: str = BEFORE_ARGUMENTS
    after_arguments: str = "}"

    def write_call(self, call: DecodedCall) -> str:
        return call.name + self.before_arguments + write_json(call.arguments) + self.after_arguments

    def call_rule(self, lark: LarkWriter, name: str, arguments: Arguments) -> str:
        return (
            f"{literal(name)} {lark.mark(self.before_arguments)} "
            f"{arguments_rule(lark, arguments)} {lark.mark(self.after_arguments)}"
        )

    def parse_call(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        name, _ = yield from stream.take_until(self.before_arguments)
        stream.emit_call(name)
        yield from copy_object(stream, stream.emit_json)
        yield from stream.skip(self.after_arguments)


HERMES = JsonCalls(
    name="hermes",
    opener="<tool_call>",
    before_name="\n" + BEFORE_NAME,
    after_arguments="}\n</tool_call>",
    between_calls="\n<tool_call>\n" + BEFORE_NAME,
    gap_before_calls="\n",
    signs=("<tool_call>", "arguments", "<tools>"),
)
LLAMA_3 = JsonCalls(
    name="llama-3",
    opener="",
    before_name=BEFORE_NAME,
    before_arguments='", "parameters": ',
    between_calls=None,
)
NEMOTRON_JSON = JsonCalls(
    name="nemotron-json",
    opener="<TOOLCALL>",
    before_name="[" + BEFORE_NAME,
    between_calls=", " + BEFORE_NAME,
    closer="]</TOOLCALL>",
)
GRANITE_3 = replace(
    NEMOTRON_JSON,
    name="granite-3",
    opener="<|tool_call|>",
    closer="]",
    signs=("<|tool_call|> followed by a JSON list",),
)
# For a model whose own format is unknown. It is the one that most models have met in training.
GENERIC = replace(HERMES, name="generic", signs=())
