"""An object's schema seen as a function's signature: named members, some of them required."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.normalising import TYPES, Schema, definition_name, split, standalone

MAX_SIGNATURES = 64
# How many references and branches are followed, in all, to find an object's members.
MAX_STEPS = 1000

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
BRANCHING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

T = TypeVar("T")


@dataclass(frozen=True)
class Signature:
    """One form that an object may take. Every required name is among the members."""

    members: dict[str, Json]
    required: frozenset[str]
    # The schema for members that are not listed. None if there may be none.
    others: Json | None
    # If not, the schema says more than this, such as how many members there must be.
    is_exact: bool = True


ANY_OBJECT = Signature({}, frozenset(), {}, is_exact=False)


@dataclass(frozen=True)
class _Form:
    """A signature in the making."""

    members: dict[str, Schema]
    required: frozenset[str] = frozenset()
    # None while no schema has said anything about them.
    others: Schema | None = None
    lists_members: bool = False
    is_exact: bool = True

    def schema_of(self, name: str) -> Schema:
        return self.members.get(name, {} if self.others is None else self.others)

    def combined(self, other: "_Form") -> "_Form":
        """Returns the form of the objects that fit both this and `other`."""
        names = self.members | other.members
        stated = [form.others for form in (self, other) if form.others is not None]
        return _Form(
            {name: _all_of([self.schema_of(name), other.schema_of(name)]) for name in names},
            self.required | other.required,
            _all_of(stated) if stated else None,
            self.lists_members or other.lists_members,
            self.is_exact and other.is_exact,
        )

    def signature(self) -> Signature | None:
        """Returns the finished signature, or None if no object has this form."""
        names = [*self.members, *sorted(self.required - self.members.keys())]
        members = {name: _all_of([self.schema_of(name)]) for name in names}
        forbidden = {name for name in names if members[name] is False}
        if forbidden & self.required:
            return None
        # Members that a schema does not list are legal unless it forbids them, but no tool has a
        # use for them, and a small model would invent them without end.
        is_closed = self.others is False or (self.others is None and self.lists_members)
        return Signature(
            {name: members[name] for name in names if name not in forbidden},
            self.required,
            None if is_closed else _all_of([self.others or {}]),
            self.is_exact and (is_closed or not forbidden),
        )


def _all_of(schemas: list[Schema]) -> Schema:
    if any(schema in (False, {"allOf": [False]}) for schema in schemas):
        return False
    narrowing = [schema for schema in schemas if isinstance(schema, dict) and schema]
    if len(narrowing) > 1:
        return {"allOf": narrowing}
    return narrowing[0] if narrowing else {}


def _listed(value: object) -> list[Schema]:
    return value if isinstance(value, list) else []


def _own_forms(schema: Json) -> list[_Form]:
    """Returns what `schema` says itself of an object, apart from its references and branches."""
    if "object" not in _stated_types(schema):
        return []
    members = schema.get("properties")
    form = _Form(
        members if isinstance(members, dict) else {},
        frozenset(name for name in _listed(schema.get("required")) if isinstance(name, str)),
        schema.get("additionalProperties"),
        lists_members=isinstance(members, dict),
        is_exact=schema.keys() <= _OBJECT_KEYWORDS | BRANCHING_KEYWORDS,
    )
    if isinstance(patterns := schema.get("patternProperties"), dict):
        # A signature cannot say which keys go with which of these schemas.
        choices: list[Schema] = [*patterns.values(), {} if form.others is None else form.others]
        return [replace(form, others={"anyOf": [each for each in choices if each is not False]})]
    return [form]


def unbranched(part: Json) -> list[list[Json]]:
    """As the `own_ways` of `ways_to_fit`, makes each way a list of parts that do not branch."""
    return [[{key: part[key] for key in part if key not in BRANCHING_KEYWORDS}]]


def ways_to_fit(
    schema: Json,
    definitions: Json,
    own_ways: Callable[[Json], list[T]],
    combined: Callable[[T, T], T],
    max_ways: int,
    max_steps: int,
) -> list[T] | None:
    """Multiplies out a schema's references and branches. Returns None if there are too many.

    `own_ways` reads what a part says itself, and `combined` makes the way that fits two others.
    """
    steps = iter(range(max_steps))

    def ways_of(part: Schema) -> list[T]:
        if next(steps, None) is None:
            raise OverflowError
        if not isinstance(part, dict):
            return [] if part is False else own_ways({})
        if not (ways := own_ways(part)):
            return []
        # A value must fit one way out of each of these lists.
        demands = [ways_of(each) for each in _listed(part.get("allOf"))]
        if "$ref" in part:
            demands.append(ways_of(definitions.get(definition_name(part) or "")))
        for keyword in ("anyOf", "oneOf"):
            if keyword in part:
                demands.append([way for each in _listed(part[keyword]) for way in ways_of(each)])
        for choices in demands:
            if len(ways) * len(choices) > max_ways:
                raise OverflowError
            ways = [combined(way, choice) for way in ways for choice in choices]
        return ways

    try:
        return ways_of(schema)
    except (OverflowError, RecursionError):
        return None


def signatures_of(schema: Json, definitions: Json) -> list[Signature]:
    """Returns a signature for each branch of `anyOf` and `oneOf` that an object can take."""
    forms = ways_to_fit(schema, definitions, _own_forms, _Form.combined, MAX_SIGNATURES, MAX_STEPS)
    return list(filter(None, map(_Form.signature, forms or ()))) or [ANY_OBJECT]


def standalone_signatures(schema: Json) -> Iterator[Signature]:
    """Yields a whole schema's signatures, each member with the definitions that it needs."""
    body, definitions = split(schema)
    for signature in signatures_of(body, definitions):
        others = signature.others
        yield replace(
            signature,
            members={key: standalone(part, definitions) for key, part in signature.members.items()},
            others=None if others is None else standalone(others, definitions),
        )


def _stated_types(schema: Json) -> frozenset[str]:
    """Returns the types that `type`, `const` and `enum` allow. Numbers include integers."""
    stated = schema.get("type")
    types = TYPES.intersection(str(name) for name in _listed(stated) or [stated]) or TYPES
    if "number" in types:
        types |= {"integer"}
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    if values:
        types &= {_TYPE_NAMES[type(value)] for value in values}
    return types


def types_of(schema: Json) -> frozenset[str]:
    """Returns the names of the JSON types that a value of a normalised schema may have."""
    body, definitions = split(schema)
    steps = iter(range(MAX_STEPS))

    def types_in(part: Schema) -> frozenset[str]:
        if part is False:
            return frozenset()
        if not isinstance(part, dict) or next(steps, None) is None:
            return TYPES
        types = _stated_types(part).intersection(*map(types_in, _listed(part.get("allOf"))))
        if "$ref" in part:
            types &= types_in(definitions.get(definition_name(part) or ""))
        for keyword in ("anyOf", "oneOf"):
            if branches := _listed(part.get(keyword)):
                types &= frozenset[str]().union(*map(types_in, branches))
        return types

    try:
        return types_in(body)
    except RecursionError:
        return TYPES
