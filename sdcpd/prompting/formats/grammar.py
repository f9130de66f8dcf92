"""The grammar for one request's answer."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sdcpd.api_errors import ApiError
from sdcpd.prompting.formats.base import OTHER_ARGUMENTS, ArgumentTypes, Start
from sdcpd.prompting.formats.lark import LarkWriter, one_of
from sdcpd.prompting.formats.parser import OutputSpec
from sdcpd.prompting.request import Chat, GenerationRequest, Tool
from sdcpd.prompting.schemas.enforcing import Arguments, answer_rule, arguments_of, member_types
from sdcpd.prompting.schemas.signatures import ANY_OBJECT
from sdcpd.protocol.logit_processor import CompileGrammar, GrammarFailed

log = logging.getLogger(__name__)

_ANY_ARGUMENTS = Arguments({"type": "object"}, (ANY_OBJECT,))


def argument_types(tool: Tool) -> ArgumentTypes:
    """Returns the JSON types of a tool's arguments, by which a parser reads untyped values."""
    types = member_types(tool)
    others = tool.parameters.get("additionalProperties")
    if isinstance(others, dict) and others.get("type") == "string":
        types[OTHER_ARGUMENTS] = frozenset({"string"})
    return types


@dataclass(frozen=True)
class GrammarWriter:
    """Writes an answer's grammar, and compiles it once before returning it."""

    spec: OutputSpec
    control_tokens: Collection[int]
    end_tokens: Collection[int]
    compile: CompileGrammar

    def write(self, request: GenerationRequest) -> str | None:
        """Returns the answer's grammar, if any. What cannot be enforced raises ApiError."""
        form = self.spec.form
        if not (form.is_structured or form.tools or form.reasoning_budget is not None):
            return None
        text = None
        if request.grammar is not None:
            try:
                self.compile(request.grammar).allowed()
            except GrammarFailed as failure:
                raise ApiError(f"The grammar cannot be enforced: {failure}", "grammar") from None
            if form.start is Start.IN_TEXT and not form.tools:
                return request.grammar
            text = f"%lark {{\n{request.grammar}\n}}"
        elif request.schema is not None and not form.must_call:
            text = answer_rule(request.schema, self.compile, request.is_schema_strict)

        offered = request.prompt.tools if isinstance(request.prompt, Chat) else ()
        tools = [
            (tool, arguments_of(tool, self.compile)) for tool in offered if tool.name in form.tools
        ]
        try:
            return self._compiled(text, tools)
        except GrammarFailed:
            tools = [(tool, self._writable(tool, arguments)) for tool, arguments in tools]
        try:
            return self._compiled(text, tools)
        except GrammarFailed as failure:
            message = f"The tools and schemas together cannot be enforced: {failure}"
            raise ApiError(message, "tools") from None

    def _new_lark(self) -> LarkWriter:
        return LarkWriter(self.spec.mark_tokens, self.control_tokens, self.end_tokens, self.compile)

    def _compiled(self, text: str | None, tools: Sequence[tuple[Tool, Arguments]]) -> str:
        lark = self._new_lark()
        calls = []
        for tool, arguments in tools:
            lark.omissions.clear()
            calls.append(lark.rule(self.spec.format.call_rule(lark, tool.name, arguments)))
            if lark.omissions and arguments is not _ANY_ARGUMENTS:
                self._note_loosening(tool, lark.omissions[0])
        call = lark.rule(one_of(calls)) if calls else None
        text = lark.rule(text) if text else None
        grammar = lark.grammar(self.spec.format.start_rule(lark, self.spec.form, text, call))
        self.compile(grammar).allowed()
        return grammar

    def _writable(self, tool: Tool, arguments: Arguments) -> Arguments:
        """Returns `arguments`, or any arguments at all if the format cannot express these."""
        lark = self._new_lark()
        try:
            self.compile(lark.grammar(self.spec.format.call_rule(lark, tool.name, arguments)))
        except GrammarFailed as failure:
            self._note_loosening(tool, str(failure))
            return _ANY_ARGUMENTS
        return arguments

    def _note_loosening(self, tool: Tool, what: str) -> None:
        """Logs that a tool's schema is enforced only in part. Raises ApiError for a strict tool."""
        message = (
            f"The schema of the tool {tool.name!r} cannot be enforced whole "
            f"in this model's {self.spec.format.name} format: {what}"
        )
        if tool.is_strict:
            raise ApiError(message, "tools")
        log.info("%s", message)
