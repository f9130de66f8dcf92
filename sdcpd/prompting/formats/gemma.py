"""Gemma 4's calls: `<|tool_call>call:name{key:<|"|>text<|"|>,other:1}<tool_call|>`."""

from dataclasses import dataclass
from typing import Any

from sdcpd.prompting.formats.lark import LarkWriter
from sdcpd.prompting.formats.literals import LiteralCalls, ObjectSyntax
from sdcpd.prompting.formats.reasoning import GEMMA_THOUGHT
from sdcpd.prompting.formats.stream import OutputStream, Parsing
from sdcpd.prompting.formats.values import Alternative, raw_string
from sdcpd.prompting.request import write_json

_OBJECT = ObjectSyntax("{", ":", "}")


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(LiteralCalls):
    """Calls in Gemma 4's literals. The quote is a token of its own, so strings have no escapes."""

    quote: str = '<|"|>'

    def finished_prompt(self, prompt: str, opens_turn: bool) -> str:
        # After a call that came with text, the template closes the model's turn and opens no other.
        if opens_turn and prompt.endswith("<turn|>\n"):
            return prompt + "<|turn>model\n"
        return prompt

    def write_value(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, dict):
            return self.write_object(value, self.object_syntax)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        return write_json(value)

    def choice_rule(self, lark: LarkWriter, value: Any) -> str:
        # The template writes `None`, but a model that has read much JSON may write either.
        return '("None" | "null")' if value is None else lark.mark(self.write_value(value))

    def string_rule(self, lark: LarkWriter, alternative: Alternative) -> str:
        text = lark.text_then(raw_string(lark, alternative), self.quote)
        return f"{lark.mark(self.quote)} {text}"

    def parse_string(self, stream: OutputStream) -> Parsing[bool]:
        if not (yield from stream.skip(self.quote)):
            return False
        stream.emit_json('"')
        yield from stream.copy_until(stream.emit_in_string, self.quote)
        stream.emit_json('"')
        return True


GEMMA_4 = GemmaCalls(
    name="gemma-4",
    reasoning=GEMMA_THOUGHT,
    opener="<|tool_call>",
    before_name="call:",
    arguments_syntax=_OBJECT,
    object_syntax=_OBJECT,
    comma=",",
    after_arguments="<tool_call|>",
    between_calls="<|tool_call>call:",
)
