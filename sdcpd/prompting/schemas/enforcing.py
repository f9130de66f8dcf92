"""Finds out, by compiling, how much of a schema llguidance can enforce."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json, Tool
from sdcpd.prompting.schemas.closing import closed
from sdcpd.prompting.schemas.loosening import Loosener, Loss
from sdcpd.prompting.schemas.maps import with_plain_maps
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
MAX_LOSSES_SHOWN = 8

# These messages of the compiler would mean nothing to the schema's author.
_PLAIN_WORDS = {
    "can never end": "no JSON value fits it",
    "coerce_one_of": "its branches may overlap; write `anyOf` instead",
    "Unimplemented keys": "a grammar cannot express it",
    "lookarounds not supported": "a word boundary, or an anchor in mid-pattern, is not supported",
}

_NO_ARGUMENTS = Signature({}, frozenset(), None)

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

    def compiles(self, rules: list[str]) -> bool:
        return not self._failure_of(rules)

    def obstacle_in(self, schema: Json) -> str:
        """Says why `schema` cannot be enforced, in words for its author. Returns "" if it can."""
        if any(len(optional_members(part)) > MAX_OPTIONAL_MEMBERS for part in all_parts(schema)):
            return f"an object has more than {MAX_OPTIONAL_MEMBERS} optional members"
        failure = self._failure_of([f"start: {json_rule(schema)}"])
        plain = (words for sign, words in _PLAIN_WORDS.items() if sign in failure)
        return next(plain, failure.rpartition("JSON schema: ")[2])

    def _failure_of(self, rules: list[str]) -> str:
        try:
            self._compile("\n".join(rules)).allowed()
        except GrammarFailed as failure:
            return str(failure)
        return ""


@dataclass(frozen=True)
class _Subject:
    """Whose schema is being enforced: its name in a message, and its field in the request."""

    name: str
    param: str

    def check_size(self, schema: Json) -> None:
        if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
            raise ApiError(f"{self.name} is larger than {MAX_SCHEMA_BYTES >> 20} MiB.", self.param)

    def loosened(self, schema: Json, trials: _Trials, is_needed: Callable[[Loss], bool]) -> Json:
        """Takes out and logs what cannot be enforced. Raises ApiError if any of it is needed."""
        loosener = Loosener(trials.obstacle_in)
        loosened = loosener.loosened(schema)
        # A part that is no schema at all is replaced without the loss of any keyword.
        losses = loosener.losses or [Loss("schema", "", trials.obstacle_in(schema))]
        if needed := [f"{loss.what}: {loss.reason}" for loss in losses if is_needed(loss)]:
            raise ApiError(f"{self.name} cannot be enforced: {_listed(needed)}", self.param)
        # A reason may quote the schema's values, which must not reach the log.
        lost = _listed([loss.what for loss in losses])
        log.info("%s was loosened, since this cannot be enforced: %s", self.name, lost)
        return loosened

    def closed(self, schema: Json, trials: _Trials) -> Json:
        """Closes the objects of an enforceable schema, unless it would then be unenforceable."""
        narrowed = closed(schema)
        if narrowed != schema and trials.obstacle_in(narrowed):
            log.info("%s permits unlisted members, since it cannot be closed", self.name)
            return schema
        return narrowed


def _listed(losses: list[str]) -> str:
    more = len(losses) - MAX_LOSSES_SHOWN
    return "; ".join(losses[:MAX_LOSSES_SHOWN]) + (f"; {more} more" if more > 0 else "")


def answer_rule(schema: Json, compile_grammar: CompileGrammar, is_strict: bool = False) -> str:
    """Returns a Lark expression for as much of an answer's schema as can be enforced, in order.

    Raises ApiError if the schema is too large, is strict and cannot be enforced whole, or does not
    even say what type the answer has.
    """
    subject = _Subject("The response format's schema", "response_format")
    subject.check_size(schema)
    trials = _Trials(compile_grammar)
    plain = with_plain_unions(with_plain_maps(normalised(schema), max_listed=0))
    if trials.obstacle_in(plain):
        # The schema as given is the second chance, since llguidance also resolves relative ids.
        if not trials.obstacle_in(schema):
            return json_rule(schema)
        plain = subject.loosened(plain, trials, lambda loss: is_strict or _leaves_no_type(loss))
    return json_rule(subject.closed(plain, trials))


def _leaves_no_type(loss: Loss) -> bool:
    return loss.is_outermost and loss.keyword in ("type", "$ref")


def _object_schema(tool: Tool) -> Json:
    return with_plain_maps(normalised(tool.parameters), MAX_OPTIONAL_MEMBERS) | {"type": "object"}


def arguments_of(tool: Tool, compile_grammar: CompileGrammar) -> Arguments:
    """Returns as much of a tool's schema as can be enforced.

    Raises ApiError if the schema is too large, or is strict and cannot be enforced whole.
    """
    subject = _Subject(f"The schema of the tool {tool.name!r}", "tools")
    subject.check_size(tool.parameters)
    trials = _Trials(compile_grammar)
    schema = with_plain_unions(_object_schema(tool))
    if trials.obstacle_in(schema):
        as_given = tool.parameters | {"type": "object"}
        if not trials.obstacle_in(as_given):
            return Arguments(as_given, (ANY_OBJECT,))
        schema = subject.loosened(schema, trials, lambda _: tool.is_strict)
    schema |= {"type": "object"}
    if all(each == _NO_ARGUMENTS for each in standalone_signatures(schema)):
        # Only here does an empty list of members mean that there are none.
        return Arguments(schema | {"additionalProperties": False}, (_NO_ARGUMENTS,))
    schema = subject.closed(schema, trials)

    signatures = tuple(standalone_signatures(schema))
    arguments = Arguments(schema, signatures)
    is_exact = all(signature.is_exact for signature in signatures)
    if is_exact and trials.compiles(["start: arguments", *arguments.json_rules("arguments")]):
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
