"""Lark rules for JSON values.

llguidance's own `%json` keeps an object's members in the schema's order, so a model that begins
with a required member can no longer write an optional one that is listed before it. For the
arguments of tools we therefore write the rules for objects ourselves, and leave it the rest.
"""

import json
from collections.abc import Sequence

from sdcpd.prompting.request import Json, write_json
from sdcpd.prompting.schemas.normalising import all_parts, definition_name, split, standalone
from sdcpd.prompting.schemas.signatures import Signature, signatures_of, types_of

# One spelling for JSON's punctuation lets the grammar force it, which makes it free to draft, and
# keeps a small model from writing whitespace for ever.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_COMMA, _COLON = '", "', '": "'
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\nrtbf])*"/'
# A rule's parameter has this many bits, each of which notes that one member has been written.
_PARAMETER_BITS = 64
# Objects that lie deeper than this keep the schema's order.
MAX_REORDERED_DEPTH = 12


def json_rule(schema: Json) -> str:
    """Returns an expression for the JSON text of the values that fit `schema`."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


def any_order(
    name: str,
    members: Sequence[tuple[str, bool]],
    separator_expr: str,
    repeated: str | None,
    may_be_empty: bool = True,
) -> list[str]:
    """Returns rules that define `name` as members in any order, with a separator between them.

    Each of `members` is an expression and whether it is required, and comes once at most.
    `repeated` may come any number of times. Of more than 64 members, the further required ones come
    first, in order, and the further optional ones are not kept from coming twice. Unless
    `may_be_empty`, at least one must come, so there must be a member or `repeated`.
    """
    ordered = sorted(members, key=lambda member: not member[1])
    tracked, further = ordered[:_PARAMETER_BITS], ordered[_PARAMETER_BITS:]
    untracked = [expression for expression, is_required in further if not is_required]
    if repeated:
        untracked.append(repeated)
    if not tracked:
        lists = [f"({repeated}) ({separator_expr} ({repeated}))*"] if repeated else []
        if may_be_empty:
            lists.append('""')
        return [f"{name}: {' | '.join(lists)}"]

    rules = [f"{name}_{bit}: {expression}" for bit, (expression, _) in enumerate(tracked)]
    choices = [
        f"{name}_{bit} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
        for bit in range(len(tracked))
    ]
    may_go_on = f"%if not(is_ones([0:{len(tracked)}]))"
    if untracked:
        rules.append(f"{name}_other: {' | '.join(untracked)}")
        choices.append(f"{name}_other {name}_rest::_")
        may_go_on = ""
    num_required = len([member for member in tracked if member[1]])
    may_end = f"%if is_ones([0:{num_required}])" if num_required else ""
    first = [f"({expression}) {separator_expr}" for expression, required in further if required]
    nothing = '| ""' if may_be_empty and not num_required else ""
    rules.append(f"{name}_separator: {separator_expr}")
    return [
        f"{name}: {' '.join(first)} {name}_next::0x0 {nothing}",
        f"{name}_next::_ : {' | '.join(choices)}",
        f'{name}_rest::_ : "" {may_end} | {name}_separator {name}_next::_ {may_go_on}',
        *rules,
    ]


class ObjectRules:
    """Writes the rules for one tool's arguments. All their names begin with `name`."""

    def __init__(self, name: str, definitions: Json) -> None:
        self._name, self._definitions = name, definitions
        self._rules: list[str] = []
        self._names_by_schema: dict[str, str] = {}
        self._num_names = 0

    def write(self, signatures: Sequence[Signature]) -> list[str]:
        objects = [self._object(signature, 0) for signature in signatures]
        return [f"{self._name}: {' | '.join(objects)}", *self._rules]

    def write_value(self, schema: Json) -> list[str]:
        value = self._value(schema, 0)
        return [f"{self._name}: {value}", *self._rules]

    def _new_name(self) -> str:
        self._num_names += 1
        return f"{self._name}_v{self._num_names}"

    def _object(self, signature: Signature, depth: int) -> str:
        keys = {key: write_json(write_json(key)) for key in signature.members}
        members = [
            (f"{keys[key]} {_COLON} {self._value(schema, depth)}", key in signature.required)
            for key, schema in signature.members.items()
        ]
        if not _has_choice(signature):
            # Nothing can be skipped, and in a fixed order the grammar forces every key.
            listed = f" {_COMMA} ".join(expression for expression, _ in members)
            return f'"{{" {listed} "}}"'
        name, other = self._new_name(), None
        if signature.others is not None:
            unlisted = f" & ~({' | '.join(keys.values())})" if keys else ""
            self._rules.append(f"{name.upper()}_KEY: {_ANY_KEY}{unlisted}")
            other = f"{name.upper()}_KEY {_COLON} {self._value(signature.others, depth)}"
        self._rules += any_order(name, members, _COMMA, other)
        return f'"{{" {name} "}}"'

    def _value(self, schema: Json, depth: int) -> str:
        """Returns the name of a rule for `schema`. One that refers to itself gets its own name."""
        body = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
        key = json.dumps(body)
        if key not in self._names_by_schema:
            name = self._names_by_schema[key] = self._new_name()
            whole = standalone(body, self._definitions)
            own = None
            if depth < MAX_REORDERED_DEPTH and _has_optional_members(whole):
                own = self._reordered(body, types_of(whole), depth + 1)
            self._rules.append(f"{name}: {own or json_rule(whole)}")
        return self._names_by_schema[key]

    def _reordered(self, schema: Json, types: frozenset[str], depth: int) -> str | None:
        """Returns an expression with members in any order, or None if it cannot say `schema`."""
        target = self._definitions.get(definition_name(schema) or "")
        if schema.keys() == {"$ref"} and isinstance(target, dict):
            return self._value(target, depth)
        if schema.keys() == {"anyOf"}:
            branches = [standalone(branch, {}) for branch in schema["anyOf"]]
            possible = [branch for branch in branches if types_of(branch)]
            return " | ".join(self._value(branch, depth) for branch in possible)
        if types == {"object"}:
            signatures = signatures_of(schema, self._definitions)
            if all(signature.is_exact for signature in signatures):
                return " | ".join(self._object(signature, depth) for signature in signatures)
        is_plain_list = (
            types == {"array"}
            and schema.keys() <= {"type", "items", "minItems"}
            and isinstance(schema.get("items"), dict)
            and schema.get("minItems") in (None, 1)
        )
        if is_plain_list:
            item = self._value(schema["items"], depth)
            may_be_empty = "" if "minItems" in schema else "?"
            return f'"[" ({item} ({_COMMA} {item})*){may_be_empty} "]"'
        return None


def value_rules(name: str, schema: Json) -> list[str]:
    """Returns rules that define `name` as the JSON for one member of a signature."""
    return ObjectRules(name, split(schema)[1]).write_value(schema)


def _has_choice(signature: Signature) -> bool:
    return signature.others is not None or signature.members.keys() != signature.required


def optional_members(schema: Json) -> list[str]:
    """Returns the members that `schema` itself lists and does not require."""
    members, required = schema.get("properties"), schema.get("required")
    if not isinstance(members, dict):
        return []
    needed = set(map(str, required)) if isinstance(required, list) else set()
    return [name for name in members if name not in needed]


def _has_optional_members(schema: Json) -> bool:
    return any(optional_members(part) for part in all_parts(schema))
