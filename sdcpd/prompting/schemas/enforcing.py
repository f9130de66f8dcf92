"""Finds out, by compiling, how much of a schema llguidance can enforce."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json, Tool
from sdcpd.prompting.schemas.loosening import Loosener
from sdcpd.prompting.schemas.normalising import all_parts, normalised, split
from sdcpd.prompting.schemas.rules import ObjectRules, json_rule, optional_members, value_rules
from sdcpd.prompting.schemas.signatures import (
    ANY_OBJECT,
    Signature,
    standalone_signatures,
    types_of,
)
from sdcpd.prompting.schemas.unions import with_plain_unions
from sdcpd.protocol.logit_processor import CompileGrammar, GrammarFailed

MAX_SCHEMA_BYTES = 1 << 20
# An object with more compiles, but overflows llguidance's parser once the answer reaches it.
MAX_OPTIONAL_MEMBERS = 480

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arguments:
    """What a tool's arguments must be, in a form that is known to compile."""

    schema: Json
    # Never empty. Each member's schema stands alone.
    signatures: tuple[Signature, ...]

    def json_rules(self, name: str) -> list[str]:
        """Returns Lark rules that define `name` as the arguments in JSON."""
        if all(signature.is_exact for signature in self.signatures):
            return ObjectRules(name, split(self.schema)[1]).write(self.signatures)
        return [f"{name}: {json_rule(self.schema)}"]


class _Trials:
    def __init__(self, compile_grammar: CompileGrammar) -> None:
        self._compile = compile_grammar
        self.first_failure = ""

    def compiles(self, rules: list[str]) -> bool:
        try:
            self._compile("\n".join(rules)).allowed()
        except GrammarFailed as failure:
            # Two of llguidance's messages would mean nothing to the schema's author.
            if "NoExtension" in str(failure):
                return self._fail("no JSON value fits it")
            if "coerce_one_of" in str(failure):
                return self._fail("the branches of a `oneOf` may overlap; write `anyOf` instead")
            return self._fail(str(failure))
        return True

    def is_enforceable(self, schema: Json) -> bool:
        if any(len(optional_members(part)) > MAX_OPTIONAL_MEMBERS for part in all_parts(schema)):
            return self._fail(f"an object has more than {MAX_OPTIONAL_MEMBERS} optional members")
        return self.compiles([f"start: {json_rule(schema)}"])

    def _fail(self, reason: str) -> bool:
        self.first_failure = self.first_failure or reason
        return False


def _check_size(schema: Json, subject: str, param: str) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ApiError(f"{subject} is larger than {MAX_SCHEMA_BYTES >> 20} MiB.", param)


def answer_rule(schema: Json, compile_grammar: CompileGrammar) -> str:
    """Returns a Lark expression that enforces all of `schema` in order, or raises ApiError."""
    subject, param = "The response format's schema", "response_format"
    _check_size(schema, subject, param)
    trials = _Trials(compile_grammar)
    # The schema as given is the second chance, since llguidance also follows anchors and ids.
    for candidate in (with_plain_unions(normalised(schema)), schema):
        if trials.is_enforceable(candidate):
            return json_rule(candidate)
    raise ApiError(f"{subject} cannot be enforced: {trials.first_failure}", param)


def _object_schema(tool: Tool) -> Json:
    return normalised(tool.parameters) | {"type": "object"}


def arguments_of(tool: Tool, compile_grammar: CompileGrammar) -> Arguments:
    """Returns as much of a tool's schema as can be enforced.

    Raises ApiError if the schema is too large, or is strict and cannot be enforced whole.
    """
    subject = f"The schema of the tool {tool.name!r}"
    _check_size(tool.parameters, subject, "tools")
    trials = _Trials(compile_grammar)
    schema = with_plain_unions(_object_schema(tool))
    if not trials.is_enforceable(schema):
        as_given = tool.parameters | {"type": "object"}
        if trials.is_enforceable(as_given):
            return Arguments(as_given, (ANY_OBJECT,))
        if tool.is_strict:
            raise ApiError(f"{subject} cannot be enforced: {trials.first_failure}", "tools")
        loosener = Loosener(trials.is_enforceable)
        schema = loosener.loosened(schema) | {"type": "object"}
        changed = ", ".join(sorted(loosener.changed_keywords)) or "a part that is no schema"
        log.info("%s was loosened, since this cannot be enforced: %s", subject, changed)

    signatures = tuple(standalone_signatures(schema))
    arguments = Arguments(schema, signatures)
    if trials.compiles(["start: arguments", *arguments.json_rules("arguments")]):
        return arguments
    # `%json` passes over a member or a branch that no value fits, but a rule for one is an error.
    possible = tuple(_without_impossible_parts(signatures, trials))
    return Arguments(schema, possible or (ANY_OBJECT,))


def _without_impossible_parts(
    signatures: tuple[Signature, ...], trials: _Trials
) -> Iterator[Signature]:
    def possible(member: Json) -> Json | None:
        # A keyword that `value_rules` does not handle makes it leave the member to `%json` whole.
        for candidate in (member, member | {"minProperties": 0}):
            if trials.compiles(["start: value", *value_rules("value", candidate)]):
                return candidate
        return None

    for signature in signatures:
        tried = {name: possible(member) for name, member in signature.members.items()}
        members = {name: member for name, member in tried.items() if member is not None}
        others = None if signature.others is None else possible(signature.others)
        if signature.required <= members.keys():
            yield Signature(members, signature.required, others, is_exact=False)


def member_types(tool: Tool) -> dict[str, frozenset[str]]:
    """Returns the JSON types that each of a tool's listed arguments may have, without compiling."""
    types: dict[str, frozenset[str]] = {}
    for signature in standalone_signatures(_object_schema(tool)):
        for name, schema in signature.members.items():
            types[name] = types.get(name, frozenset()) | types_of(schema)
    return types
