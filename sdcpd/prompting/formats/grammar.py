"""The grammar for one request's answer."""

import logging
from collections.abc import Collection, Sequence

from sdcpd.api_errors import ApiError
from sdcpd.prompting import schemas
from sdcpd.prompting.formats.base import OTHER_ARGUMENTS, ArgumentTypes, Start
from sdcpd.prompting.formats.lark import LarkWriter, one_of
from sdcpd.prompting.formats.parser import OutputSpec
from sdcpd.prompting.request import Chat, GenerationRequest, Tool
from sdcpd.prompting.schemas.signatures import ANY_OBJECT
from sdcpd.protocol.logit_processor import CompileGrammar, GrammarFailed

log = logging.getLogger(__name__)

_ANY_ARGUMENTS = schemas.Arguments({"type": "object"}, (ANY_OBJECT,))


def argument_types(tool: Tool) -> ArgumentTypes:
    """Returns the JSON types of a tool's arguments, by which a parser reads untyped values."""
    types = schemas.member_types(tool)
    others = tool.parameters.get("additionalProperties")
    if isinstance(others, dict) and others.get("type") == "string":
        types[OTHER_ARGUMENTS] = frozenset({"string"})
    return types


class GrammarWriter:
    """Writes grammars for one vocabulary. Each has been compiled once before it is returned."""

    def __init__(
        self,
        control_tokens: Collection[int],
        end_tokens: Collection[int],
        compile_grammar: CompileGrammar,
    ) -> None:
        self._control_tokens = control_tokens
        self._end_tokens = end_tokens
        self._compile = compile_grammar

    def write(self, request: GenerationRequest, spec: OutputSpec) -> str | None:
        """Returns the grammar for a request's answer, or None if the answer is free.

        Raises ApiError for what cannot be enforced.
        """
        form = spec.form
        if not (form.is_structured or form.tools or form.reasoning_budget is not None):
            return None
        text = None
        if request.grammar is not None:
            if failure := self._failure_of(request.grammar):
                raise ApiError(f"The grammar cannot be enforced: {failure}", "grammar")
            if form.start is Start.IN_TEXT and not form.tools:
                return request.grammar
            text = f"%lark {{\n{request.grammar}\n}}"
        elif request.schema is not None and not form.must_call:
            text = schemas.answer_rule(request.schema, self._compile)

        offered = request.prompt.tools if isinstance(request.prompt, Chat) else ()
        tools = [
            (tool, schemas.arguments_of(tool, self._compile))
            for tool in offered
            if tool.name in form.tools
        ]
        try:
            return self._compiled(spec, text, tools)
        except GrammarFailed:
            tools = [(tool, self._writable(spec, tool, arguments)) for tool, arguments in tools]
        try:
            return self._compiled(spec, text, tools)
        except GrammarFailed as failure:
            message = f"The tools and schemas together cannot be enforced: {failure}"
            raise ApiError(message, "tools") from None

    def _failure_of(self, grammar: str) -> str:
        try:
            self._compile(grammar).allowed()
        except GrammarFailed as failure:
            return str(failure)
        return ""

    def _new_lark(self, spec: OutputSpec) -> LarkWriter:
        return LarkWriter(spec.mark_tokens, self._control_tokens, self._end_tokens, self._compile)

    def _compiled(
        self, spec: OutputSpec, text: str | None, tools: Sequence[tuple[Tool, schemas.Arguments]]
    ) -> str:
        lark = self._new_lark(spec)
        calls = []
        for tool, arguments in tools:
            lark.omissions.clear()
            calls.append(lark.rule(spec.format.call_rule(lark, tool.name, arguments)))
            if lark.omissions and arguments is not _ANY_ARGUMENTS:
                _note_loosening(spec, tool, lark.omissions[0])
        call = lark.rule(one_of(calls)) if calls else None
        text = lark.rule(text) if text else None
        grammar = lark.grammar(spec.format.start_rule(lark, spec.form, text, call))
        self._compile(grammar).allowed()
        return grammar

    def _writable(
        self, spec: OutputSpec, tool: Tool, arguments: schemas.Arguments
    ) -> schemas.Arguments:
        """Returns `arguments`, or any arguments at all if the format cannot express these."""
        lark = self._new_lark(spec)
        try:
            self._compile(lark.grammar(spec.format.call_rule(lark, tool.name, arguments)))
        except GrammarFailed as failure:
            _note_loosening(spec, tool, str(failure))
            return _ANY_ARGUMENTS
        return arguments


def _note_loosening(spec: OutputSpec, tool: Tool, what: str) -> None:
    """Logs that a tool's schema is enforced only in part. Raises ApiError for a strict tool."""
    message = (
        f"The schema of the tool {tool.name!r} cannot be enforced whole "
        f"in this model's {spec.format.name} format: {what}"
    )
    if tool.is_strict:
        raise ApiError(message, "tools")
    log.info("%s", message)
